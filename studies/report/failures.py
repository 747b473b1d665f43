"""Failed trials, grouped by status and by reason."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tiletune.runner.result import Status
from tiletune.studies.report.reading import Case, Entry

_MEANINGS: dict[str | None, str] = {
    Status.COMPILE_FAILED: "The compiler refused the kernel.",
    Status.LAUNCH_FAILED: "The GPU refused the kernel.",
    Status.NO_OUTPUT: "The kernel wrote none of its output.",
    Status.WRONG_RESULT: "The result was outside the tolerance, overall or in some element.",
    Status.OUT_OF_BOUNDS: "The kernel wrote beside its output or past its workspace.",
    Status.FAULT: "The kernel faulted, or killed the worker.",
    Status.TIMEOUT: "The kernel did not end.",
}

Reason = list[tuple[Case, Entry]]
"""Trials whose messages differ only in their numbers."""


@dataclass(frozen=True)
class Failures:
    """The trials with one status. The commonest reason comes first."""

    status: str | None
    reasons: list[Reason]

    @property
    def meaning(self) -> str | None:
        return _MEANINGS.get(self.status)

    @property
    def trials(self) -> int:
        return sum(map(len, self.reasons))


def group_failures(cases: Sequence[Case]) -> list[Failures]:
    """The failures of each status, the commonest first."""
    grouped: dict[str | None, dict[str, Reason]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        for trial in case.trials:
            if trial.failed:
                wording = re.sub(r"\d[\w.,+-]*", "0", trial.message or "")
                grouped[trial.status][wording].append((case, trial))
    found = [
        Failures(status, sorted(reasons.values(), key=len, reverse=True))
        for status, reasons in grouped.items()
    ]
    return sorted(found, key=lambda failures: -failures.trials)
