"""Chooses a run's target architecture and the GPUs that time its kernels."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tiletune.codegen.render import templates_hash
from tiletune.codegen.toolchain import Toolchain, find_toolchain
from tiletune.errors import TiletuneError
from tiletune.runner.baselines import cublas
from tiletune.runner.device import Device, NoDevice, find_devices
from tiletune.runner.libraries import require_libraries
from tiletune.runner.placement import footprint_bytes
from tiletune.runner.rates import with_measured_rates
from tiletune.space.problem import Problem
from tiletune.space.target import TARGETS, Hardware, Target, find_target

ARCH_WITHOUT_GPU = "sm80"


@dataclass(frozen=True)
class Machine:
    """A target architecture, and the GPUs that can time its kernels.

    Attributes:
        devices: The GPUs that time, which are all of one kind.
        absence: Why there are none.
        others: The GPUs of other kinds, whose times would not compare.
        cublas: The version of cuBLAS on the GPUs' hosts, if those are a cluster's.
    """

    target: Target
    devices: tuple[Device, ...] = ()
    absence: str | None = None
    others: tuple[Device, ...] = ()
    cublas: str | None = None

    @property
    def device(self) -> Device | None:
        return next(iter(self.devices), None)

    @property
    def hardware(self) -> Hardware:
        """The GPU that the cost model predicts for."""
        return self.device.hardware if self.device else self.target.typical

    @property
    def builds_for(self) -> tuple[int, int | None]:
        """The compute capability to build for, and the driver's major version if there is a GPU.

        A binary runs on one generation only, so the capability is the GPU's where there is one.
        """
        if self.device is None:
            return self.target.capability, None
        return self.device.capability, self.device.driver_major

    def toolchain(self) -> Toolchain:
        """Find this machine's toolchain, and check its CUDA libraries against the driver.

        Raises:
            TiletuneError: Something is missing or too new. The message has every remedy.
        """
        errors = []
        try:
            if self.device is not None:
                require_libraries(self.device)
        except TiletuneError as error:
            errors.append(str(error))
        try:
            toolchain = find_toolchain(*self.builds_for)
        except TiletuneError as error:
            errors.append(str(error))
        if errors:
            raise TiletuneError(".\nAlso, ".join(errors))
        return toolchain

    def environment(self, toolchain: Toolchain) -> dict[str, str]:
        """Describe everything that a measured time depends on."""
        described = {"arch": self.target.arch, **toolchain.versions, "templates": templates_hash()}
        if self.device is None:
            return described
        live = {"device": self.device.name, "driver": self.device.driver}
        live |= {"capability": str(self.device.capability), "sms": str(self.hardware.sms)}
        live["hardware"] = self.hardware.to_json()  # a replay's cost model needs it
        return described | live | {"cublas": self.cublas or cublas.version()}

    def require_memory(self, problem: Problem) -> None:
        """Raise if the problem's operands and reference do not fit in the GPU's memory."""
        if self.device is None:
            return
        needed = footprint_bytes(problem.row_major, self.hardware.l2_bytes)
        if needed > self.device.memory_bytes:
            raise TiletuneError(
                f"{problem} needs {needed / 2**30:,.1f} GiB for its operands and reference; the "
                f"{self.device.name} has {self.device.memory_bytes / 2**30:,.1f}. "
                f"Tune a smaller shape"
            )


def local_devices() -> list[Device]:
    """Return this machine's GPUs with their rates. The first call for a model measures them."""
    return [with_measured_rates(device) for device in find_devices()]


def find_machine(
    arch: str = "auto",
    require_gpu: bool = False,
    model: str | None = None,
    find: Callable[[], Sequence[Device]] = local_devices,
) -> Machine:
    """Choose the target and the GPUs for a run.

    Args:
        arch: The architecture to deploy on; `auto` is that of the chosen GPUs.
        require_gpu: Raise if there is no GPU.
        model: A part of the name of the GPUs to use.
        find: Lists the GPUs to choose from.
    """
    named = None if arch == "auto" else find_target(arch)
    try:
        found = find()
    except NoDevice as absence:
        if require_gpu or model is not None:
            option = "--require-gpu" if require_gpu else "--device"
            raise TiletuneError(
                f"a GPU is required, but {absence}; run `tune doctor`, or leave out {option}"
            ) from None
        return Machine(named or TARGETS[ARCH_WITHOUT_GPU], (), str(absence))
    device = _choose(found, named, model)
    target = named or TARGETS[device.hardware.arch]
    if target.capability > device.capability:
        raise TiletuneError(
            f"{target.arch} is newer than this {device.name} (sm{device.capability}), which "
            f"cannot run its kernels; use --arch {device.hardware.arch} or older. To rank "
            f"{target.arch} kernels without timing them, set CUDA_VISIBLE_DEVICES to nothing"
        )
    # A kernel must fit where it is timed as well as where it will run.
    smem_bytes = min(target.smem_bytes, device.smem_bytes)
    return Machine(
        replace(target, smem_bytes=smem_bytes, timed_on=device.capability),
        devices=tuple(each for each in found if each.kind == device.kind),
        others=tuple(each for each in found if each.kind != device.kind),
    )


def _choose(found: Sequence[Device], target: Target | None, model: str | None) -> Device:
    """Prefer the target's own GPUs to newer ones, then the commonest kind, then the newest."""
    allowed = [each for each in found if (model or "").lower() in each.name.lower()]
    if not allowed:
        names = ", ".join(sorted({each.name for each in found}))
        raise TiletuneError(f"no GPU has {model!r} in its name; use --device with one of {names}")
    counts = Counter(each.kind for each in allowed)

    def fit(each: Device) -> tuple[object, ...]:
        able = target is None or each.capability >= target.capability
        own = target is None or each.hardware.arch == target.arch
        return able, own, counts[each.kind], each.capability, each.name, each.driver_version

    return max(allowed, key=fit)
