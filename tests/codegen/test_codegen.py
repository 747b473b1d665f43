import ctypes
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest
from planted import PlantedConfig
from samples import sample_configs

from tiletune import Problem, TiletuneError
from tiletune.codegen import nvcc, nvrtc, toolchain
from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.codegen.batching import file_memory_bytes, plan_files
from tiletune.codegen.builder import BuildCounts, Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.render import TEMPLATES
from tiletune.codegen.toolchain import find_cutlass, find_toolchain
from tiletune.formats import abi
from tiletune.runner.reference import kernels
from tiletune.space.families import FAMILIES
from tiletune.space.target import TARGETS
from tiletune.system import resources


def build(configs, folder, capability=80, jobs=None):
    with Builder(find_toolchain(capability), Cache(folder), jobs) as builder:
        built = [future.result() for future in builder.submit(configs, capability)]
        return built, builder.counts()


def planted_configs(*defects):
    return [PlantedConfig(problem="gemm", defect=defect) for defect in defects]


@pytest.mark.compiler
@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].build_s < 10])
def test_sampled_legal_rows_compile(name, cache_folder):
    """cutlass3x is too slow for a sample, and has test_cutlass3x.py."""
    family = FAMILIES[name]
    problems = [
        Problem.gemm(16, 264, 1096, bias=True),
        Problem.gemm(131, 67, 259, dtype="f16", layout="cr"),
        Problem.gemm(72, 136, 520, dtype="f64", layout="rr", beta=1),
        Problem.experts(700, 264, 264, 5),
        Problem.experts(700, 272, 272, 5, dtype="e4m3"),
        Problem.trmm(328, 264, side="right", diag="unit"),
        Problem.trmm(328, 264, dtype="bf16", fill="upper"),
    ]
    count = 4 if family.builds_quickly else 1
    configs = [c for p in problems for c in sample_configs(family, p, TARGETS["sm90"], count)]
    built, _ = build(configs, cache_folder, capability=90, jobs=1)  # more jobs make more files
    assert len(built) >= (10 if family.builds_quickly else 6)
    for config, artifact in zip(configs, built, strict=True):
        assert isinstance(artifact, Artifact), artifact
        assert 16 <= artifact.registers <= 255
        prefix = "image" if artifact.image else config.kernel_name
        assert ctypes.CDLL(artifact.library)[f"{prefix}_launch"]


@pytest.mark.compiler
def test_a_kernel_that_does_not_compile_leaves_its_batch_alone(planted, tmp_path):
    configs = planted_configs("none", "does_not_compile", "faults")
    (first, broken, last), counts = build(configs, tmp_path, jobs=1)
    assert isinstance(first, Artifact)
    assert isinstance(last, Artifact)
    assert isinstance(broken, BuildFailure)
    assert "no_such_function" in broken.message
    assert counts == BuildCounts(built=2, failed=1)
    assert build(configs, tmp_path) == ([first, broken, last], BuildCounts(cached=2, failed=1))


@pytest.mark.compiler
def test_concurrent_runs_share_a_cache_and_damage_is_rebuilt(planted, tmp_path):
    configs = planted_configs("none", "faults")
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(lambda _: build(configs, tmp_path, jobs=1)[0], range(2)))
    assert [a.hash for a in both[0]] == [a.hash for a in both[1]]
    assert both[0][0].library == both[0][1].library, "one file holds both kernels"
    assert build(configs[::-1], tmp_path)[1] == BuildCounts(cached=2)

    for library in (tmp_path / "files").iterdir():
        library.write_bytes(library.read_bytes()[:1000])
    assert build(configs[:1], tmp_path)[1] == BuildCounts(built=1)
    for entry in (tmp_path / "kernels").iterdir():
        entry.write_text('{"name": ')
    assert build(configs[:1], tmp_path)[1] == BuildCounts(built=1)


def test_a_kernel_that_the_log_names_is_set_apart_at_once(planted, tmp_path, monkeypatch):
    configs = planted_configs("none", "faults", "does_not_compile", "hangs", "none_but_slow")
    files = []

    def compile_library(toolchain, source, *_):
        files.append(source.count("__global__"))
        if "no_such_function" in source:
            return nvcc.Compiled(None, f"kernels.cu(1): error: in {configs[2].kernel_name}")
        return nvcc.Compiled(b"a library", "")

    monkeypatch.setattr(nvcc, "compile_library", compile_library)
    assert build(configs, tmp_path, jobs=1)[1] == BuildCounts(built=4, failed=1)
    assert files == [5, 4, 1]


