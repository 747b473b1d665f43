"""One row of a list of shapes, whether it came from CSV, JSON or Parquet."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tiletune import limits
from tiletune.errors import TiletuneError, require_choice
from tiletune.inputs.entry import Entry, Skip, from_blas
from tiletune.inputs.precision import (
    Precision,
    dtype_name,
    of_operands,
    with_other_types,
    with_weight_format,
)
from tiletune.inputs.routines import parse_routine
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import flag, is_missing, key, label, plain, real, shown, whole
from tiletune.space.dtypes import DTYPES
from tiletune.space.problem import KINDS, SCALES, Problem, Size
from tiletune.space.weight_formats import WEIGHT_FORMATS

Record = Mapping[str, Any]

_KINDS = {kind: kind for kind in KINDS} | {"groupedgemm": "grouped", "experts": "grouped"}
_TRIANGLE = {
    "side": {"l": "left", "r": "right"},
    "fill": {"l": "lower", "u": "upper"},
    "diag": {"n": "nonunit", "u": "unit"},
}
_CUTLASS = re.compile("[nt]{3}")  # of A, B and D; t is row-major
_SCALE_WORDS = {"rowwise": "row", "perrow": "row", "tensorwise": "tensor", "pertensor": "tensor"}
_SCALE_WORDS |= {key(name): name for name in SCALES} | {"blockwise": "block"}


def read_record(source: Source, place: str, record: Record, mark: str | None = ".") -> Entry | Skip:
    """Make a row's problem. `record` has the names in `columns`; `mark` is its decimal mark."""
    given = {column: value for column, value in record.items() if not is_missing(value)}
    if routine := parse_routine(str(given.get("problem", ""))):
        if routine.name not in KINDS:
            return Skip(place, f"{routine.name} is not a product that tiletune tunes")
        if routine.dtype and "dtype_b" not in given:
            given.setdefault("dtype", routine.dtype)
        given["problem"] = routine.name
    if key(str(given.get("problem"))) == "moe" and "top_k" not in record:
        source.note("without a top_k column, moe only names a product, and is no whole layer")
        given.setdefault("name", given.pop("problem"))
    per_token = not {"m", "shape", "sizes"} & record.keys()
    with located(place):
        problem = _problem(source, {"m": 1} | given if per_token else given, mark)
        limits.require_within(problem.groups or 0, limits.GROUPS, "groups", "give fewer")
        return Entry(place, problem, _precision(source, given), per_token)


def parse_size(value: Any, mark: str | None = ".") -> Size:
    """`16x4096x512`, `(16, 4096, 512)` or a list of three numbers."""
    parts = value
    if isinstance(value, str):
        text = plain(value).strip("()[] ")
        parts = re.split(r"[x\u00d7*]" if re.search(r"[x\u00d7*]", text) else r"[,;\s]+", text)
    if not isinstance(parts, list) or len(parts) != 3:
        raise TiletuneError(f"the shape {shown(value)} is malformed; write it as MxNxK")
    m, n, k = parts
    return whole(m, "m", mark, least=0), whole(n, "n", mark), whole(k, "k", mark)


def _problem(source: Source, given: dict[str, Any], mark: str | None) -> Problem:
    kind = _KINDS.get(key(str(given.get("problem", ""))))
    options = _options(given, mark)
    if (dtype := dtype_name(given.get("dtype"))) in DTYPES and DTYPES[dtype].is_complex:
        options["dtype"] = dtype  # with a real type, the problem would drop `conj`
    if name := given.get("name", None if kind else given.get("problem")):
        options["name"] = label(name)
    if "sizes" in given:
        sizes = [parse_size(size, mark) for size in _listed(given["sizes"], "sizes")]
        options.pop("groups", None)
        return _fold(Problem.grouped(sizes, **options), given)
    if "shape" in given:
        given = given | dict(zip("mnk", parse_size(given["shape"], mark), strict=True))
    m, n = (whole(given.get(name), name, mark) for name in "mn")
    if kind == "trmm" and "k" not in given:
        return _fold(Problem.trmm(m, n, **options), given)
    k = whole(given.get("k"), "k", mark)
    if kind == "trmm":
        return _fold(replace(Problem.trmm(m, n, **options), k=k), given)
    if counts := options.get("expert_counts"):
        options.setdefault("groups", len(counts[0]))
    if kind == "moe":
        options["top_k"] = whole(given.get("top_k"), "top_k", mark)
        options["activation"] = plain(given.get("activation", "")) or None
        return Problem(kind, m, n, k, **options)
    if kind == "grouped" or options.get("groups", 1) > 1:
        kind = kind or "grouped"
    else:
        options.pop("groups", None)
    if given.keys() & {"transa", "transb"}:
        if "layout" in given or kind == "grouped":
            raise TiletuneError("transa and transb go with neither a layout nor groups; use layout")
        source.note("transa and transb mark column-major BLAS calls, so m and n are exchanged")
        return from_blas(_transposes(given), m, n, k, **options)
    return _fold(Problem(kind or "gemm", m, n, k, **options), given)


