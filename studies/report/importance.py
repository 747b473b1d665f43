"""Which axes the differences in time come from, by a forest fitted to the trials."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sklearn.ensemble import ExtraTreesRegressor

from tiletune.studies.report.formatting import counted, percent
from tiletune.studies.report.reading import Case, Entry

LEAST_TRIALS = 12
LEAST_EXPLAINED = 0.2  # below this, a ranking would be one of noise


@dataclass(frozen=True)
class Importance:
    """Shares that sum to 1; or none, and `remark` says why."""

    shares: dict[str, float]
    remark: str


def find_importance(trials: Sequence[Entry]) -> Importance:
    """Each axis's share of the variance in log time, among one family's trials on a problem."""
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


def mean_importance(found: Mapping[Case, Mapping[str, Importance]]) -> list[Importance]:
    """The mean for each family and kind of problem, which its `remark` names."""
    grouped: dict[str, list[dict[str, float]]] = defaultdict(list)
    for case, families in found.items():
        for family, importance in families.items():
            if importance.shares:
                grouped[f"{family}, {case.problem.kind}"].append(importance.shares)
    means = []
    for name, every in grouped.items():
        mean: dict[str, float] = defaultdict(float)
        for shares in every:
            for axis, share in shares.items():
                mean[axis] += share / len(every)
        means.append(Importance(dict(mean), f"{name}: {counted(len(every), 'problem')}"))
    return means


def largest_shares(shares: Mapping[str, float], most: int) -> list[tuple[str, float]]:
    """The largest shares in order, and the sum of the rest if there are several."""
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    if len(ranked) > most + 1:
        ranked[most:] = [(f"{len(ranked) - most} others", sum(s for _, s in ranked[most:]))]
    return ranked
