"""Tags for Nanoflow's CUTLASS wrapper."""

import json
from pathlib import Path

import pytest
from made_up_runs import LAYERS, PLAIN, made_up_run

from tiletune import Problem
from tiletune.export.nanoflow import SPACE_FILE, nanoflow_tags
from tiletune.space.families import legal_spaces
from tiletune.space.space_file import read_space
from tiletune.space.target import TARGETS


@pytest.mark.slow
def test_nanoflow_gets_tags_for_what_its_wrapper_can_express(tune, tmp_path):
    half = [Problem.gemm(384, 6144, 4096, dtype="f16", layout=each) for each in ("rr", "crc")]
    one = {"tile_m": (128,), "tile_n": (128,), "warp_m": (64,), "warp_n": (64,), "stages": (5,)}
    one |= {"split_k": (2,), "swizzle": (1,)}
    made_up_run(tmp_path / "run", [*half, LAYERS[0]], "sm80", PLAIN | one)
    done = tune("export", "run", "--format", "nanoflow")
    assert [each["tag"] for each in json.loads(done.stdout)] == [
        "128_128_32_64_64_32_2_5_RowMajor_RowMajor_RowMajor",
        "128_128_32_64_64_32_2_5_ColumnMajor_RowMajor_ColumnMajor",
    ]
    assert "dtype_a is bf16" in done.stderr


def test_the_nanoflow_space_holds_only_what_has_a_tag(layers):
    user = read_space(Path(__file__).parents[2] / SPACE_FILE)
    problem = Problem.gemm(384, 6144, 4096, dtype="f16", layout="rr")
    (space,) = legal_spaces(problem, TARGETS["sm80"], user=user)
    launches = [config for kernel in space.kernels for config in space.launches(kernel)]
    winner = type(layers.winners[0])
    content, left_out = nanoflow_tags(layers.keeping(winner(problem, c, {}) for c in launches))
    assert not left_out
    assert len({each["tag"] for each in json.loads(content)}) == len(launches) > 100
