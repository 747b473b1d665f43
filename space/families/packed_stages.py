"""How the kernels that read 4-bit weights keep their scales and zero points in a stage."""

from dataclasses import dataclass

from tiletune.space.config import Config
from tiletune.space.dtypes import STORED
from tiletune.space.problem import Problem
from tiletune.space.rules import problem_rule
from tiletune.space.weight_formats import WEIGHT_FORMATS, WeightFormat

FEATURES = frozenset(f"{name}_weights" for name in WEIGHT_FORMATS)
PARTS = ("common/packed/widen.cuh", "common/packed/operand.cuh")
ROWS_A_COPY = 8  # whose scales one thread copies


@dataclass(frozen=True)
class PackedStage:
    """The groups of one stage, for a tile of `rows` rows of weights and `depth` along k."""

    format: WeightFormat
    dtype: str
    rows: int
    depth: int

    @property
    def groups(self) -> int:
        return max(1, self.depth // self.format.group)

    @property
    def scale_bytes(self) -> int:
        return self.groups * self.rows * STORED[self.format.scale_type(self.dtype)].size

    @property
    def size_bytes(self) -> int:
        """The scales and the zero points."""
        return self.scale_bytes + self.groups * self.rows * self.format.has_zeros

    def constants(self, scale_sums: bool) -> dict[str, int]:
        """Those that the templates in `PARTS` read."""
        return {
            "kGroup": self.format.group,
            "kStageGroups": self.groups,
            "kZerosAt": self.scale_bytes,
            "kHasZeros": self.format.has_zeros,
            "kScalesSums": scale_sums,
        }


@problem_rule
def scales_are_whole_copies(config: Config, problem: Problem) -> str | None:
    """A thread copies the scales of several rows at once."""
    if problem.weight_format and problem.n % ROWS_A_COPY:
        return f"n is {problem.n}; with 4-bit weights it must be a multiple of {ROWS_A_COPY}"
    return None
