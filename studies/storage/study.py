"""One problem's stored study, as a search sees it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import msgspec
from optuna.distributions import BaseDistribution
from optuna.trial import TrialState, create_trial

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import JOURNAL_FILE
from tiletune.runner.result import Result
from tiletune.space.problem import Problem
from tiletune.studies.records import Final, GapTrial, KernelRecord, TrialRecord
from tiletune.studies.storage import decoding
from tiletune.studies.storage.backend import StoredStudy, StudyBackend

Writer = Callable[[], AbstractContextManager[Sequence[StudyBackend]]]
"""Lends the backends to one thread at a time. A history changes only while they are lent."""


class Study:
    """Each change is stored when its call returns. One thread at a time may use a study.

    Attributes:
        tried_earlier: The keys of the configurations that `history.earlier` has tried, as far as
            they are in the space that is searched now. They count against the budget.
    """

    def __init__(self, name: str, stored: StoredStudy, writer: Writer) -> None:
        self.name, self._writer = name, writer
        self.tried_earlier: frozenset[str] = frozenset()
        try:
            self.header = decoding.decode_header(stored.attributes[decoding.HEADER])
            self.history = decoding.decode_study(name, stored.attributes, stored.records)
        except decoding.MALFORMED as error:
            raise TiletuneError(
                f"a study is damaged ({error!s:.200}); restore {JOURNAL_FILE}, or use another --out"
            ) from None

    @property
    def trial_count(self) -> int:
        """How much of the problem's budget of trials is spent, before an upgrade or since."""
        trials = self.history.screened
        if not self.tried_earlier:
            return len(trials)
        return len(trials) + len(self.tried_earlier - {trial.kernel.config for trial in trials})

    def add_trial(
        self,
        params: Mapping[str, Any],
        distributions: Mapping[str, BaseDistribution],
        kernel: KernelRecord,
        result: Result,
    ) -> None:
        """Store a finished trial. `params` and `distributions` are as in an `optuna.Trial`."""
        record = TrialRecord(len(self.history.screened), kernel, result)
        trial = create_trial(
            state=TrialState.COMPLETE if result.ok else TrialState.FAIL,
            value=result.score_us if result.ok else None,
            params=dict(params),
            distributions=dict(distributions),
            user_attrs={decoding.RECORD: msgspec.to_builtins(record)},
        )
        with self._writer() as backends:
            for backend in backends:
                backend.add_trial(self.name, trial)
            self.history.screened.append(record)

    def add_final(self, final: Final) -> None:
        """Store a comparison of finalists, which chooses the winner."""
        with self._writer():
            self.history.finals.append(final)
            self._set(decoding.FINALS, self.history.finals)

    def add_gap_trial(self, trial: GapTrial) -> None:
        """Store a timing at a size between the tuned ones."""
        with self._writer():
            self._set(decoding.GAP_TRIAL.format(len(self.history.gap_trials)), trial)
            self.history.gap_trials.append(trial)

    def add_target_hash(self, kernel: str, kernel_hash: str) -> None:
        """Store the hash of a winner's build for the deployment target."""
        if self.history.target_hashes.get(kernel) != kernel_hash:
            with self._writer():
                self.history.target_hashes[kernel] = kernel_hash
                self._set(decoding.TARGET_HASHES, self.history.target_hashes)

    def update(self, problem: Problem, **fields: Any) -> None:
        """Take this problem's name and weight, and other values for fields of the header."""
        row = self.header.problem | {"name": problem.name, "weight": problem.weight}
        if (header := replace(self.header, problem=row, **fields)) != self.header:
            with self._writer():
                self._set(decoding.HEADER, header)
                self.header, self.history.problem = header, problem

    def _set(self, key: str, value: object) -> None:
        with self._writer() as backends:
            for backend in backends:
                backend.set_attribute(self.name, key, msgspec.to_builtins(value))
