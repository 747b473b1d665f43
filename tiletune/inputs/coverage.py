"""How much of a model's matrix arithmetic a list of problems covers."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tiletune.space.problem import Problem


@dataclass
class Coverage:
    """One model's problems, each with its share of the operations that the model's weights take.

    Attributes:
        is_upper_bound: Whether the model has further weights, of unknown size.
    """

    path: Path
    shares: dict[Problem, float] = field(default_factory=lambda: defaultdict(float))
    is_upper_bound: bool = False

    def describe(self, problems: Iterable[Problem]) -> str:
        kept = {
            replace(each, expert_counts=()) if each.expert_counts else each for each in problems
        }
        by_kind: dict[str, float] = defaultdict(float)
        for problem in kept & self.shares.keys():
            by_kind[problem.kind] += self.shares[problem]
        # A whole expert layer and its two grouped products are the same arithmetic.
        share = by_kind["gemm"] + max(by_kind["grouped"], by_kind["moe"])
        percent = math.floor(1000 * share + 1e-6) / 10  # only the whole model is 100%
        of_what = "the weights whose sizes are known" if self.is_upper_bound else "its weights"
        return (
            f"The problems cover {percent:g}% of the matrix arithmetic of {self.path}, counting "
            f"{of_what} apart from embeddings and routers."
        )
