import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from fork_server import TIMEOUT_S, ForkServer
from hypothesis import settings

from tiletune.runner.device import NoDevice, find_device

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

# Variables that an interpreter reads as it starts, so that a fork would not see a change.
READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_")


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):  # the longest files first, so that workers end together
        builds = Counter(item.path for item in items if item.get_closest_marker("compiler"))
        items.sort(key=lambda item: -builds[item.path])
    try:
        find_device()
    except NoDevice as absence:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {absence}"))


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """The tests share a cache of their own, unless TILETUNE_CACHE names one to keep."""
    folder = Path(os.environ.get("TILETUNE_CACHE") or tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILETUNE_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the shared data is not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def fork_server():
    with ForkServer() as server:
        yield server


@pytest.fixture
def tune(tmp_path, fork_server):
    """Runs the command in an empty folder; with gpu=False, as on a machine without one."""

    def run(*words, gpu=False, **variables):
        words = list(map(str, words))
        environment = os.environ | variables | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        if gpu or any(name.startswith(READ_AT_START) for name in variables):
            done = subprocess.run(
                [sys.executable, "-m", "tiletune", *words],
                capture_output=True,
                text=True,
                cwd=tmp_path,
                env=environment,
                timeout=TIMEOUT_S,
            )
        else:
            done = fork_server.run(words, tmp_path, environment)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def planted(monkeypatch):
    from planted import Planted

    from tiletune.space.families import FAMILIES

    monkeypatch.setitem(FAMILIES, "planted", Planted())
    return FAMILIES["planted"]
