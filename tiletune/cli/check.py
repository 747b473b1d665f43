"""`tune check`."""

import json as json_module
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiletune.cli import options as o
from tiletune.cli.space import read_keys, read_object
from tiletune.errors import TiletuneError

if TYPE_CHECKING:
    from tiletune.space.check.verdict import Verdict

LARGEST_TEXT_BYTES = 4 << 20
LARGEST_BATCH_BYTES = 64 << 20
MOST_LINES = 100_000


def check(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE | FILE | -]...",
            help="Keys such as tile=128x128x32; or C++ with a CUTLASS 2.x instantiation, or the "
            "compiler's error for one, quoted, in files or on standard input. Keys override it.",
        ),
    ] = None,
    batch: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="JSON Lines, a configuration on each; - for stdin."),
    ] = None,
    json: o.Json = False,
) -> None:
    """Say whether a configuration is legal, why not, and what to change."""
    from tiletune.space.check.verdict import check_keys

    texts, keys = _sort_words(words or [])
    if batch is not None:
        if texts:
            raise TiletuneError("--batch takes no C++ beside it; check the two separately")
        raise typer.Exit(_check_batch(_read(batch, LARGEST_BATCH_BYTES), keys, json))
    if not words:
        raise TiletuneError(
            "there is nothing to check; give keys such as tile=128x128x32, a file with an "
            "instantiation or a compiler's error, or --batch FILE"
        )
    pasted: list[dict[str, object]] = [{}]
    if texts:
        from tiletune.space.families.cutlass2x.pasted import read_pasted

        pasted, inner = read_pasted("\n".join(texts))
        if inner:
            print(
                "The error hides your arguments behind aliases, so this reads CUTLASS's inner "
                "GEMM, in which a column-major output exchanges A and B. Give the source too for "
                "an answer in your own terms.",
                file=sys.stderr,
            )
    verdicts = [check_keys(each | keys) for each in pasted]
    for each, verdict in zip(pasted, verdicts, strict=True):
        if each and not json:
            print(f"read as: {_spell(each | keys)}")
        print(_as_json(verdict) if json else _as_text(verdict))
    raise typer.Exit(0 if all(verdict.legal for verdict in verdicts) else 1)


def _sort_words(words: list[str]) -> tuple[list[str], dict[str, object]]:
    """The C++ that the words hold or name, and the keys among them."""
    texts, keys = [], []
    for word in words:
        if "<" in word and ">" in word:
            texts.append(word)
        elif "=" in word or word.lstrip().startswith("{"):
            keys.append(word)
        elif word == "-" or "." in word or "/" in word or Path(word[:255]).is_file():
            texts.append(_read(word, LARGEST_TEXT_BYTES))
        else:
            keys.append(word)
    return texts, read_keys(keys)


def _read(name: str, largest: int) -> str:
    try:
        if name == "-":
            data = sys.stdin.buffer.read(largest + 1)
        else:
            with Path(name).open("rb") as file:
                data = file.read(largest + 1)
    except OSError as error:
        raise TiletuneError(f"cannot read {name}: {error.strerror}; check the path") from None
    if len(data) > largest:
        raise TiletuneError(f"{name} has over {largest >> 20} MiB; give a part of it")
    return data.decode("utf-8-sig", errors="replace")


def _check_batch(text: str, overrides: Mapping[str, object], json: bool) -> int:
    """Answer every line, even one that cannot be read, so that lines in and out stay paired."""
    from tiletune.space.check.verdict import check_keys

    if text.count("\n") > MOST_LINES:
        raise TiletuneError(f"the batch has over {MOST_LINES:,} lines; split it")
    status, unread = 0, []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            verdict = check_keys({**read_object(line), **overrides}, ignore_unknown=True)
        except TiletuneError as error:
            unread.append(f"line {number}: {error}")
            reasons = [{"rule": "input_is_readable", "message": str(error)}]
            answer = {"legal": False, "reasons": reasons, "fix": None}
            print(json_module.dumps(answer) if json else unread[-1])
        else:
            status |= not verdict.legal
            print(_as_json(verdict) if json else f"line {number}: {_as_text(verdict)}")
    if unread:
        raise TiletuneError(
            f"{len(unread):,} of the lines cannot be read; the first is {unread[0]}"
        )
    return status


def _as_json(verdict: "Verdict") -> str:
    reasons = [asdict(reason) for reason in verdict.reasons]
    return json_module.dumps({"legal": verdict.legal, "reasons": reasons, "fix": verdict.fix})


def _as_text(verdict: "Verdict") -> str:
    lines = ["legal" if verdict.legal else "illegal"]
    lines += [f"  {reason.rule}: {reason.message}" for reason in verdict.reasons]
    if not verdict.legal:
        lines.append(f"fix: {_spell(verdict.fix) if verdict.fix else 'nothing near it is legal'}")
    if verdict.note:
        lines.append(f"note: {verdict.note}")
    return "\n".join(lines)


def _spell(keys: Mapping[str, object]) -> str:
    return " ".join(
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in keys.items()
    )
