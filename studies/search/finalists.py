"""Chooses the trials for a problem's final, since screening is too noisy to pick a winner."""

from tiletune.space.families import find_family
from tiletune.space.workload import reaches_power_cap
from tiletune.studies.records import History, TrialRecord

FINALISTS, HOT_FINALISTS = 6, 12  # half are the fastest, and half are unlike those
OUTPACED = 1.08  # times the second best score, as the best may be a fluke; no final gained more


def finalists(history: History) -> list[TrialRecord]:
    """Return the fastest kernels, then the fastest that are unlike them, each at its best launch.

    Screening is in short bursts. Under the sustained load of a final the power cap bites harder,
    and another shape of tile may win.
    """
    ranked, problem = history.ranked, history.problem
    count = HOT_FINALISTS if reaches_power_cap(problem) else FINALISTS
    best_launches = {trial.kernel.kernel: trial for trial in reversed(ranked)}
    chosen: list[TrialRecord] = []
    groups = set()
    kernels = sorted(best_launches.values(), key=lambda trial: trial.result.score_us)
    second_us = max((trial.result.score_us for trial in kernels[:2]), default=0.0)
    for trial in kernels:
        if trial.result.score_us > OUTPACED * second_us:
            break
        if (config := trial.kernel.known_config) is None:
            continue
        group = (config.family, find_family(config.family).similarity_key(config))
        if len(chosen) < count // 2 or group not in groups:
            chosen.append(trial)
            groups.add(group)
    return chosen[:count]
