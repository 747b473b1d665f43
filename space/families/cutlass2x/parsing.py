"""Reads a `cutlass2x` configuration from a user's keys, with defaults for those left out."""

from collections.abc import Mapping
from typing import Any

from tiletune.errors import require_choice
from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass2x.config import MATHS, Cutlass2xConfig, WrittenConfig
from tiletune.space.families.cutlass2x.instructions import instructions
from tiletune.space.families.cutlass2x.tags import TagOnly, find_tag
from tiletune.space.keys import Keys
from tiletune.space.problem import PRODUCT_KINDS, Size
from tiletune.space.target import Target

OP_CLASSES = ("tensorop", "simt", "wmma")
OPERATORS = (
    "auto",
    "default",
    *(
        f"OpMultiplyAdd{kind}"
        for kind in ("", "Saturate", "FastAccum", "FastF32", "Complex", "ComplexFastF32")
    ),
    "OpMultiplyAddGaussianComplex",
)


def parse_keys(given: Mapping[str, object]) -> tuple[Cutlass2xConfig, Target]:
    """Read the kernel's own fields, without the problem's sizes and other written extras."""
    written, target = parse_written(given)
    names = Cutlass2xConfig.names("given", "axis", "launch")
    return Cutlass2xConfig(**{name: getattr(written, name) for name in names}), target


def parse_written(given: Mapping[str, object]) -> tuple[WrittenConfig, Target]:
    """Read all the keys. `arch` is the ArchTag, and sets the limit on shared memory.

    Beside an `arch_tag`, `arch` is the GPU, and limits the instructions too.
    """
    keys = Keys(given)
    keys.choice("api", ["2x"], "2x")
    tag = find_tag(keys.text("arch_tag", keys.text("arch", "sm80")))
    target = find_tag(keys.text("arch", tag.arch))
    if not ("arch" in keys and "arch_tag" in keys):
        target = TagOnly(**vars(target))
    problem = keys.choice("problem", PRODUCT_KINDS, "gemm")
    op_class = keys.choice("op_class", OP_CLASSES, "tensorop")
    trmm, simt = problem == "trmm", op_class == "simt"

    dtype = keys.choice("dtype", ELEMENTS, "f32" if trmm else "f16")
    a = ELEMENTS[keys.choice("dtype_a", ELEMENTS, dtype)]
    b = ELEMENTS[keys.choice("dtype_b", ELEMENTS, a.name)]
    c = ELEMENTS[keys.choice("dtype_c", ELEMENTS, a.output)]
    operator = keys.text("operator", "auto")
    require_choice("operator", operator, OPERATORS)
    math = next(name for name in reversed(MATHS) if operator.endswith(MATHS[name]))

    side = 64 if a.size >= 8 else 128
    tile = keys.shape("tile", (side, side, 8 if simt else max(16, 64 // a.size)))
    halves = [extent // 2 if extent >= 64 else extent for extent in tile.values()]
    core = "volta" if (op_class, tag.arch) == ("tensorop", "sm70") else op_class
    multistage = op_class == "tensorop" and min(tag.capability, target.capability) >= 80
    values: dict[str, Any] = {
        "problem": problem,
        "dtype_a": a.name,
        "dtype_b": b.name,
        "dtype_c": c.name,
        "dtype_acc": keys.choice("dtype_acc", ELEMENTS, a.accumulators[0]),
        "math": keys.choice("math", MATHS, math),
        "layout_a": keys.choice("layout_a", ["row", "col"], "row"),
        "layout_b": keys.choice("layout_b", ["row", "col"], "col"),
        "layout_c": keys.choice("layout_c", ["row", "col"], "row"),
        **keys.triangle(problem),
        "conj": keys.flag("conj"),
        "has_scales": keys.flag("has_scales"),
        "op_class": op_class,
        "arch_tag": tag.arch,
        **tile,
        **keys.shape("warp", (halves[0], halves[1], tile["tile_k"])),
        **keys.shape("instruction", _usual_instruction(core, a.name, target.capability)),
        "stages": keys.number("stages", 3 if multistage else 2),
        "align_a": keys.number("align_a", 1 if trmm or simt else a.vector),
        "align_b": keys.number("align_b", 1 if simt else b.vector),
        "align_c": keys.number("align_c", 1 if simt else c.vector),
        "exchange": keys.flag("exchange"),
        "stream_k": keys.flag("stream_k"),
        **{key: keys.number(key, 1) for key in Cutlass2xConfig.names("launch")},
        "written_operator": operator,
        "epilogue_c": keys.choice("epilogue_c", ["auto", *ELEMENTS], "auto"),
        "epilogue_acc": keys.choice("epilogue_acc", ["auto", *ELEMENTS], "auto"),
        **keys.sizes(),
    }
    keys.refuse_unread()
    return WrittenConfig(**values), target


def _usual_instruction(core: str, dtype: str, capability: int) -> Size:
    if core == "simt":
        return 1, 1, 1
    core = "mma" if core == "tensorop" else core
    shapes = instructions(core, dtype, capability) or instructions(core, dtype)
    return [(16, 8, 8), *shapes][-1]
