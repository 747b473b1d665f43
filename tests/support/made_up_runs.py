"""Runs to export, with real kernels and made-up times; and the programs that use the exports."""

import platform
import random
import subprocess
import tarfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from tiletune import Problem
from tiletune.codegen.artifact import Artifact
from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import find_toolchain
from tiletune.export.winners import read_tuned
from tiletune.runner.result import Comparison, Result, Status
from tiletune.space.families import legal_spaces
from tiletune.space.ranking import rank
from tiletune.space.target import TARGETS
from tiletune.studies.records import Final, History, KernelRecord, TrialRecord
from tiletune.studies.storage import tables

DEVICE = "a made-up GPU"
FEW_WGMMA = {
    **{"tile_n": (8, 64, 128), "tile_m": (64, 128), "stages": (0,), "pingpong": (False,)},
    **{"cluster_m": (1,), "cluster_n": (1,), "split_k": (1,), "width_step": (0,)},
}
FEW_CUTLASS = {"tile_m": (32, 128), "tile_n": (64, 128), "tile_k": (32,), "stages": (3,)}
LAYERS = [Problem.gemm(m, n, 1024) for n in (1024, 6144) for m in (16, 128, 2048)]
PLAIN = FEW_CUTLASS | {"exchange": (False,), "stream_k": (False,), "warp_k": (32,)}


def made_up_run(
    folder, problems, arch, narrowed, *, trials=4, timed_on=None, baselines=None, hashed=False
):
    """`baselines` names, for a problem, the routine that beats its winner. Hashes need nvcc."""
    target = TARGETS[arch]
    timed_on = timed_on or target.capability
    environment = {"arch": arch, "device": DEVICE, "capability": str(timed_on)}
    histories = []
    with Builder(find_toolchain(timed_on), Cache()) if hashed else nullcontext() as builder:
        for problem in problems:
            history = History(problem, environment, roofline_us=1.0)
            axes = narrowed(problem) if callable(narrowed) else narrowed
            ranked = rank(legal_spaces(problem, target, narrowed=axes), target.typical)
            for number, candidate in enumerate(ranked[:trials]):
                config = candidate.config
                digest = builder.kernel_hash(config, timed_on) if builder else "0" * 32
                built = Artifact(config.kernel_name, digest, "nowhere.so", 128, 0, 1.0)
                time_us = candidate.predicted_us * random.Random(config.label).uniform(1, 1.05)
                history.screened.append(
                    TrialRecord(number, KernelRecord.of(config, built), _took(time_us))
                )
            winner, faster = history.winner, (baselines or {}).get(problem)
            rival = _took(winner.result.time_us * (0.9 if faster else 1.1))
            comparison = Comparison((winner.result,), faster or "cublasGemmEx", rival)
            history.finals.append(Final(len(history.screened), (winner.number,), comparison))
            histories.append(history)
    folder.mkdir(parents=True, exist_ok=True)
    tables.write_tables(histories, folder)
    return folder


def _took(time_us):
    return Result(Status.OK, samples_us=(time_us,) * 3, error=1e-3)


def kept_bundle(folder):
    """A real bundle of format 1, for gemm 16x512x256 in bf16, from an H100 and an x86-64 host."""
    if platform.machine() != "x86_64":
        pytest.skip("the kept bundle's libraries are for x86-64")
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1/bundle.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder / "bundle"


def compile_engine(folder, capability, *more):
    """examples/header_engine.cu, with the header that is in `folder`."""
    toolchain = find_toolchain(capability)
    nvcc, source = toolchain.nvcc.path, Path(__file__).parents[2] / "examples/header_engine.cu"
    command = [nvcc, "-std=c++17", "--expt-relaxed-constexpr", "-w", "-I.", source, *more]
    command += [f"-gencode=arch=compute_{capability},code=sm_{capability}", "-o", "engine"]
    command += [f"-I{toolchain.cutlass.include}", f"-L{nvcc.parents[1]}/lib"]
    subprocess.run([*command, f"-ccbin={toolchain.host_compiler}"], cwd=folder, check=True)
    return folder / "engine"


def compile_example(bundle, folder):
    """The bundle's example.c."""
    nvcc = find_toolchain(80).nvcc.path
    command = [nvcc, "example.c", "-Iinclude", "-Llib", f"-L{nvcc.parents[1]}/lib", "-ltiletune"]
    (folder / "lib").symlink_to(bundle / "lib")
    command += ["-Xlinker", "-rpath,$ORIGIN/lib", "-o", folder / "example"]
    subprocess.run(command, cwd=bundle, check=True)
    return folder / "example"


def tuned_run(folder, problems, arch="sm80", narrowed=PLAIN, **options):
    return read_tuned(made_up_run(folder, problems, arch, narrowed, **options) / "best.parquet")
