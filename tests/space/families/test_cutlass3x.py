"""The `cutlass3x` family without a GPU. A kernel takes nvcc most of a minute, so few are built."""

import ctypes
import json
import re
import subprocess
from pathlib import Path

import pytest

from tiletune import Problem, TiletuneError
from tiletune.codegen import nvcc
from tiletune.codegen.artifact import Artifact
from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.render import render
from tiletune.codegen.toolchain import find_toolchain
from tiletune.space.families import FAMILIES, legal_spaces
from tiletune.space.ranking import rank
from tiletune.space.target import TARGETS
from tiletune.space.verdict import check_keys

FAMILY = FAMILIES["cutlass3x"]


def keys(words):
    return {"api": "3x"} | dict(word.split("=") for word in words.split())


def config(words):
    assert check_keys(keys(words)).legal
    return FAMILY.parse(keys(words))[0]


@pytest.mark.parametrize(
    ("words", "rule"),
    [
        ("arch=sm100 arch_tag=sm90", "target_runs_the_tag"),
        ("schedule=pingpong tile_scheduler=stream_k", "scheduler_suits_the_kernel"),
        ("dtype=s8 layout_b=row schedule=cpasync", "layouts_suit_the_main_loop"),
        ("schedule=cpasync align_a=16", "copies_are_aligned"),
        ("dtype=s8 layout_a=col layout_b=row tile=64x128x128", "transposed_tiles_are_whole_lines"),
        ("tile=64x8x16 cluster=4x1x1 stages=4", "multicast_slices_are_aligned"),
        ("dtype=tf32 layout_a=col stages=4", "register_loop_counts_its_stages"),
        ("dtype=tf32 layout_a=col tile=128x128x16", "register_loop_has_four_steps"),
        ("arch=sm120 schedule=pingpong tile=192x64x64", "tile_m_suits_the_schedule"),
        ("tile=64x24x64", "stages_keep_the_swizzle"),
        ("tile=64x8x64 stages=3", "stages_keep_the_swizzle"),
        ("dtype=s8 layout_b=row tile=64x128x128", "swapped_tiles_take_each_others_layouts"),
        ("epilogue=tma tile=64x24x64 layout_b=row", "epilogue_can_store"),
        ("epilogue=tma align_c=4", "epilogue_can_store"),
        ("epilogue=tma dtype=tf32 layout_b=row", "epilogue_can_store"),
        ("arch=sm120 epilogue=nosmem", "epilogue_can_store"),
        ("arch=sm100 tile=64x96x64 has_source=no epilogue=tma", "epilogue_can_store"),
        ("epilogue=nosmem has_bias=yes", "epilogue_can_fuse"),
        ("epilogue=tma stages=7", "fits_shared_memory"),
        ("split_k=2", "launch_suits_the_scheduler"),
    ],
)
def test_one_cause_breaks_one_rule_and_has_a_fix(words, rule):
    verdict = check_keys(keys(words))
    assert [reason.rule for reason in verdict.reasons] == [rule]
    assert check_keys(keys(words) | verdict.fix).legal


@pytest.mark.parametrize(
    ("arch", "problem", "family"),
    [
        ("sm100", Problem.gemm(64, 256, 256, bias=True), "cutlass3x"),
        ("sm100", Problem.experts(64, 256, 256, 8, dtype="e4m3"), "cutlass3x"),
        ("sm100", Problem.gemm(64, 256, 256, dtype="f32"), "cutlass2x"),
        ("sm120", Problem.gemm(64, 256, 256, dtype="e4m3"), "cutlass3x"),
        ("sm120", Problem.gemm(64, 256, 256), "cutlass2x"),
        ("sm90", Problem.gemm(64, 256, 254), "cutlass3x"),
        ("sm90", Problem.gemm(64, 256, 254, dtype="tf32"), "cutlass2x"),
    ],
)
@pytest.mark.slow
def test_it_is_the_default_where_it_keeps_the_precision(arch, problem, family):
    (space,) = legal_spaces(problem, TARGETS[arch])
    assert space.family.name == family
    for kernel in space.kernels[::200]:
        assert check_keys(json.loads(kernel.key) | {"arch": arch}).legal


