"""Why trials failed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from tiletune.runner.result import Status
from tiletune.studies.report.markup import counted, note, panel, table, tag
from tiletune.studies.report.reading import Case, Entry

MOST_REASONS = 6  # for each status
MOST_CHARACTERS = 600

_MEANINGS: dict[str | None, str] = {
    Status.COMPILE_FAILED: "The compiler refused the kernel.",
    Status.LAUNCH_FAILED: "The GPU refused the kernel.",
    Status.NO_OUTPUT: "The kernel wrote none of its output.",
    Status.WRONG_RESULT: "The result was outside the tolerance, overall or in some element.",
    Status.OUT_OF_BOUNDS: "The kernel wrote beside its output or past its workspace.",
    Status.FAULT: "The kernel faulted, or killed the worker.",
    Status.TIMEOUT: "The kernel did not end.",
}

Failures = list[tuple[Case, Entry]]


def failure_panels(cases: Sequence[Case]) -> list[Element]:
    """One for each status, the commonest first."""
    by_status: dict[str | None, Failures] = defaultdict(list)
    for case in cases:
        for trial in case.trials:
            if trial.failed:
                by_status[trial.status].append((case, trial))
    return [_panel(failures) for failures in sorted(by_status.values(), key=len, reverse=True)]


def _panel(failures: Failures) -> Element:
    """Messages that differ only in their numbers give one reason."""
    alike: dict[str, Failures] = defaultdict(list)
    for case, trial in failures:
        alike[re.sub(r"\d[\w.,+-]*", "0", trial.message or "")].append((case, trial))
    reasons = sorted(alike.values(), key=len, reverse=True)
    status = failures[0][1].status
    rest = sum(map(len, reasons[MOST_REASONS:]))
    return panel(
        f"{status}: {counted(len(failures), 'trial')}",
        _MEANINGS.get(status),
        table((">Trials", ">Problems", "Message", "First in"), map(_row, reasons[:MOST_REASONS])),
        note(f"The table of trials has the other {rest:,}.") if rest else None,
    )


def _row(failures: Failures) -> tuple[str, str, Element, Element]:
    case, trial = failures[0]
    message = trial.message or "No message was recorded."
    if len(message) > MOST_CHARACTERS:
        message = message[:MOST_CHARACTERS] + "\N{HORIZONTAL ELLIPSIS}"
    where = tag("div", tag("a", case.label, href=f"#{case.anchor}"), tag("small", trial.kernel))
    return f"{len(failures):,}", f"{len({c for c, _ in failures}):,}", tag("pre", message), where
