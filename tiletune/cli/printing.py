"""Tables on standard output."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tiletune.space.problem import Problem

if TYPE_CHECKING:
    import pyarrow as pa

Row = Mapping[str, Any]


def print_json(rows: Iterable[Row]) -> None:
    for row in rows:
        print(json.dumps(row))


def print_grid(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A heading that starts with > is that of a right-aligned column. Pipes get whole lines."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        right = heading.startswith(">")
        table.add_column(
            heading.lstrip(">"),
            justify="right" if right else "left",
            overflow="fold",
            no_wrap=right,
        )
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_table(table: "pa.Table", as_json: bool) -> None:
    """A table of winners, measured or not, or of trials."""
    rows = table.to_pylist()
    headings: tuple[str, ...]
    if as_json:
        print_json(rows)
    elif not rows:
        print("No working kernel.")
    elif "status" in table.column_names:
        headings = ("problem", ">trial", "kernel", "status", ">us", "message")
        print_grid(headings, map(_trial, rows))
    elif not rows[0]["device"]:
        headings = ("problem", "kernel (predicted, never run)", ">registers")
        print_grid(
            headings, ((problem_label(r), kernel_label(r), _cell(r["registers"])) for r in rows)
        )
    else:
        headings = ("problem", "kernel", ">us", ">TFLOP/s", ">cuBLAS us", ">speed-up", "")
        print_grid(headings, map(_winner, rows))
        print(f"{rows[0]['arch']} kernels, verified and timed on {rows[0]['device']}.")
        if any(row.get("weight_format") and row["baseline_us"] for row in rows):
            print("For 4-bit weights, cuBLAS was timed on the same weights widened to 16 bits.")
        if any(row.get("outdated") for row in rows):
            print("Outdated rows are from before an upgrade; `tune run` there times them again.")


def _cell(value: float | None, style: str = "") -> str:
    return "-" if value is None else format(value, style)


def problem_label(row: Row) -> str:
    return f"{row['name']}: " * bool(row["name"]) + str(Problem.from_row(row))


def kernel_label(row: Row) -> str:
    """The name, without the parts that the rest of the line or the hash column gives."""
    label = row["kernel"].removeprefix(f"{row['family']}_{row['problem']}_").rpartition("_")[0]
    return f"{row['family']} {label.replace('_', ' ')}"


def _winner(row: Row) -> list[str]:
    times = [_cell(row[name], ",.1f") for name in ("time_us", "tflops", "baseline_us")]
    remarks = {"cuBLAS is faster": row["baseline_faster"], "outdated": row.get("outdated")}
    remark = ", ".join(text for text, applies in remarks.items() if applies)
    return [problem_label(row), kernel_label(row), *times, _cell(row["speedup"], ".2f"), remark]


def _trial(row: Row) -> list[str]:
    outcome = (row["status"], _cell(row["time_us"], ",.1f"), row["message"] or "")
    return [problem_label(row), str(row["trial"]), kernel_label(row), *outcome]
