"""The header of CUTLASS types."""

import subprocess

import pytest
from made_up_runs import PLAIN, compile_engine, made_up_run

from tiletune import Problem, TiletuneError
from tiletune.export.header import cutlass_header
from tiletune.export.nanoflow import nanoflow_tags
from tiletune.export.winners import read_tuned


@pytest.mark.parametrize("write", [cutlass_header, nanoflow_tags])
def test_our_own_kernels_are_no_cutlass_types(layers, write):
    with pytest.raises(TiletuneError, match="tune with --"):
        write(layers)


@pytest.mark.compiler
def test_the_header_compiles_in_two_files_of_one_program(tune, tmp_path):
    name = "*/ #error\n"
    problems = [Problem.gemm(m, 4096, 1024, name=name) for m in (8, 1024)]
    problems += [Problem.experts(64, 512, 256, 8), Problem.trmm(256, 128)]
    few = PLAIN | {"swizzle": (1,), "split_k": (1,)}
    made_up_run(tmp_path, problems, "sm80", lambda p: few | {"exchange": (p.m == 8,)}, trials=1)
    done = tune("export", ".", "--format", "header", "--out", ".")
    header = (tmp_path / "tiletune_kernels.cuh").read_text()
    assert (done.returncode, name in header) == (0, False)
    assert "kTransposed = true" in header
    (tmp_path / "sizes.cu").write_text(
        '#include "tiletune_kernels.cuh"\n#include <cstdio>\n'
        'auto show = [](auto c) { printf("%d ", decltype(c)::Kernel::Mma::Shape::kN); };\n'
        "int found = tiletune::grouped_bf16_rc_8experts(70, 512, 256, show) +\n"
        "    tiletune::trmm_f32_rr_left_lower_nonunit(256, 128, 256, show) +\n"
        "    tiletune::gemm_bf16_rc(8, 4096, 1024, show) + tiletune::gemm_bf16_rc(8, 8, 8, show);\n"
    )
    program = compile_engine(tmp_path, 80, "sizes.cu")
    printed = subprocess.run([program], capture_output=True, text=True).stdout.split()
    winners = read_tuned(tmp_path / "best.parquet").winners
    assert printed[:4] == [*(str(winners[i].config.tile_n) for i in (2, 3, 0)), "usage:"]


@pytest.mark.slow
def test_the_default_winners_for_sm80_are_refused_or_listed_with_the_remedy(tune, tmp_path):
    remedy = "tune with --family cutlass2x and another --out"
    problems = [Problem.gemm(16, 256, 256), Problem.gemm(16, 256, 256, layout="rr")]
    for count, status in ((1, 2), (2, 0)):
        made_up_run(tmp_path, problems[:count], "sm80", {"tile_m": (64,)}, trials=1)
        done = tune("export", ".", "--format", "header", "--out", ".")
        assert done.returncode == status
        assert "mma kernels are no CUTLASS types" in done.stderr
        assert remedy in done.stderr
        assert (tmp_path / "tiletune_kernels.cuh").exists() == (status == 0)


@pytest.mark.slow
def test_no_cutlass_family_is_suggested_for_block_scales(tmp_path):
    problem = Problem.gemm(16, 256, 256, dtype="e4m3", scales="block")
    made_up_run(tmp_path, [problem], "sm90", {"tile_m": (64,), "tile_n": (32,)}, trials=1)
    with pytest.raises(TiletuneError, match=r"no CUTLASS types\); export a bundle$"):
        cutlass_header(read_tuned(tmp_path / "best.parquet"))
