"""`tune shapes`, and the reading of files that it shares with `tune run`."""

import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletune.cli import options as o
from tiletune.errors import TiletuneError
from tiletune.space.problem import Problem

if TYPE_CHECKING:
    from tiletune.inputs.reading import Reading

_MOST_PLACES = 12
_MOST_LINES = 40
_USUAL = {"batch": 1, "alpha": 1, "beta": 0}
_USUAL |= dict.fromkeys(("bias", "trans", "conj", "fast_accum"), False)


def shapes(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Anything that --model or --shapes takes."),
    ],
    problem: o.KindOrFilter = None,
    tokens: o.Tokens = None,
    tp: o.Tp = 1,
    ep: o.Ep = 1,
    expert_counts: o.ExpertCounts = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Replaces the file's types.")
    ] = None,
    scales: o.Scales = None,
    out_dtype: o.OutDtype = None,
    weight_format: o.WeightFormat = None,
    json: o.Json = False,
) -> None:
    """Show how a file of shapes, or a model, is read."""
    from tiletune.cli.printing import print_grid, print_json

    given = {
        "dtype": dtype,
        "scales": scales,
        "out_dtype": out_dtype,
        "weight_format": weight_format,
    }
    overrides = {name: value for name, value in given.items() if value is not None}
    reading = read_files(files, problem, tokens, tp, ep, expert_counts, overrides)
    print("\n".join(_report(reading)), file=sys.stderr)
    if not reading.problems:
        print("Nothing is left to tune.", file=sys.stderr)
        raise typer.Exit(1)
    if json:
        print_json(map(_line, reading.problems))
    else:
        rows = [(str(p), f"{p.weight:,.10g}", p.name or "") for p in reading.problems]
        print_grid(("problem", ">weight", "name"), rows)
    if reading.is_only_a_head:
        print("Only lm_head is left to tune, and none of the model's layers.", file=sys.stderr)
        raise typer.Exit(1)


def read_files(
    files: list[Path],
    kind: str | None,
    tokens: list[str] | None,
    tp: int,
    ep: int,
    expert_counts: Path | None,
    overrides: dict[str, Any],
) -> "Reading":
    """Read the files that `--model` and `--shapes` name, with the options that go with them."""
    from tiletune.inputs.model.linear import Sharding
    from tiletune.inputs.reading import Choices, read_problems

    choices = Choices(_parse_tokens(tokens or []), Sharding(tp, ep), kind, expert_counts, overrides)
    return read_problems(files, choices)


def describe(reading: "Reading") -> list[str]:
    """The lines that `tune run` prints before it tunes the problems of files.

    Raises:
        TiletuneError: Only a model's output head is left, so a run would gain almost nothing.
    """
    if reading.is_only_a_head:
        refusal = (
            "only lm_head is left to tune, and none of the model's layers. Give --dtype to tune "
            "them in another type, or --shape to tune lm_head alone."
        )
        raise TiletuneError("\n".join([refusal, *_report(reading)]))
    return _report(reading)


def _report(reading: "Reading") -> list[str]:
    """What was assumed, what was skipped and why, and how much of each model is covered."""
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for skip in reading.skipped:
        places[skip.reason][skip.place] = None
    skipped = [
        f"Skipped {', '.join(_first(list(where), _MOST_PLACES))}: {reason}."
        for reason, where in places.items()
    ]
    covered = [model.describe(reading.problems) for model in reading.models if reading.problems]
    return [*_first(reading.notes, _MOST_LINES), *_first(skipped, _MOST_LINES), *covered]


def _first(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"and {len(items) - most:,} more"]


def _parse_tokens(options: list[str]) -> tuple[int, ...]:
    counts: list[int] = []
    for text in options:
        words = re.split(r"[\s,;]+", text.strip(" ,;"))
        if not all(re.fullmatch(r"[1-9][0-9]{0,8}", word) for word in words):
            raise TiletuneError(
                f"--tokens {text!r} is malformed; write whole numbers above 0, with commas only "
                f"between them: 1,16,1024"
            )
        counts += map(int, words)
    return tuple(dict.fromkeys(counts))


def _line(problem: Problem) -> dict[str, Any]:
    """The columns that apply, with lists as lists."""
    row = problem.to_row()
    row |= {name: getattr(problem, name) or None for name in ("sizes", "expert_counts")}
    return {name: value for name, value in row.items() if value not in (None, _USUAL.get(name))}
