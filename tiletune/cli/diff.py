"""`tune diff`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiletune.cli import options as o

if TYPE_CHECKING:
    from tiletune.studies.diff import Pair

_REMARKS = {
    "slower": "slower in B",
    "faster": "faster in B",
    "same": "within 5%",
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "other_gpu": "not compared (different GPUs)",
    "not_measured": "not compared (not measured)",
}


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help="A run's folder, a table or a bundle.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The one to hold against it.")],
    json: o.Json = False,
) -> None:
    """Show two runs' winners side by side. The exit status is 1 if B is slower by over 5%."""
    from tiletune.cli.printing import print_json
    from tiletune.studies.diff import pair_winners, read_winner_rows

    pairs = pair_winners(read_winner_rows(a), read_winner_rows(b))
    if json:
        print_json(pair.to_row() for pair in pairs)
    else:
        _print_pairs(pairs)
    counts = Counter(pair.verdict for pair in pairs)
    summary = ", ".join(f"{counts[key]:,} {text}" for key, text in _REMARKS.items() if counts[key])
    print(f"Problems: {summary or 'none'}.", file=sys.stderr)
    if all(pair.change is None for pair in pairs):
        print("No problem was timed on one GPU model in both; none was compared.", file=sys.stderr)
    if counts["slower"]:
        raise typer.Exit(1)


def _print_pairs(pairs: Sequence["Pair"]) -> None:
    """A table for each GPU, or each two GPUs that are set side by side."""
    from tiletune.cli.printing import kernel_label, print_grid, problem_label
    from tiletune.formats.fleet import Gpu
    from tiletune.studies.diff import measured_us

    groups: dict[tuple[Gpu, ...], list[list[str]]] = defaultdict(list)
    for pair in pairs:
        present = [row for row in (pair.a, pair.b) if row]
        cells = [problem_label(present[-1])]
        for row in (pair.a, pair.b):
            time_us = measured_us(row)
            cells += [kernel_label(row) if row else "-", f"{time_us:,.1f}" if time_us else "-"]
        cells.append("-" if pair.change is None else f"{pair.change:+.1%}")
        cells.append("" if pair.verdict == "same" else _REMARKS[pair.verdict])
        groups[tuple(dict.fromkeys(map(Gpu.of, present)))].append(cells)
    for number, (gpus, rows) in enumerate(groups.items()):
        print("\n" * bool(number) + ("A: {}; B: {}" if gpus[1:] else "{}:").format(*gpus))
        print_grid(("problem", "kernel in A", ">us", "kernel in B", ">us", ">change", ""), rows)
