"""Choosing a problem's winner. Screening is too short and too noisy to do that."""

from tiletune.space.families import find_family
from tiletune.space.workload import traffic_bytes
from tiletune.studies.records import History, TrialRecord

FINALISTS, HOT_FINALISTS = 6, 12  # half are the fastest, and half from other niches
HOT_INTENSITY = 100  # FLOPs a byte, from which on a final runs at the power cap
OUTPACED = 1.08  # times the second best score, since one may be a fluke; no final made up so much


def finalists(history: History) -> list[TrialRecord]:
    """The fastest kernels, and then the fastest of other niches, each with its best launch.

    Screening is in short bursts. Under the sustained load of a final the power cap bites harder,
    and another shape of tile may win.
    """
    ranked, problem = history.ranked, history.problem
    count = HOT_FINALISTS if problem.flops > HOT_INTENSITY * traffic_bytes(problem) else FINALISTS
    best_launches = {trial.kernel.kernel: trial for trial in reversed(ranked)}
    chosen: list[TrialRecord] = []
    niches = set()
    kernels = sorted(best_launches.values(), key=lambda trial: trial.result.score_us)
    second_us = max((trial.result.score_us for trial in kernels[:2]), default=0.0)
    for trial in kernels:
        if trial.result.score_us > OUTPACED * second_us:
            break
        if (config := trial.kernel.known_config) is None:
            continue
        niche = (config.family, find_family(config.family).niche(config))
        if len(chosen) < count // 2 or niche not in niches:
            chosen.append(trial)
            niches.add(niche)
    return chosen[:count]
