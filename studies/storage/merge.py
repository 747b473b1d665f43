"""Merges runs into a new folder. Studies are copied whole, so each time keeps its own GPU."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from math import inf
from pathlib import Path

import pyarrow as pa

from tiletune.codegen.render import templates_hash
from tiletune.errors import TiletuneError
from tiletune.formats.fleet import GPUS_FOLDER, Gpu, each_gpu, join_tables
from tiletune.formats.ownership import require_writable
from tiletune.formats.run_folder import BEST_FILE, JOURNAL_FILE, LOCK_FILE, PREDICTED_FILE
from tiletune.formats.table_reading import read_winners
from tiletune.runner.result import Status
from tiletune.space.problem import Problem
from tiletune.studies.records import History
from tiletune.studies.storage import tables
from tiletune.studies.storage.backend import StoredStudy, copy_study
from tiletune.studies.storage.environments import other_gpu, other_software
from tiletune.studies.storage.journal import Journal
from tiletune.studies.storage.store import quiet_optuna, read_problems
from tiletune.system.atomic_files import draft_folder, remove_drafts

_WRONG = (Status.NO_OUTPUT, Status.WRONG_RESULT, Status.OUT_OF_BOUNDS, Status.FAULT)


@dataclass(frozen=True, eq=False)
class _Tuning:
    """One problem in one input: its newest times, and all its studies as they are stored."""

    source: Path
    history: History
    studies: Mapping[str, StoredStudy]


def merge_runs(sources: Sequence[Path], out: Path, note: Callable[[str], None]) -> None:
    """Write the runs as one to `out`, whole or not at all. The sources are only read.

    Raises:
        TiletuneError: A source is no run, measured runs are mixed with predictions, or `out`
            holds something other than the result.
    """
    for source in sources:
        if out.resolve().is_relative_to(source.resolve()):
            raise TiletuneError(f"--out would change the input {source}; give it a new folder")
    folders = [folder for source in sources for folder in each_gpu(source)]
    predicted = [folder for folder in folders if not _is_measured(folder)]
    if len(predicted) == len(folders):
        _merge_predictions(folders, out)
        return
    if predicted:
        raise TiletuneError(
            f"{predicted[0]} was tuned without a GPU, so its guesses cannot join measured runs; "
            f"leave it out, or tune its problems on a GPU"
        )
    chosen = _choose(folders)
    for line in _mixed_software(chosen):
        note(line)

    def is_written() -> bool:
        held = [each for folder in each_gpu(out) for each, _ in read_problems(folder)]
        wanted = [each.history for tunings in chosen.values() for each in tunings]
        return sorted(map(repr, held)) == sorted(map(repr, wanted))

    _publish(out, is_written, lambda draft: _write_runs(chosen, draft))


def _is_measured(folder: Path) -> bool:
    if (folder / JOURNAL_FILE).is_file():
        return True
    if (folder / PREDICTED_FILE).is_file() and not (folder / BEST_FILE).exists():
        return False
    fault = f"has no {JOURNAL_FILE}" if folder.is_dir() else "is no folder"
    raise TiletuneError(f"{folder} {fault}; give the --out folder of a run")


def _choose(folders: Sequence[Path]) -> dict[Gpu, list[_Tuning]]:
    """For each GPU model and target, one tuning of each problem."""
    found: dict[Gpu, dict[Problem, list[_Tuning]]] = defaultdict(lambda: defaultdict(list))
    first: dict[Gpu, _Tuning] = {}
    for folder in folders:
        if not (tunings := [_Tuning(folder, *each) for each in read_problems(folder)]):
            raise TiletuneError(f"{folder} holds no trial; leave it out, or run `tune run` again")
        for tuning in tunings:
            gpu = Gpu.of(tuning.history.environment)
            other = first.setdefault(gpu, tuning)
            if changes := other_gpu(other.history.environment, tuning.history.environment):
                raise TiletuneError(
                    f"{other.source} and {folder} both name the {gpu}, but their times do not "
                    f"compare: {changes}; leave one out"
                )
            found[gpu][tuning.history.problem].append(tuning)
    return {gpu: list(map(_best, problems.values())) for gpu, problems in found.items()}


def _best(rivals: Sequence[_Tuning]) -> _Tuning:
    """The tuning to keep of one problem on one GPU, by the rules that docs/fleet.md lists."""
    if len(rivals) == 1:
        return rivals[0]
    wrong = {
        (trial.kernel.config, trial.kernel.kernel_hash)
        for rival in rivals
        for trial in rival.history.trials
        if trial.result.status in _WRONG
    }

    def merit(tuning: _Tuning) -> tuple[object, ...]:
        history, winner = tuning.history, tuning.history.winner
        return (
            not any(_continues(rival.history, history) for rival in rivals),
            not (winner and (winner.kernel.config, winner.kernel.kernel_hash) in wrong),
            winner is not None,
            not history.outdated,
            history.environment.get("templates") == templates_hash(),
            history.final is not None,
            -winner.result.time_us if winner else -inf,
        )

    return max(reversed(rivals), key=merit)


def _continues(later: History, earlier: History) -> bool:
    """Whether `later` comes from resuming `earlier`, or a copy of it."""

    def records(history: History) -> list[list[str]]:  # as text, in which a NaN equals itself
        lists = history.screened, history.finals, history.gap_trials
        return [list(map(repr, each)) for each in lists]

    old = records(earlier)
    return old != records(later) and any(
        all(theirs[: len(ours)] == ours for ours, theirs in zip(old, records(each), strict=True))
        for each in (later, *later.earlier)
    )


def _mixed_software(chosen: Mapping[Gpu, Sequence[_Tuning]]) -> list[str]:
    lines = []
    for gpu, (first, *others) in chosen.items():
        for other in others:
            if changes := other_software(first.history.environment, other.history.environment):
                lines.append(
                    f"On the {gpu}, {first.source} and {other.source} had other software: "
                    f"{changes}. A bundle takes only kernels that can be had as they were timed."
                )
                break
    return lines


def _write_runs(chosen: Mapping[Gpu, Sequence[_Tuning]], out: Path) -> None:
    for gpu, tunings in chosen.items():
        folder = out if len(chosen) == 1 else _new_gpu_folder(out, gpu)
        with quiet_optuna(), closing(Journal(folder / JOURNAL_FILE)) as journal:
            journal.read()
            for name, study in (item for each in tunings for item in each.studies.items()):
                copy_study(journal, name, study, StoredStudy())
        tables.write_tables([each.history for each in tunings], folder)
    if len(chosen) > 1:
        tables.write_joined_tables(out)


def _new_gpu_folder(out: Path, gpu: Gpu) -> Path:
    name = "-".join(re.findall("[a-z0-9]+", f"{gpu.device!s:.100} {gpu.arch:.20}".lower()))
    while (folder := out / GPUS_FOLDER / name).exists():  # names that differ only in punctuation
        name += "_"
    folder.mkdir(parents=True)
    return folder


def _merge_predictions(folders: Sequence[Path], out: Path) -> None:
    """Of a problem that several have, the last one's guess is kept."""
    joined = join_tables([read_winners(folder / PREDICTED_FILE) for folder in folders])
    rows = joined.to_pylist()
    if len(targets := sorted({row["arch"] for row in rows})) > 1:
        raise TiletuneError(
            f"these runs without a GPU are for {' and '.join(targets)}; merge each target's apart"
        )
    kept = list({Problem.from_row(row): row for row in rows}.values())
    table, path = pa.Table.from_pylist(kept, joined.schema), out / PREDICTED_FILE
    _publish(
        out,
        lambda: path.is_file() and not _is_measured(out) and read_winners(path).equals(table),
        lambda draft: tables.write_table(table, draft / PREDICTED_FILE),
    )


def _publish(out: Path, is_written: Callable[[], bool], write: Callable[[Path], None]) -> None:
    """Have `write` fill a draft folder, and rename that to `out`. No file is ever replaced."""
    real = out.resolve()
    if real.is_dir() and is_written():
        return
    if real == Path.cwd() or (real.exists() and (not real.is_dir() or any(real.iterdir()))):
        raise TiletuneError(
            f"{out} exists, and a merge replaces nothing; give --out a new folder. To add to an "
            f"earlier merge, name that as an input"
        )
    if not real.exists():
        require_writable(real)
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        remove_drafts(real.parent)
        with draft_folder(real.parent) as draft:
            write(draft)
            (draft / LOCK_FILE).touch()  # marks it as a run's folder
            draft.rename(real)
    except OSError as error:
        raise TiletuneError(f"cannot write {out}: {error.strerror}; use another --out") from None
