"""cuBLASLt's log, among whatever else the program printed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tiletune.errors import TiletuneError
from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.precision import Precision, dtype_name, of_operands, with_other_types
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import is_number, label, real, whole
from tiletune.space.problem import Problem

NAME = "a cuBLASLt log"

_START = re.compile(r"\[(?:cu|hip)blaslt\](?:\[\w+\])?\[(\w+)\]\[(\w+)\]", re.I)
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_DESCRIPTOR = re.compile(r"\b(a|b|c|d|compute)desc=\[([^\]]*)\]")
_SETTING = re.compile(r"\b(\w+)=(\S+)")
_LONGEST_RECORD = 4096
_SCALES = {  # by the modes of our A and our B
    ("scalar_32f", "scalar_32f"): "tensor",
    ("outer_vec_32f", "outer_vec_32f"): "row",
    ("outer_vec_32f", "scalar_32f"): "row_tensor",
    ("scalar_32f", "outer_vec_32f"): "tensor_row",
    ("vec128_32f", "blk128x128_32f"): "block",
}
_ORDERS = {"order_col": False, "order_row": True}

Settings = dict[str, str]


@dataclass(frozen=True)
class _Matrix:
    """An operand as the product sees it: after its transpose, if it has one."""

    rows: int
    columns: int
    layout: str


def recognises(source: Source) -> bool:
    return _START.search(source.text) is not None


def read(source: Source) -> Iterator[Entry | Skip]:
    """One call is logged at several levels, so only the most direct level present is counted."""
    levels = defaultdict(list)
    for place, level, function, record in _records(source.text):
        if "matmul" in function and "adesc=[" in record:
            levels[level != "trace", not function.endswith("matmul")].append((place, record))
    if not levels:
        raise TiletuneError("the log has no product; record it with CUBLASLT_LOG_LEVEL=2")
    if min(levels)[1]:
        source.note("the log has no launches, so its queries for algorithms are counted")
    known: dict[str, Entry | Skip] = {}
    for place, record in levels[min(levels)]:
        if record not in known:
            with located(place):
                known[record] = _entry(source, place, record)
        yield replace(known[record], place=place)


def _records(text: str) -> Iterator[tuple[str, str, str, str]]:
    """A record is one line, unless it was wrapped when it was pasted."""
    line, seen, start = 1, 0, _START.search(text)
    while start:
        following = _START.search(text, start.end())
        end = min(following.start() if following else len(text), start.end() + _LONGEST_RECORD)
        record = text[start.end() : end].lower()
        if (last := record.find("stream=")) < 0:
            last = record.find("]", max(0, record.find("computedesc=")))
        record = record[:last] + record[last:].partition("\n")[0]
        line, seen = line + text.count("\n", seen, start.start()), start.start()
        yield f"line {line}", start[1].lower(), start[2].lower(), _ADDRESS.sub("0", record)
        start = following


def _entry(source: Source, place: str, record: str) -> Entry | Skip:
    parts = {name: dict(_SETTING.findall(text)) for name, text in _DESCRIPTOR.findall(record)}
    parts.setdefault("d", parts.get("c", {}))
    if "compute" not in parts or not all("type" in parts.get(name, {}) for name in "abd"):
        return Skip(place, "the record is cut short")
    compute, call = parts["compute"], dict(_SETTING.findall(record))
    for name in "abd":
        if (order := parts[name].get("order", "order_col")) not in _ORDERS:
            return Skip(place, f"no kernel takes the tiled layout {label(order).upper()}")
        if not {"rows", "cols"} <= parts[name].keys():
            return Skip(place, "the log does not give the sizes, as for a grouped call")
    a, b, d = (_matrix(source, parts[name], compute.get(f"trans{name}")) for name in "abd")
    if (a.rows, a.columns, b.columns) != (d.rows, b.rows, d.columns):
        return Skip(place, "the sizes of A, B and D make no product")
    batch = whole(parts["d"].get("batchcount", 1), "batchCount", least=0)
    if 0 in (d.rows, d.columns, b.rows, batch):
        return Skip(place, "the product is empty")

    epilogue = set(compute.get("epilogue", "").split("_")) - {"", "epilogue", "default"}
    if "bias" in epilogue and d.layout == "r":
        return Skip(place, "no kernel adds a bias for each row of a row-major output")
    if fused := "_".join(sorted(epilogue - {"bias"})):
        source.note(f"products are tuned without their {label(fused).upper()} epilogue")
    factors = {}
    for name, default in (("alpha", 1), ("beta", 0)):
        if is_number(value := call.get(name, default)):
            factors[name] = real(value, name)
        else:
            source.note(f"where the log does not show {name}, it is taken as {default}")
    layout = a.layout + b.layout + d.layout
    problem = Problem.gemm(d.rows, d.columns, b.rows, layout=layout, batch=batch, **factors)
    problem = replace(problem.row_major, bias="bias" in epilogue)
    return Entry(place, problem, _precision(source, parts, exchanged=d.layout == "c"))


def _matrix(source: Source, settings: Settings, operation: str | None) -> _Matrix:
    rows, columns = (whole(settings[name], name, least=0) for name in ("rows", "cols"))
    row_major = _ORDERS[settings.get("order", "order_col")]
    if settings.get("ld") not in (None, str(columns if row_major else rows)):
        source.note("some matrices are views with a wider stride; they are tuned as packed ones")
    if operation in ("op_t", "op_c"):
        rows, columns, row_major = columns, rows, not row_major
    return _Matrix(rows, columns, "r" if row_major else "c")


def _precision(source: Source, parts: dict[str, Settings], exchanged: bool) -> Precision:
    """With a column-major output, the log's A is our B."""
    compute = parts["compute"]
    left, right = (compute.get(f"{name}scalemode", "scalar_32f") for name in "ab")
    if (scales := _SCALES.get((right, left) if exchanged else (left, right))) is None:
        modes = " by ".join(label(mode).upper() for mode in dict.fromkeys((left, right)))
        return Precision(obstacle=f"block scales ({modes}) are unsupported")
    a, b, d = (parts[name]["type"].upper() for name in "abd")
    arithmetic = compute.get("computetype", "")
    if dtype_name(a) == "f32" and "tf32" in arithmetic:
        a = b = "tf32"
    elif dtype_name(a) == "f32" and "fast" in arithmetic:
        return Precision(obstacle=f"no kernel computes f32 as {label(arithmetic).upper()}")
    fast = any(name.startswith("fastacc") and value != "0" for name, value in compute.items())
    precision = of_operands(a, b, scales, fast and scales != "block")
    return with_other_types(source, precision, d, "f16" if "compute_16f" in arithmetic else None)
