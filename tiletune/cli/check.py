"""`tune check`."""

import bisect
import itertools
import json as json_module
import re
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
    from tiletune.space.verdict import Verdict

LARGEST_TEXT_BYTES = 64 << 20
LARGEST_BATCH_BYTES = 64 << 20
MOST_LINES = 100_000


def check(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE | FILE | -]...",
            help="Keys such as tile=128x128x32; or C++ with CUTLASS kernels, a compiler's error "
            "or a profiler's kernel name: quoted, in files or on standard input. Keys override it.",
        ),
    ] = None,
    batch: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="JSON Lines, a configuration on each; - for stdin."),
    ] = None,
    json: o.Json = False,
) -> None:
    """Say whether a configuration is legal, why not, and what to change."""
    from tiletune.space.verdict import check_keys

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
    if not texts:
        verdict = check_keys(keys)
        print(json_module.dumps(_as_json(verdict)) if json else _as_text(verdict))
        raise typer.Exit(not verdict.legal)
    raise typer.Exit(_check_pasted(texts, keys, json))


def _sort_words(words: list[str]) -> tuple[list[tuple[str, str]], dict[str, object]]:
    """Return the texts that the words hold or name, each after its file's name, and the keys."""
    texts, keys = [], []
    for word in words:
        if word.lstrip().startswith("{"):
            keys.append(word)
        elif ("<" in word and ">" in word) or re.fullmatch(r"cutlass(3x)?_\w+_align\w+", word):
            texts.append(("", word))
        elif "=" in word:
            keys.append(word)
        elif word == "-" or "." in word or "/" in word or Path(word[:255]).is_file():
            texts.append((word, _read(word, LARGEST_TEXT_BYTES)))
        else:
            keys.append(word)
    return texts, read_keys(keys)


def _check_pasted(texts: list[tuple[str, str]], overrides: Mapping[str, object], json: bool) -> int:
    """Print a verdict for each kernel in the texts, which are read as one."""
    from tiletune.space.pasted import read_pasted
    from tiletune.space.verdict import check_reading, weigh_error

    readings, compiler_error = read_pasted("\n".join(text for _, text in texts))
    verdicts = [check_reading(reading, overrides) for reading in readings]
    if compiler_error and not overrides:
        verdicts = weigh_error(verdicts, compiler_error)
    starts = list(itertools.accumulate((text.count("\n") + 1 for _, text in texts), initial=0))
    for number, (reading, verdict) in enumerate(zip(readings, verdicts, strict=True)):
        index = bisect.bisect_left(starts, reading.line) - 1
        file, line = texts[index][0], reading.line - starts[index]
        keys = {**reading.keys, **overrides}
        if json:
            where = {"file": file or None, "line": line, "keys": keys, "notes": reading.notes}
            print(json_module.dumps(_as_json(verdict) | where))
            continue
        print("\n" * bool(number), end="")
        print(f"{file}:{line}:" if file not in ("", "-") else f"line {line}:", reading.name)
        if keys:
            print(f"read as: {_spell(keys)}")
        print(_as_text(verdict), *(f"note: {note}" for note in reading.notes), sep="\n")
    # A convolution beside a GEMM has been named as unchecked, and does not decide the status.
    gemms = [v for r, v in zip(readings, verdicts, strict=True) if not r.is_other_kind]
    verdicts = verdicts if compiler_error or not gemms else gemms
    if any(verdict.reasons for verdict in verdicts):
        return 1
    if unread := [verdict.unread[0] for verdict in verdicts if verdict.unread]:
        raise TiletuneError(f"no verdict on {len(unread)} of {len(verdicts)} kernels: {unread[0]}")
    return 0


def _read(name: str, largest: int) -> str:
    from charset_normalizer import from_bytes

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
    # Code is far from prose, so the threshold must not let the library reject it as noise.
    decoded = from_bytes(data, threshold=10.0, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None:
        raise TiletuneError(f"{name} is not text; give source code, a log or JSON Lines")
    return str(decoded)


def _check_batch(text: str, overrides: Mapping[str, object], json: bool) -> int:
    """Answer every line, even one that cannot be read, so that lines in and out stay paired."""
    from tiletune.space.verdict import check_keys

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
            said = f"line {number}: {_as_text(verdict)}"
            print(json_module.dumps(_as_json(verdict)) if json else said)
    if unread:
        raise TiletuneError(
            f"{len(unread):,} of the lines cannot be read; the first is {unread[0]}"
        )
    return status


def _as_json(verdict: "Verdict") -> dict[str, object]:
    reasons = [asdict(reason) for reason in verdict.reasons]
    reasons += [{"rule": "input_is_readable", "message": why} for why in verdict.unread]
    legal = None if verdict.unread and not verdict.reasons else verdict.legal
    return {"legal": legal, "reasons": reasons, "fix": verdict.fix}


def _as_text(verdict: "Verdict") -> str:
    lines = ["illegal" if verdict.reasons else "no verdict" if verdict.unread else "legal"]
    lines += [f"  {reason.rule}: {reason.message}" for reason in verdict.reasons]
    lines += [f"  not understood: {why}" for why in verdict.unread]
    if verdict.reasons and verdict.config and not verdict.unread:
        lines.append(f"fix: {_spell(verdict.fix) if verdict.fix else 'nothing near it is legal'}")
    if verdict.note:
        lines.append(f"note: {verdict.note}")
    return "\n".join(lines)


def _spell(keys: Mapping[str, object]) -> str:
    return " ".join(
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in keys.items()
    )
