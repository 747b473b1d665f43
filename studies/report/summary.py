"""The head of the page: what was run where, and the figures that sum it up."""

import statistics
from xml.etree.ElementTree import Element

from tiletune.studies.report.markup import counted, percent, ratio, tag
from tiletune.studies.report.reading import Run

MOST_NAMED = 5


def header(run: Run) -> Element:
    arch = run.environment.get("arch", "GPU")
    problems = counted(len(run.cases), "problem")
    if run.predicted:
        setting = f"{problems}; {arch} kernels, ranked by the cost model."
        below = tag(
            "p.warning",
            tag("b", "Nothing here was measured. "),
            "This run had no GPU. Its kernels compile, but were never run, verified or timed. "
            "Run the same command on a GPU to tune them.",
        )
    else:
        device = run.environment.get("device", "a GPU that was not recorded")
        setting = f"{problems}; {arch} kernels, tried on {device}."
        below = tag("div.cards", *_cards(run))
    title = tag("h1", tag("span", "tiletune "), run.name)
    return tag("header", title, tag("p", setting), _outdated(run), below)


def _outdated(run: Run) -> Element | None:
    labels = [case.label for case in run.cases if case.winner and case.winner.outdated]
    if not labels:
        return None
    return tag(
        "p.warning",
        tag("b", f"{counted(len(labels), 'problem')} not timed since an upgrade: "),
        "; ".join(labels[:MOST_NAMED]) + "; and more" * (len(labels) > MOST_NAMED),
        ". Run the same command again to verify and time their winners.",
    )


def _cards(run: Run) -> list[Element]:
    cards = []
    if speedups := [case.speedup for case in run.cases if case.speedup]:
        mean, several = statistics.geometric_mean(speedups), len(speedups) > 1
        spread = f"geometric mean; {ratio(min(speedups))} to {ratio(max(speedups))}"
        cards.append(_card(ratio(mean), "speed-up", spread if several else None))
        without = len(run.cases) - len(speedups)
        won = f"{sum(speedup > 1 for speedup in speedups):,} of {len(speedups):,}"
        remark = f"{without:,} not compared" if without else "timed alternately with it"
        cards.append(_card(won, "beat the baseline", remark))
    winners = [case.winner for case in run.cases if case.winner]
    if shares := [winner.roofline_share for winner in winners if winner.roofline_share]:
        spread = f"median; {percent(min(shares))} to {percent(max(shares))}" * (len(shares) > 1)
        cards.append(_card(percent(statistics.median(shares)), "of the roofline", spread))
    if trials := run.trials:
        remark = f"{sum(trial.failed for trial in trials):,} failed"
        cards.append(_card(f"{len(trials):,}", "trial" if len(trials) == 1 else "trials", remark))
    if lost := len(run.cases) - len(winners):
        cards.append(_card(f"{lost:,}", "with no working kernel", None, ".slower"))
    return cards


def _card(value: str, meaning: str, remark: str | None, style: str = "") -> Element:
    return tag("div.panel", tag(f"b{style}", value), f" {meaning}", tag("small", remark))
