"""Recorded studies, with no GPU and no compiler: rebuilt as they were, or searched anew."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from tiletune.codegen.cache import content_hash
from tiletune.errors import TiletuneError
from tiletune.formats.fleet import gpu_folders
from tiletune.formats.run_folder import BEST_FILE, JOURNAL_FILE, PREDICTED_FILE
from tiletune.formats.table_reading import read_table
from tiletune.studies.records import History
from tiletune.studies.replay.evaluator import RecordedEvaluator, recorded_spaces
from tiletune.studies.samplers.base import trial_parameters
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.scheduler import run_searches
from tiletune.studies.search.strategy import Strategy
from tiletune.studies.storage import tables
from tiletune.studies.storage.archive import SUFFIX, is_recording, load_histories
from tiletune.studies.storage.folder import lock_folder, require_rebuildable_tables
from tiletune.studies.storage.merge import merge_runs
from tiletune.studies.storage.store import Store, Study, read_histories
from tiletune.system.atomic_files import replace_file

_ANOTHER_STUDY = "{} holds another study, which would be lost; use another --out"


@dataclass(frozen=True)
class Replayed:
    """A search of one problem on recorded times."""

    recorded: History
    searched: History

    @property
    def shares(self) -> list[float]:
        """After each trial, the best recorded score over the best found so far."""
        best_us = min((trial.result.score_us for trial in self.recorded.ranked), default=0.0)
        found = [0.0]
        for trial in self.searched.trials:
            found.append(max(found[-1], best_us / trial.result.score_us if trial.result.ok else 0))
        return found[1:]


def replay(source: Path, out: Path | None = None) -> pa.Table:
    """Rebuild a study and its tables in `out`, or in its own folder, and return the winners."""
    if is_recording(source):
        return _unpack(load_histories(source), out or rebuilt_folder(source))
    if gpu_folders(source):
        return _replay_merged(source, out)
    journal = source / JOURNAL_FILE
    if not journal.is_file():
        hint = ", since it was tuned without a GPU" if (source / PREDICTED_FILE).exists() else ""
        raise TiletuneError(
            f"{source} holds no {JOURNAL_FILE}{hint}; give the --out folder of a run on a GPU"
        )
    if out is not None and out.resolve() != source.resolve():
        read_histories(source)  # a damaged journal is refused where it is
        _copy(journal, out)
    with Store(out or source) as store:
        if not store.histories:
            raise TiletuneError(f"{journal} holds no trial; run `tune run` again")
        tables.write_tables(store.histories, store.folder)
        return tables.best_table(store.histories)


def rebuilt_folder(source: Path) -> Path:
    """Where `replay` writes by default."""
    return source if source.is_dir() else Path("tune-out", source.name.removesuffix(SUFFIX))


def search_recorded(
    histories: Sequence[History], strategy: Strategy, out: Path, progress: Progress
) -> list[Replayed]:
    """Search among the recorded rows alone. The same call again resumes in `out`."""
    histories = [history for history in histories if history.screened]
    if not histories:
        raise TiletuneError("the study holds no trial; run `tune run` again")
    first = [(history.problem.to_row(), history.screened[0].result) for history in histories]
    replayed = f"{strategy.sampler}, seed {strategy.seed}, of {content_hash(repr(first))[:8]}"
    environment = histories[0].environment | {"replayed": replayed}
    rooflines = {history.problem: history.roofline_us for history in histories}
    with Store(out) as store:
        store.require_environment(environment)
        searches = strategy.searches(
            {history.problem: recorded_spaces(history) for history in histories},
            histories[0].hardware,
            lambda problem: store.study(problem, environment, rooflines[problem]),
        )
        run_searches(searches, [RecordedEvaluator(histories)], progress)
    return [
        Replayed(h, search.study.history) for h, search in zip(histories, searches, strict=True)
    ]


def _replay_merged(source: Path, out: Path | None) -> pa.Table:
    if out is not None and out.resolve() != source.resolve():
        merge_runs([source], out, note=lambda line: None)
    else:
        for folder in gpu_folders(source):
            replay(folder)
        tables.write_joined_tables(source)
    return read_table((out or source) / BEST_FILE)


def _unpack(histories: Sequence[History], out: Path) -> pa.Table:
    """Store a recording's studies in a folder. What an earlier call stored there is kept."""
    with Store(out) as store:
        recorded = {history.problem: [*history.earlier, history] for history in histories}
        for held in store.histories:
            for index, old in enumerate([*held.earlier, held]):
                same = recorded.get(held.problem, [])[index:]
                if not same or old.screened != same[0].screened[: len(old.screened)]:
                    raise TiletuneError(_ANOTHER_STUDY.format(out))
        for problem, generations in recorded.items():
            begun = [each for each in store.generations.get(problem, []) if each.history.screened]
            for index, history in enumerate(generations):
                header = (problem, history.environment, history.roofline_us)
                _store_rest(begun[index] if begun[index:] else store.new_study(*header), history)
            if history.outdated:
                store.new_study(*header)
        tables.write_tables(store.histories, out)
        return tables.best_table(store.histories)


def _store_rest(study: Study, history: History) -> None:
    """Store what the study does not have yet of a recorded history."""
    held = study.history
    known = [trial for trial in history.screened if trial.kernel.known_config]
    spaces = recorded_spaces(replace(history, screened=known))
    for trial in history.screened[len(held.screened) :]:
        config = trial.kernel.known_config
        params, distributions = trial_parameters(spaces, config) if config else ({}, {})
        study.add_trial(params, distributions, trial.kernel, trial.result)
    for final in history.finals[len(held.finals) :]:
        study.add_final(final)
    for gap_trial in history.gap_trials[len(held.gap_trials) :]:
        study.add_gap_trial(gap_trial)
    for kernel, kernel_hash in history.target_hashes.items():
        study.add_target_hash(kernel, kernel_hash)


def _copy(journal: Path, out: Path) -> None:
    """Copy a journal, over nothing but an earlier copy of its start."""
    require_rebuildable_tables(out)
    with lock_folder(out):
        copy, content = out / JOURNAL_FILE, journal.read_bytes()
        if copy.exists() and not content.startswith(copy.read_bytes()):
            raise TiletuneError(_ANOTHER_STUDY.format(out))
        replace_file(copy, content)
