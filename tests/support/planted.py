"""A family of plain f32 GEMM kernels, each with one defect or none."""

from dataclasses import dataclass
from pathlib import Path

from tiletune.space.config import Config, axis
from tiletune.space.family import Family

# In the order that they are tried: the sound kernels come after all that can go wrong.
DEFECTS = (
    "writes_nothing",
    "wrong_edge_tile",
    "writes_past_output",
    "faults",
    "hangs",
    "does_not_compile",
    "cannot_launch",
    "writes_past_workspace",
    "loses_precision",
    "none",
    "none_but_slow",
)


@dataclass(frozen=True, kw_only=True)
class PlantedConfig(Config):
    family = "planted"

    defect: str = axis()

    @property
    def label(self):
        return self.defect


class Planted(Family):
    config_type = PlantedConfig
    rules = ()
    template = str(Path(__file__).with_name("planted.cu.j2"))
    kernels_per_file = 16

    def given(self, problem):
        return {"problem": problem.kind}

    def axes(self, problem, target):
        return {"defect": DEFECTS}

    def predict_us(self, config, problem, hardware):
        return 1.0 + DEFECTS.index(config.defect)

    def parse(self, keys):
        raise NotImplementedError