def test_fp8_that_cannot_be_promoted_needs_fast_accumulation():
    def spaces(**options):
        problem = Problem.gemm(64, 256, 256, dtype="e4m3", layout="rr", **options)
        return legal_spaces(problem, TARGETS["sm90"], ["cutlass3x"])

    assert all(kernel.exchange for kernel in spaces(fast_accum=True)[0].kernels)
    with pytest.raises(TiletuneError, match="precision_is_kept"):
        spaces()


@pytest.mark.slow
def test_a_huge_batch_is_left_to_persistent_kernels():
    (space,) = legal_spaces(Problem.gemm(8, 8, 8, batch=70_000), TARGETS["sm90"], ["cutlass3x"])
    assert {kernel.schedule for kernel in space.kernels} == {"pingpong", "cooperative"}


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
@pytest.mark.slow
def test_the_cost_model_fits_tiles_to_the_problem(arch):
    def favourite(m):
        spaces = legal_spaces(Problem.gemm(m, 8192, 4096), TARGETS[arch], ["cutlass3x"])
        return rank(spaces, TARGETS[arch].typical)[0].config

    assert min(favourite(8).output_tile) <= 64
    large = favourite(8192)
    assert (large.tile_m * large.tile_n >= 128 * 128, large.store) == (True, "tma")


def test_emit_prints_the_builders_arguments(tune):
    done = tune("emit", "api=3x", "dtype=e4m3", "fast_accum=yes", "problem=grouped", "exchange=yes")
    assert "KernelPtrArrayTmaWarpSpecializedCooperativeFP8FastAccum>" in done.stdout
    assert "ElementD, cutlass::layout::ColumnMajor *, 8" in done.stdout


@pytest.mark.parametrize(("host_builds", "sources"), [(True, 2), (False, 3)])
def test_a_refused_host_half_is_answered_by_an_ordinary_build(monkeypatch, host_builds, sources):
    seen = []

    def run(command, output, processes):
        seen.append(command[-3])
        refused = command[-3] == "host.cpp" and not host_builds
        return nvcc.Compiled(None if refused else command[-3].encode(), output.name)

    monkeypatch.setattr(nvcc, "_run", run)
    toolchain = find_toolchain(100)
    compiled = nvcc.compile_library(toolchain, "", 100, None, arch_specific=True, in_halves=True)
    assert seen == ["kernels.cu", "host.cpp", "kernels.cu"][:sources]
    assert compiled.binary == seen[-1].encode()


@pytest.mark.compiler
def test_a_kernel_builds_in_halves(cache_folder):
    kernel = config("problem=grouped tile=64x16x64 schedule=pingpong epilogue=nosmem exchange=yes")
    with Builder(find_toolchain(90), Cache(cache_folder)) as builder:
        built = builder.submit([kernel], 90)[0].result()
    assert isinstance(built, Artifact), built
    assert built.registers == 168  # a third of the register file for each warpgroup
    assert ctypes.CDLL(built.library)[f"{kernel.kernel_name}_launch"]
    assert b"\0describe_groups\0" in Path(built.library).read_bytes()


@pytest.mark.compiler
def test_every_architectures_launchers_compile_with_the_shared_memory_that_we_expect(tmp_path):
    """The host's half alone, which holds every builder's assertions and is four times as quick."""
    kernels = [
        config("dtype=e4m3 has_scales=yes has_bias=yes tile_scheduler=stream_k stages=4"),
        config("arch=sm100 dtype=e4m3 has_scales=yes cluster=2x1x1 exchange=yes stages=4"),
        config("arch=sm120 has_source=no stages=2"),
    ]
    source = render(FAMILY, kernels)
    for kernel in kernels:
        slack = f"{kernel.smem_bytes} - {kernel.kernel_name}_types::Kernel::SharedStorageSize"
        source += f"static_assert({slack} >= 0 && {slack} <= 3584);\n"
    (tmp_path / "host.cpp").write_text(source)
    toolchain = find_toolchain(100)
    command = [toolchain.nvcc.path, "-std=c++17", "-w", f"-I{toolchain.cutlass.include}", "-c"]
    command += [f"-ccbin={toolchain.host_compiler}", "-Xcompiler=-fpermissive,-fsyntax-only"]
    done = subprocess.run([*command, "host.cpp"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, re.findall("error.*", done.stderr)
