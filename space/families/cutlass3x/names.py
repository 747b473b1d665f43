"""Reads the names that CUTLASS's profiler gives to 3.x kernels."""

import re

from tiletune.space.check.reading import KERNEL, Reading
from tiletune.space.elements import ELEMENTS

# Such as cutlass3x_sm90_tensorop_gemm_f16_f16_f32_void_f16_128x128x64_2x1x1_0_tnn_align8_....
_NAME = re.compile(
    r"cutlass3x_(?P<arch>sm(?:90|100|120))_tensorop_(?:[a-z]\d+x\d+x\d+)?(?:[a-z]+\d+|e\dm\d)?"
    r"gemm(?P<grouped>_grouped)?_(?P<types>(?:[a-z][a-z\d]*_){5})(?P<tile>\d+x\d+x\d+)"
    r"_(?P<cluster>[1-9]\d*x\d+x\d+)_(?P<stages>\d+)_(?P<layouts>[nt]{3})_align(?P<align>\d+)"
    r"(?P<stream_k>_stream_k)?(?P<cpasync>_cpasync(?=_warp))?(?P<tma>_warpspecialized)?"
    r"(?:_(?P<kind>pingpong|cooperative|1sm|2sm))?(?P<fast>_fp8_fastaccum)?"
    r"(?:_epi_(?P<epilogue>tma|nosmem))?"
)


def read_name(name: str) -> Reading | None:
    """Read a kernel's name. Returns None if it is not the name of a 3.x kernel."""
    if not name.startswith("cutlass3x_") or "align" not in name:
        return None
    found = _NAME.fullmatch(name)
    a, b, sums, c, d = found["types"].split("_")[:5] if found else [""] * 5
    if not found or not {a, b, sums, d} <= ELEMENTS.keys() or ELEMENTS[a].size != ELEMENTS[b].size:
        why = "the rules cover dense, warp-specialised GEMMs of the usual types, in fixed clusters"
        return Reading(name, unread={KERNEL: why})
    schedule = found["kind"] or ("tma" if found["tma"] else "auto")
    if found["cpasync"]:
        schedule = "KernelCpAsyncWarpSpecialized" + (found["kind"] or "").capitalize()
    layouts = ["row" if letter == "t" else "col" for letter in found["layouts"]]
    keys: dict[str, object] = {
        **{"api": "3x", "problem": "grouped" if found["grouped"] else "gemm"},
        **{"dtype_a": a, "dtype_b": b, "dtype_c": d, "dtype_acc": sums, "has_source": c != "void"},
        **dict(zip(("layout_a", "layout_b", "layout_c"), layouts, strict=True)),
        **{key: found[key] for key in ("arch", "tile", "cluster", "stages")},
        **{"align_a": found["align"], "align_b": found["align"], "schedule": schedule},
        "epilogue": found["epilogue"] or "auto",
        "tile_scheduler": "stream_k" if found["stream_k"] else "default",
        "fast_accum": bool(found["fast"]),
    }
    return Reading(name, keys=keys)
