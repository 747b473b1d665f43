"""Reads the names that CUTLASS's profiler gives to 2.x kernels."""

import re

from tiletune.space.check.reading import KERNEL, Reading
from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass2x.instructions import instructions
from tiletune.space.families.cutlass2x.parsing import parse_written
from tiletune.space.families.cutlass2x.rules import WRITTEN_RULES
from tiletune.space.keys import spell_extents
from tiletune.space.rules import broken_rules

# Such as cutlass_tensorop_f16_s16816gemm_f16_256x128_32x3_tn_align8. A type is left out where it is
# the accumulator's, which is the letter before the instruction.
_NAME = re.compile(
    r"cutlass_(?:(?P<arch>\d\d)_)?(?P<op_class>simt|tensorop|wmma_tensorop)_(?:(?P<c>[a-z\d]+)_)?"
    r"(?P<acc>[hsdicz])(?P<instruction>\d*)(?P<fast>fastaccum)?(?P<inner>[a-z\d]*?)"
    r"gemm(?P<grouped>_grouped)?(?P<types>(?:_[a-z][a-z\d]*)*)_(?P<m>\d{1,4})x(?P<n>\d{1,4})"
    r"_(?P<k>\d{1,4})x(?P<stages>\d\d?)_(?P<layouts>[a-z\d]+)_align(?P<align>\d\d?)(_schedule\w+)?"
)
_SUMS = {"h": "f16", "s": "f32", "d": "f64", "i": "s32", "c": "cf32", "z": "cf64"}
_WARP_COUNTS = ((2, 2), (4, 2), (2, 4), (4, 1), (1, 4), (2, 1), (1, 2), (1, 1), (4, 4))


def read_name(name: str) -> Reading | None:
    """Read a kernel's name. Returns None if it is not the name of a 2.x GEMM."""
    if not (found := _NAME.fullmatch(name)):
        return None
    reading, sums = Reading(name), _SUMS[found["acc"]]
    types = found["types"].split("_")[1:] or [sums]
    a, b, c, op_class = types[0], types[-1], found["c"] or sums, found["op_class"].split("_")[0]
    if (
        not {a, b, c} <= ELEMENTS.keys()
        or ELEMENTS[a].size != ELEMENTS[b].size
        or found["inner"] not in ("", "tf32", a)
        or not re.fullmatch("[ntch]{2}", found["layouts"])
    ):
        reading.unread[KERNEL] = "the rules do not cover its types, layouts or arithmetic"
        return reading
    core = {"tensorop": "volta" if (a, found["instruction"]) == ("f16", "884") else "mma"}
    shapes = instructions(core.get(op_class, op_class), a)
    named = [s for s in shapes if "".join(map(str, s)) == (found["instruction"] or "111")]
    if not named:
        reading.unread[KERNEL] = f"the rules know no {found['instruction']} instruction for {a}"
        return reading
    instruction = max(shapes) if op_class == "simt" else named[0]
    m, n, k, stages, align = (int(found[key]) for key in ("m", "n", "k", "stages", "align"))
    first = shapes[instruction]
    arch = 80 if stages > 2 and first < 80 else 75 if first == 72 else first
    layouts = ["row" if letter in "th" else "col" for letter in found["layouts"]]
    keys = reading.keys = {
        "problem": "grouped" if found["grouped"] else "gemm",
        **{"dtype_a": a, "dtype_b": b, "dtype_c": c, "dtype_acc": sums},
        **{"layout_a": layouts[0], "layout_b": layouts[1], "layout_c": "col"},
        **{"op_class": op_class, "arch": f"sm{arch}", "tile": f"{m}x{n}x{k}", "stages": stages},
        **{"instruction": spell_extents(instruction), "align_a": align, "align_b": align},
        "align_c": 1 if op_class == "simt" else min(align, ELEMENTS[c].vector, 8),
        "math": "fast_accum" if found["fast"] else "plain",
    }
    warps = [f"{max(1, m // down)}x{max(1, n // across)}x{k}" for down, across in _WARP_COUNTS]
    if min(m, n, k, stages, align) < 1:
        return None
    keys["warp"] = min(
        warps, key=lambda w: len(broken_rules(WRITTEN_RULES, *parse_written(keys | {"warp": w})))
    )
    reading.notes.append("a name has no warp shape, so this takes one that suits the tile")
    return reading
