"""Finding nvcc, and the flags of NVRTC."""

import pytest

from tiletune import TiletuneError
from tiletune.codegen import nvrtc, toolchain


@pytest.mark.parametrize("capability", [75, 80, 89, 90])
def test_nvrtc_takes_our_flags_for_each_architecture(capability):
    compiled = nvrtc.compile_cubin("__global__ void empty() {}", nvrtc.flags(capability))
    assert compiled.binary, compiled.log
    assert (f"sm_{capability}a" in compiled.log) == (capability >= 90)


def fake_nvcc(folder, version, codes):
    path = folder / version / "nvcc"
    path.parent.mkdir()
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo V{version} || echo {codes}\n')
    path.chmod(0o755)
    return path


def test_sm70_gets_a_cuda_12_nvcc_from_behind_a_newer_one(tmp_path, monkeypatch):
    new = fake_nvcc(tmp_path, "13.0.1", "sm_75 sm_90")
    old = fake_nvcc(tmp_path, "12.6.1", "sm_70 sm_75 sm_90")
    for variable in ("CUDA_HOME", "CUDA_PATH", toolchain.NVCC_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", f"{new.parent}:{old.parent}")
    assert toolchain.find_nvcc(70).path == old
    assert toolchain.find_nvcc(90).major == 13
    assert toolchain.find_nvcc(90, driver_major=12).path == old
    monkeypatch.setenv(toolchain.NVCC_VARIABLE, str(new))
    with pytest.raises(TiletuneError, match=r"cannot build for sm70.*TILETUNE_NVCC.* CUDA 12"):
        toolchain.find_nvcc(70)
