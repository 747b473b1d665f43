"""From files to the problems of a run: tokens and overrides applied, and repeats merged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from tiletune import limits
from tiletune.errors import TiletuneError, require_choice
from tiletune.formats.recording import find_recordings
from tiletune.inputs import model
from tiletune.inputs.coverage import Coverage
from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.expert_counts import ExpertCounts
from tiletune.inputs.formats import read_entries
from tiletune.inputs.model.linear import Sharding
from tiletune.inputs.source import Source, located
from tiletune.space.dtypes import DTYPES
from tiletune.space.problem import KINDS, LAYER_DTYPES, OUT_DTYPES, PRODUCT_KINDS, SCALES, Problem
from tiletune.space.weight_formats import WEIGHT_FORMATS

DEFAULT_TOKENS = (1, 16, 128, 1024)
_MOST_NAMES = 4
_UNQUANTIZED = "none"  # as a weight format
_NOTE = "  Note: "
_FP8_OPTIONS = ("scales", "fast_accum", "out_dtype")
_KINDS_WITH: dict[str, tuple[str, ...]] = {"bias": ("gemm", "moe"), "beta": ("gemm", "grouped")}
_KINDS_WITH |= {"alpha": PRODUCT_KINDS, "layout": PRODUCT_KINDS}
# A whole layer scales each token as it quantizes it, whatever scale the checkpoint has for that.
_LAYER_SCALES = {"tensor": "row_tensor", "tensor_row": "row"}


@dataclass(frozen=True)
class Choices:
    """What the user says beside the files.

    Attributes:
        kind: The only kind of problem to keep.
        overrides: Values of `dtype`, `scales`, `fast_accum`, `out_dtype`, `weight_format`,
            `layout`, `alpha`, `beta` and `bias`. Each replaces the file's, in the problems that it
            applies to.
    """

    tokens: tuple[int, ...] = ()
    sharding: Sharding = field(default_factory=Sharding)
    kind: str | None = None
    expert_counts: Path | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        given = {"problem": self.kind, **self.overrides}
        allowed = {"problem": KINDS, "dtype": DTYPES, "scales": SCALES, "out_dtype": OUT_DTYPES}
        allowed["weight_format"] = (*WEIGHT_FORMATS, _UNQUANTIZED)
        for name, values in allowed.items():
            if (value := given.get(name)) is not None:
                require_choice(name, value, values)


@dataclass
class Reading:
    """Distinct problems in the order of the files, what was skipped, and what was assumed."""

    problems: list[Problem] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    models: list[Coverage] = field(default_factory=list)

    @property
    def is_only_a_head(self) -> bool:
        """Whether a model's output head is left, and nothing else."""
        return bool(self.models) and {problem.name for problem in self.problems} == {"lm_head"}


def read_problems(paths: Sequence[Path], choices: Choices | None = None) -> Reading:
    """Read files of any known format. A folder stands for its recordings or its `config.json`.

    Raises:
        TiletuneError: A file is unreadable, ambiguous or too large, or lists nothing.
    """
    choices, reading = choices or Choices(), Reading()
    files = (_read_path(path, choices, reading, several=len(paths) > 1) for path in paths)
    problems = _merged(chain.from_iterable(files))
    if choices.expert_counts is not None:
        problems = _merged(ExpertCounts(choices.expert_counts).fit(problems, choices.sharding.ep))
    return replace(reading, problems=problems)


def _read_path(path: Path, choices: Choices, reading: Reading, several: bool) -> Iterator[Problem]:
    if not path.is_dir():
        yield from _read_file(path, choices, reading, several)
    elif recordings := find_recordings(path):
        parts = Reading(skipped=reading.skipped)
        for file in recordings:
            yield from _read_file(file, choices, parts, several=True)
        count = f"{len(recordings)} process{'es' if len(recordings) > 1 else ''}"
        reading.notes.append(f"Read {path} as an engine's recording, from {count}.")
        reading.notes += dict.fromkeys(note for note in parts.notes if note.startswith(_NOTE))
    elif (path / "config.json").exists():
        yield from _read_file(path / "config.json", choices, reading, several)
    else:
        raise TiletuneError(
            f"{path}: the folder has no config.json and no recording; give a model's folder, or "
            f"one that vLLM has served with as TILETUNE_RECORD"
        )


def _read_file(path: Path, choices: Choices, reading: Reading, several: bool) -> Iterator[Problem]:
    """The file's problems. Its skips and notes are added to `reading`."""
    with located(path):
        source, coverage = Source(path), Coverage(path)
        name, entries = read_entries(source, choices.sharding, bool(choices.tokens))
        for found in _problems(source, entries, choices, coverage):
            if isinstance(found, Skip):
                place = f"{path} {found.place}" if several else found.place
                reading.skipped.append(Skip(place, found.reason))
            else:
                yield found
    if name == model.NAME:
        reading.models.append(replace(coverage, is_upper_bound=source.has_unknown_weights))
    reading.notes += [f"Read {path} as {name}.", *(f"{_NOTE}{note}." for note in source.notes)]


