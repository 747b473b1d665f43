"""A lock on a GPU that all tiletune runs on this machine share, whichever user started them."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tiletune.runner.device import Device

# Fixed places, since TMPDIR and the cache differ from user to user. The first that works is used.
LOCK_FOLDERS = (Path("/tmp"), Path("/dev/shm"))


@contextmanager
def gpu_lock(device: Device, waiting: Callable[[bool], None] = lambda flag: None) -> Iterator[None]:
    """Hold this GPU's lock. Linux releases it if the holder dies.

    `waiting` is called with True when a wait begins, and with False when it ends.
    """
    descriptor = _open_lock(f"tiletune-gpu-{device.uuid}.lock")
    if descriptor is None:  # another run's kernels will be marked as other load
        yield
        return
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting(True)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            waiting(False)
        yield
    finally:
        os.close(descriptor)


def _open_lock(name: str) -> int | None:
    """Open the lock file, which another user may own; return None if no folder allows it.

    Read access is enough for `flock`. Linux refuses O_CREAT on another user's file in /tmp.
    """
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    for folder in LOCK_FOLDERS:
        with suppress(OSError):
            descriptor = os.open(folder / name, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o444)  # whatever the umask
            return descriptor
        with suppress(OSError):
            return os.open(folder / name, flags)
    return None
