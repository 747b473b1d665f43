import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tiletune.runner.device import NoDevice, find_device

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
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


@pytest.fixture
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the shared data is not beside the checkout")
    return folder


@pytest.fixture
def tune(tmp_path):
    """Runs the command in an empty folder; with gpu=False, as on a machine without one."""

    def run(*words, gpu=False, **variables):
        environment = os.environ | variables | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        done = subprocess.run(
            [sys.executable, "-m", "tiletune", *map(str, words)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=environment,
            timeout=600,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def planted(monkeypatch):
    from planted import Planted

    from tiletune.space.families import FAMILIES

    monkeypatch.setitem(FAMILIES, "planted", Planted())
    return FAMILIES["planted"]
