"""A kind of kernel: its axes, its rules, its cost model and its template."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from tiletune.space.config import Config, Value
from tiletune.space.problem import Problem
from tiletune.space.rules import Rule
from tiletune.space.target import Hardware, Target

C = TypeVar("C", bound=Config)
Axes = Mapping[str, tuple[Value, ...]]


class Family(ABC, Generic[C]):
    """Everything that tiletune knows about one kind of kernel. Problems arrive row-major.

    Attributes:
        template: The Jinja2 template of a source file; it receives a list `kernels` of configs.
        launcher: If set, NVRTC builds each kernel to a cubin, and this is the template of the one
            host library that launches them all. Otherwise nvcc builds kernels and launchers.
        by_request: Whether a problem goes to it only if it is asked for by name.
        arch_specific: Whether nvcc builds for `sm_90a` and the like, with the instructions that
            only one architecture has.
        in_halves: Whether the template's source can be built as a host half and a device half
            (templates/cutlass3x/halves.h), which saves a pass of nvcc's.
        kernels_per_file: The most kernels that share one run of the compiler.
        build_memory_bytes: The peak memory of a run that is full of unlike kernels.
        build_s: About what one kernel of a full file costs one core. The search tries fewer
            kernels, and more launches of each, where this is high.
        model_error: The cost model's usual relative error. The search strays so far from it.
    """

    config_type: type[C]
    rules: ClassVar[tuple[Rule, ...]]
    template: ClassVar[str]
    launcher: ClassVar[str | None] = None
    by_request: ClassVar[bool] = False
    arch_specific: ClassVar[bool] = False
    in_halves: ClassVar[bool] = False
    kernels_per_file: ClassVar[int] = 1
    build_memory_bytes: ClassVar[int] = 1 << 30
    build_s: ClassVar[float] = 3.5
    model_error: ClassVar[float] = 0.08

    @property
    def name(self) -> str:
        """The name that `--family` takes."""
        return self.config_type.family

    @property
    def builds_quickly(self) -> bool:
        """Whether a further kernel can be built without holding the GPU up."""
        return self.build_s < 1

    @abstractmethod
    def given(self, problem: Problem) -> dict[str, Value]:
        """The fields that the problem decides."""

    @abstractmethod
    def axes(self, problem: Problem, target: Target) -> Axes:
        """The values of every other field. A launch axis lists its plainest value first."""

    @abstractmethod
    def predict_us(self, config: C, problem: Problem, hardware: Hardware) -> float:
        """The cost model: an estimate that is good for ordering, and never shown as a time."""

    def guess_launch(self, config: C, problem: Problem, hardware: Hardware) -> dict[str, Value]:
        """Promising launch values for a kernel, by which it is ranked among the others."""
        return {}

    def launch_effect(self, config: C, problem: Problem, hardware: Hardware) -> Hashable:
        """Equal for the launches of one kernel that do the same, of which the search tries one."""
        return config

    def niche(self, config: C) -> Hashable:
        """Kernels of one niche perform alike, so the search does not fill its list with one."""
        return config.kernel_name

    def kinship(self, config: C) -> tuple[Any, ...]:
        """A sort key under which neighbours share the most of a compiler's work."""
        return ()

    @abstractmethod
    def parse(self, keys: Mapping[str, object]) -> tuple[C, Target]:
        """The configuration that a user's keys describe, and the target to hold it against."""
