"""The CSV that CUTLASS's profiler writes, or prints at the end of its report."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tiletune.errors import TiletuneError
from tiletune.inputs import delimited
from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.records import read_record
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import is_missing, key, label, plain, shown

NAME = "CUTLASS profiler output"

_HEADING = re.compile(r"operation[ _-]?kind", re.I)
_COLUMNS = {name: name for name in ("m", "n", "k", "alpha", "beta")} | {
    "batchcount": "batch",
    "accum": "accumulator",
    "problemsizes": "sizes",
    "sidemode": "side",
    "fillmode": "fill",
    "diagtype": "diag",
}
_KINDS = {
    "gemm": "gemm",
    "blockscaledgemm": "gemm",
    "blockwisegemm": "gemm",
    "groupedgemm": "grouped",
    "trmm": "trmm",
}
_LETTERS = {"row": "t", "t": "t", "column": "n", "col": "n", "n": "n"}


def recognises(source: Source) -> bool:
    return _HEADING.search(source.text) is not None and any(_headers(source))


def read(source: Source) -> Iterator[Entry | Skip]:
    """Each header starts a table, since reports are appended and versions differ."""
    headers = list(_headers(source))
    ends = [header.line - 1 for header in headers[1:]] + [len(source.lines)]
    known: dict[tuple[tuple[str, str], ...], Entry | Skip] = {}
    for header, end in zip(headers, ends, strict=True):
        names = [key(heading) for heading in header.headings]
        read_up_to = max((at for at, name in enumerate(names) if name in _COLUMNS), default=0)
        least = min(len(names), max(len(names) - 3, read_up_to + 2))  # a failed run has no times
        lines = source.lines[:end]
        mark = delimited.find_mark(lines, header, {name: at for at, name in enumerate(names)})
        for number, cells in delimited.rows(lines, header.separator, header.line):
            place, row = f"line {number}", dict(zip(names, cells, strict=False))
            if not _is_result(row):
                continue
            delimited.require_width(number, cells, header)
            with located(place):
                record = _record(row, complete=len(cells) >= least)
            if isinstance(record, str):
                yield Skip(place, record)
                continue
            if (content := tuple(record.items())) not in known:
                known[content] = read_record(source, place, record, mark)
            yield replace(known[content], place=place)


def _headers(source: Source) -> Iterator[delimited.Header]:
    for number, line in enumerate(source.lines, 1):
        for separator in delimited.SEPARATORS if _HEADING.search(line) else ():
            headings = delimited.split(line, separator)
            if {"operationkind", "provider"} <= set(map(key, headings)):
                yield delimited.Header(number, separator, headings)
                break


def _is_result(row: dict[str, str]) -> bool:
    """The rest of a printed report may lie between two tables."""
    return bool(row.get("provider") and re.fullmatch(r"\w+", row.get("operationkind", "")))


def _record(row: dict[str, str], complete: bool) -> dict[str, str] | str:
    """The row as one of a list of shapes, or the reason that it is none."""
    operation = key(row["operationkind"])
    if operation not in _KINDS:
        return f"{label(row['operationkind'])} is not a product that tiletune tunes"
    if not complete:
        return "the row is cut short"
    if re.search("sparse|planar", plain(row.get("gemmkind"))):
        return f"no kernel computes a {label(row['gemmkind'])} product"
    if operation == "trmm" and not re.fullmatch(r"[0.,]*", row.get("beta", "")):
        return "no TRMM kernel takes a beta"
    record = {"m": ""} | {column: row[name] for name, column in _COLUMNS.items() if name in row}
    record |= {"problem": _KINDS[operation], "scales": "tensor"}
    name = plain(row.get("operation", ""))
    if "block" in operation or re.search(r"ue8m0|ue4m3|\dx\d+f32x", name):
        record["scales"] = "block of any size"
    if "fastaccum" in name:
        record["fast_accum"] = "true"
    output = "c" if is_missing(row.get("d")) else "d"
    if is_missing(row.get("a")):  # a report that was cut down to its sizes
        return record
    tensors = [_tensor(each, row.get(each, "")) for each in ("a", "b", output)]
    (a, b, record["output"]), layouts = zip(*tensors, strict=True)
    if odd := [layout for layout in layouts if layout not in _LETTERS]:
        return f"no kernel takes the layout {label(odd[0])}"
    record["layout"] = "".join(_LETTERS[layout] for layout in layouts)
    if a == b == "f32" and plain(row.get("opclass")) == "tensorop":
        a = b = _tensor_core_f32(name)
    return record | {"dtype": a, "dtype_b": b}


def _tensor_core_f32(kernel: str) -> str:
    """Only a kernel's name tells what its tensor cores make of f32 operands."""
    if narrow := re.search(r"\d(b?f16)(gemm|trmm)", kernel):
        return f"f32 rounded to {narrow[1]}"
    three_passes = re.search("s1688(gemm|trmm)", kernel) and "tf32" not in kernel
    return "f32" if three_passes else "tf32"


def _tensor(name: str, cell: str) -> tuple[str, str]:
    dtype, colon, layout = plain(cell).partition(":")
    if not colon:
        raise TiletuneError(f"{name.upper()} is {shown(cell)}; write it like f16:column")
    return dtype.strip(), layout.strip()
