"""Building kernels: batches, failures and the cache."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from planted import PlantedConfig
from samples import awkward_layers, sample_configs

from tiletune import Problem, TiletuneError
from tiletune.codegen import nvcc
from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.codegen.batching import file_memory_bytes, plan_files
from tiletune.codegen.builder import BuildCounts, Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import find_cutlass, find_toolchain
from tiletune.space.families import FAMILIES
from tiletune.space.target import TARGETS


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
        *list(awkward_layers())[-3:],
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
def test_one_launcher_serves_every_architecture(tmp_path):
    configs = sample_configs(FAMILIES["mma"], Problem.gemm(16, 264, 1096), TARGETS["sm80"], 1)
    older, newer = (build(configs, tmp_path, capability=each)[0][0] for each in (80, 90))
    assert older.library == newer.library
    assert older.image != newer.image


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