def _problems(
    source: Source, entries: Iterable[Entry | Skip], choices: Choices, coverage: Coverage
) -> Iterator[Problem | Skip]:
    kinds, skips, per_token = set(), False, False
    known: dict[object, Problem] = {}  # a log repeats a few problems very many times
    for entry in entries:
        if isinstance(entry, Skip):
            skips = True
            yield entry
            continue
        kinds.add(entry.problem.kind)
        if choices.kind not in (None, entry.problem.kind):
            continue
        with located(entry.place):
            identity = entry.problem, entry.problem.name, entry.problem.weight, entry.precision
            found = known.get(identity) or _as_chosen(entry, choices.overrides)
            if isinstance(found, Problem):
                known[identity] = found
            elif _is_layer_of_other_type(entry, choices):
                source.note(f"expert layers are tuned whole only in {', '.join(LAYER_DTYPES)}")
                continue
            if isinstance(found, Problem) and entry.per_token:
                tokens = choices.tokens or DEFAULT_TOKENS
                for count in tokens:
                    yield (problem := replace(found, m=found.m * count))
                    if entry.model_share:
                        coverage.shares[problem] += entry.model_share / len(tokens)
            else:
                yield found
        per_token |= entry.per_token
    yield from (Skip(*skip) for skip in source.skipped)
    if not kinds and not skips and not source.skipped:
        raise TiletuneError("the file lists no shape; add a row for each")
    if kinds and choices.kind not in (None, *kinds):
        source.note(f"--problem {choices.kind} leaves out all of its {' and '.join(sorted(kinds))}")
    elif per_token and not choices.tokens:
        source.note(f"no --tokens given, so they are {','.join(map(str, DEFAULT_TOKENS))}")
    elif choices.tokens and not per_token:
        source.note("the file gives m, so --tokens changes nothing")


def _is_layer_of_other_type(entry: Entry, choices: Choices) -> bool:
    """Whether it is a model's whole expert layer, in a type that only its products can have."""
    is_layer = bool(entry.model_share) and entry.problem.kind == "moe" and not choices.kind
    return is_layer and choices.overrides.get("dtype", entry.precision.dtype) not in LAYER_DTYPES


def _weight_format(entry: Entry, overrides: Mapping[str, Any]) -> str | None:
    """A `dtype` by itself replaces the weights' too. A model's head is not quantized on request."""
    chosen: str | None = overrides.get("weight_format")
    if chosen == _UNQUANTIZED:
        return None
    is_head = entry.model_share and entry.problem.name == "lm_head"
    if chosen and not is_head and entry.problem.kind != "trmm":
        return chosen
    return None if "dtype" in overrides else entry.precision.weight_format


def _as_chosen(entry: Entry, overrides: Mapping[str, Any]) -> Problem | Skip:
    problem, precision = entry.problem, entry.precision
    replaced = "dtype" in overrides or (precision.dtype and "weight_format" in overrides)
    if precision.obstacle and not replaced:
        return Skip(entry.place, f"{precision.obstacle}; --dtype tunes the shapes in another type")
    weight_format = _weight_format(entry, overrides)
    dtype = DTYPES[overrides.get("dtype", precision.dtype or problem.dtype)]
    changes = {
        name: value
        for name, value in overrides.items()
        if problem.kind in _KINDS_WITH.get(name, ())
    }
    if entry.model_share and (dtype.is_fp8 or dtype.is_integer or weight_format):
        changes.setdefault("layout", "rc")  # quantizers store [n,k], as their kernels need
    if changes:
        problem = replace(problem, **changes)
    typed: dict[str, Any] = {"dtype": dtype.name}
    if weight_format:
        typed["weight_format"] = weight_format
    if precision.scales == "block" and dtype.name != precision.dtype:
        precision = replace(precision, scales=None)
    if dtype.is_fp8:
        typed |= {n: overrides.get(n, getattr(precision, n)) for n in _FP8_OPTIONS}
        if entry.model_share and problem.kind == "moe":
            typed["scales"] = _LAYER_SCALES.get(typed["scales"], typed["scales"])
    try:
        return problem if typed == {"dtype": problem.dtype} else replace(problem, **typed)
    except TiletuneError as error:
        return Skip(entry.place, str(error))


def _merged(problems: Iterable[Problem]) -> list[Problem]:
    """Each problem once, with the sum of its weights and the first few of its names."""
    weights: dict[Problem, float] = defaultdict(float)
    names: dict[Problem, dict[str, None]] = defaultdict(dict)
    for problem in problems:
        weights[problem] += problem.weight
        limits.require_within(len(weights), limits.PROBLEMS, "distinct problems", "give fewer")
        if problem.name:
            names[problem][problem.name] = None
    return [
        replace(problem, weight=weight, name="+".join(list(names[problem])[:_MOST_NAMES]) or None)
        for problem, weight in weights.items()
    ]
