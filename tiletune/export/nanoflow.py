"""Writes winners as the tags of Nanoflow's `gemm_op_tag`."""

import json
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.export.winners import Timing, Tuned

SPACE_FILE = "examples/nanoflow.toml"

# What Nanoflow's CutlassGEMMWrapper fixes. A tag holds the rest.
_FIXED: dict[str, Any] = {
    "problem": "gemm",
    "dtype_a": "f16",
    "op_class": "tensorop",
    "arch_tag": "sm80",
    **dict.fromkeys(("align_a", "align_b", "align_c"), 8),
    **{"instruction_m": 16, "instruction_n": 8, "instruction_k": 16},
    **{"exchange": False, "stream_k": False, "swizzle": 1},
}
_TAGGED = ("tile_m", "tile_n", "tile_k", "warp_m", "warp_n", "warp_k", "split_k", "stages")
_LAYOUTS = {"r": "RowMajor", "c": "ColumnMajor"}


def nanoflow_tags(tuned: Tuned) -> tuple[bytes, list[str]]:
    """Return a JSON list of the winners that have a tag, and a reason for each that has none."""
    tagged, left_out = [], []
    for winner in tuned.winners:
        problem = winner.problem
        if misfit := _misfit(winner):
            left_out.append(f"{problem}: {misfit}")
            continue
        # For a column-major output CUTLASS computes the transposed product, just as was timed.
        layouts = (_LAYOUTS[letter] for letter in problem.layout.ljust(3, "r"))
        tag = "_".join([*(str(getattr(winner.config, name)) for name in _TAGGED), *layouts])
        tagged.append({"name": problem.name, "m": problem.m, "n": problem.n, "k": problem.k})
        tagged[-1]["tag"] = tag
    if not tagged:
        raise TiletuneError(
            f"Nanoflow can express no winner ({left_out[0]}); tune with --arch sm80 --dtype f16 "
            f"--space {SPACE_FILE}"
        )
    return json.dumps(tagged, indent=1).encode() + b"\n", left_out


def _misfit(winner: Timing) -> str | None:
    values = winner.config.values()
    if not values.keys() >= {*_FIXED, *_TAGGED}:
        return f"a {winner.config.family} kernel is no CUTLASS 2.x Gemm"
    if winner.problem.batch > 1 or winner.problem.bias:
        return "its wrapper has neither a batch nor a bias"
    wrong = (name for name, fixed in _FIXED.items() if values[name] != fixed)
    return next((f"{n} is {values[n]}, and its wrapper has {_FIXED[n]}" for n in wrong), None)
