"""Which axes the differences in time come from, by a forest fitted to the trials."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from sklearn.ensemble import ExtraTreesRegressor

from tiletune.studies.report.markup import bar, counted, note, panel, percent, tag
from tiletune.studies.report.reading import Case, Entry

LEAST_TRIALS = 12
LEAST_EXPLAINED = 0.2  # below this, a ranking would be one of noise
MOST_SHOWN = 8


@dataclass(frozen=True)
class Importance:
    """Shares that sum to 1; or none, and `remark` says why."""

    shares: dict[str, float]
    remark: str


def find_importance(trials: Sequence[Entry]) -> Importance:
    """For one family's trials on one problem."""
    timed = [(trial.axes, math.log(trial.time_us)) for trial in trials if trial.time_us]
    if len(timed) < LEAST_TRIALS:
        return Importance({}, f"This needs {LEAST_TRIALS} timed trials, and has {len(timed)}.")
    columns = {}
    for name in dict.fromkeys(name for axes, _ in timed for name in axes):
        values = [axes.get(name) for axes, _ in timed]
        order = sorted(set(values), key=lambda v: (v if isinstance(v, int) else -1, str(v)))
        if len(order) > 1:
            columns[name] = [order.index(value) for value in values]
    times = [log_us for _, log_us in timed]
    if not columns or min(times) == max(times):
        return Importance({}, "The trials do not differ.")
    # Random thresholds do not favour an axis for having many values, as the best thresholds do.
    forest = ExtraTreesRegressor(40, bootstrap=True, oob_score=True, random_state=0)
    forest.fit(list(zip(*columns.values(), strict=True)), times)
    if forest.oob_score_ < LEAST_EXPLAINED:
        return Importance({}, "The axes do not predict these trials' times, so none is ranked.")
    return Importance(
        dict(zip(columns, map(float, forest.feature_importances_), strict=True)),
        f"Among {len(timed):,} timed trials. The axes predict {percent(forest.oob_score_)} of "
        f"the variance in time.",
    )


def importance_panel(family: str, importance: Importance) -> Element:
    title = f"Importance of the axes of {family}"
    return panel(title, importance.remark, _bars(importance.shares) if importance.shares else None)


def mean_importance_panel(found: Mapping[Case, Mapping[str, Importance]]) -> Element:
    """The mean over the problems of each kind, for each family."""
    grouped: dict[str, list[dict[str, float]]] = defaultdict(list)
    for case, families in found.items():
        for family, importance in families.items():
            if importance.shares:
                grouped[f"{family}, {case.problem.kind}"].append(importance.shares)
    parts = []
    for name, every in grouped.items():
        mean: dict[str, float] = defaultdict(float)
        for shares in every:
            for axis, share in shares.items():
                mean[axis] += share / len(every)
        heading = tag("h4", f"{name}: {counted(len(every), 'problem')}")
        parts.append(tag("div", heading, _bars(mean, MOST_SHOWN if len(grouped) < 3 else 4)))
    if not parts:
        return panel("Importance of the axes", None, note("No problem's trials rank the axes."))
    caption = "Each axis's mean share of the differences in time among the trials."
    return panel("Importance of the axes", caption, tag("div.columns", *parts))


def _bars(shares: Mapping[str, float], most: int = MOST_SHOWN) -> Element:
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    if len(ranked) > most + 1:
        ranked[most:] = [(f"{len(ranked) - most} others", sum(s for _, s in ranked[most:]))]
    pairs = ((tag("dt", name), tag("dd", bar(share))) for name, share in ranked)
    return tag("dl.bars", *(part for pair in pairs for part in pair))