def test_a_compiler_that_dies_is_not_held_against_the_kernel(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(nvcc, "compile_library", lambda *_: nvcc.Compiled(None, "Killed"))
    with pytest.raises(TiletuneError, match="not because of the kernel: Killed"):
        build(planted_configs("none"), tmp_path)
    assert not list((tmp_path / "kernels").iterdir())


def test_the_hash_covers_the_architecture_and_the_headers(planted, tmp_path, monkeypatch):
    def hashes():
        with Builder(find_toolchain(80), Cache(tmp_path / "cache")) as builder:
            return {builder.kernel_hash(planted_configs("none")[0], sm) for sm in (80, 90)}

    stock = hashes()
    edited = tmp_path / "cutlass/include/cutlass/version.h"
    edited.parent.mkdir(parents=True)
    edited.write_text((find_cutlass().include / "cutlass/version.h").read_text())
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path / "cutlass"))
    assert len(stock | hashes()) == 4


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


def test_similar_kernels_share_a_file_that_fits_in_memory():
    family = FAMILIES["cutlass3x"]
    keys = [{"tile_n": n, "stages": stages} for stages in (2, 3, 4) for n in (128, 64)]
    configs = [family.parse(each)[0] for each in keys]
    files = plan_files(configs, jobs=2, memory_bytes=64 << 30)
    assert [[config.tile_n for config in file] for file in files] == [[128] * 3, [64] * 3]
    small = plan_files(configs, jobs=1, memory_bytes=file_memory_bytes(configs[:2]))
    assert [len(file) for file in small] == [2, 2, 2]
    mixed = [configs[0], family.parse({"dtype": "e4m3"})[0]]
    assert file_memory_bytes(mixed) > file_memory_bytes(configs[::2])


def test_compilers_wait_for_memory(monkeypatch):
    monkeypatch.setattr(resources, "usable_memory_bytes", lambda: 10)
    budget, running, seen = resources.MemoryBudget(), [], []

    def compile_with(size):
        with budget.lend(size):
            running.append(size)
            seen.append(list(running))
            time.sleep(0.02)
            running.remove(size)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(compile_with, [4, 4, 4, 30, 6, 1]))
    assert len(seen) == 6
    assert all(sum(sizes) <= 10 or sizes == [30] for sizes in seen)


def test_closing_cancels_what_is_unfinished(planted, tmp_path, monkeypatch):
    def slow(*_):
        time.sleep(0.2)
        return nvcc.Compiled(None, "Killed")

    monkeypatch.setattr(nvcc, "compile_library", slow)
    with Builder(find_toolchain(80), Cache(tmp_path), jobs=1) as builder:
        futures = builder.submit(planted_configs("none", "faults"), 80)
    futures += builder.submit(planted_configs("hangs"), 80)
    assert not wait(futures, timeout=5).not_done
    assert all(future.cancelled() for future in futures)


def test_jobs_are_bounded_by_cores_and_by_memory(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 16)
    monkeypatch.setattr(resources, "usable_memory_bytes", lambda: 10 << 30)
    assert [resources.parallel_jobs(gib << 30) for gib in (64, 2)] == [1, 5]
    assert resources.parallel_jobs(1 << 20) == 16


def test_grandchildren_die_with_a_killed_parent():
    script = (
        "from tiletune.system.processes import ProcessGroup\n"
        "group = ProcessGroup()\n"
        "group.start(['sh', '-c', 'sleep 60 & echo $!; wait']).wait()\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        grandchild = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 10
    while grandchild.is_running() and grandchild.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_python_lays_out_the_arguments_as_c_does(tmp_path):
    twins = {
        "tiletune_product": abi.Product,
        "tiletune_strides": abi.Strides,
        "tiletune_layer": abi.Layer,
        "tiletune_arguments": abi.Arguments,
        "tiletune_kernel": abi.OpenedKernel,
    }
    lines = [f'#include "{TEMPLATES / "abi.h"}"']
    for name, twin in twins.items():
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(twin)});")
        for member, _ in twin._fields_:
            lines.append(
                f"static_assert(offsetof({name}, {member}) == {getattr(twin, member).offset});"
            )
    Path(tmp_path, "check.cpp").write_text("\n".join(lines))
    command = [os.environ.get("CXX", "g++"), "-std=c++17", "-fsyntax-only", "check.cpp"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("capability", [75, 90, 120])
def test_the_runners_own_kernels_compile(capability):
    assert kernels.compile_support(capability).startswith(b"\x7fELF")
