"""A run without a GPU: the cost model chooses, and the compiler confirms that it builds."""

from collections.abc import Mapping, Sequence

from tiletune.codegen.artifact import Artifact
from tiletune.runner.evaluator import Builds
from tiletune.space.enumeration import Space
from tiletune.space.problem import Problem
from tiletune.space.ranking import rank
from tiletune.space.target import Hardware
from tiletune.studies.records import KernelRecord

BUILT_AT_ONCE = 2  # for each problem
MOST_BUILT = 8


def predict_winners(
    spaces: Mapping[Problem, Sequence[Space]], hardware: Hardware, builder: Builds, capability: int
) -> dict[Problem, KernelRecord]:
    """For each problem, the best-ranked kernel that builds, and does so without spilling."""
    ranked = {problem: rank(legal, hardware, MOST_BUILT) for problem, legal in spaces.items()}
    winners: dict[Problem, KernelRecord] = {}
    for start in range(0, MOST_BUILT, BUILT_AT_ONCE):
        batch = [
            (problem, candidate.config)
            for problem, candidates in ranked.items()
            if problem not in winners
            for candidate in candidates[start : start + BUILT_AT_ONCE]
        ]
        futures = builder.submit([config for _, config in batch], capability)
        for (problem, config), future in zip(batch, futures, strict=True):
            built = future.result()
            if isinstance(built, Artifact) and (
                problem not in winners or (winners[problem].spill_bytes and not built.spill_bytes)
            ):
                winners[problem] = KernelRecord.of(config, built)
    return {problem: winners[problem] for problem in ranked if problem in winners}