def _options(given: Record, mark: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in given.items():
        if name == "batch":
            options[name] = whole(value, name, mark)
        elif name == "groups" and (count := whole(value, name, mark, least=0)):
            options[name] = count
        elif name in ("alpha", "beta", "weight"):
            options[name] = real(value, name, mark)
        elif name in ("bias", "trans", "conj"):
            options[name] = flag(value, name)
        elif name in _TRIANGLE:
            options[name] = _TRIANGLE[name].get(plain(value), key(str(value)))
        elif name == "layout":
            options[name] = _layout(value)
        elif name == "expert_counts" and (listed := _listed(value, name)):
            records = listed if all(isinstance(each, list) for each in listed) else [listed]
            options[name] = [[whole(x, "a count", least=0) for x in each] for each in records]
    return options


def _layout(value: Any) -> str:
    text = key(str(value)).replace("major", "")
    text = re.sub("col(umn)?", "c", text.replace("row", "r"))
    if re.fullmatch("[nt]{2}", text):
        raise TiletuneError(
            f"layout {text} means one thing in BLAS and another in row-major libraries; write r "
            f"or c for A and B (rc is a Linear layer), or give BLAS's transa and transb columns"
        )
    return text.translate(str.maketrans("tn", "rc")) if _CUTLASS.fullmatch(text) else text


def _fold(problem: Problem, given: Record) -> Problem:
    """A layout in CUTLASS's letters is a foreign call, and is turned into our row-major form."""
    return problem.row_major if _CUTLASS.fullmatch(key(str(given.get("layout")))) else problem


def _transposes(given: Record) -> str:
    letters = ""
    for name in ("transa", "transb"):
        letter = plain(given.get(name, "n")).rpartition("op_")[2]
        if letter not in ("n", "t", "c"):
            raise TiletuneError(
                f"{name} is {shown(given[name])}, which does not tell whether the matrices are "
                f"column-major; write BLAS's N or T, or give a layout column such as rc"
            )
        letters += letter
    return letters


def _listed(value: Any, what: str) -> list[Any]:
    if isinstance(value, str):
        if sizes := re.findall(r"\b\d++x\d++x\d++", plain(value)):
            return sizes
        try:
            value = json.loads(value) if "[[[" not in "".join(value.split()) else value
        except (ValueError, RecursionError):
            value = str(value)
    if not isinstance(value, list):
        raise TiletuneError(f"{what} is {shown(value)}; write it as a JSON list")
    return value


def _precision(source: Source, given: Record) -> Precision:
    """The column of B's type may name a weight format too, if that of A's type is there."""
    given, packed = dict(given), plain(given.get("weight_format", ""))
    of_b = plain(given.get("dtype_b", ""))
    if of_b in WEIGHT_FORMATS and "dtype" in given and packed in ("", of_b):
        packed = plain(given.pop("dtype_b"))
    precision = _unpacked_precision(source, given)
    return with_weight_format(precision, packed) if packed else precision


def _unpacked_precision(source: Source, given: Record) -> Precision:
    scales = key(str(given.get("scales", "")))
    scales = _SCALE_WORDS.get(scales, scales)
    if scales not in SCALES and re.search(r"block|group|mx|vec|\dx\d", scales):
        return Precision(obstacle=f"block scales ({label(given['scales'])}) are unsupported")
    if scales:
        require_choice("scales", scales, SCALES)
    fast = flag(given.get("fast_accum", False), "fast_accum")
    if (a := given.get("dtype", given.get("dtype_b"))) is None:
        return Precision(None, scales or None, fast)
    precision = of_operands(a, given.get("dtype_b", a), scales or None, fast)
    return with_other_types(source, precision, given.get("output"), given.get("accumulator"))
