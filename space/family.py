"""A kind of kernel: its axes, its rules, its cost model and its template."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from tiletune.space.check.checker import Checker
from tiletune.space.config import Config, Value
from tiletune.space.problem import Problem
from tiletune.space.rules import Rule
from tiletune.space.target import Hardware, Target

C = TypeVar("C", bound=Config)
Axes = Mapping[str, tuple[Value, ...]]
# From a family's name and a problem to the configurations timed on it, with their microseconds.
Timed = Callable[[str, Problem], Sequence[tuple[Config, float]]]

FIRST_FEATURES = frozenset(
    {"bias", "beta", "tensor_scales", "row_scales", "fast_accum", "conj"}
    | {"left", "right", "lower", "upper", "nonunit", "unit"}
)


class Family(ABC, Generic[C]):
    """Everything that tiletune knows about one kind of kernel. Problems arrive row-major.

    Attributes:
        kinds, features: The kinds of problem that it is offered, and the words of
            `Problem.features` that it knows. So no family meets a feature that is newer than it is.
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
    kinds: ClassVar[tuple[str, ...]] = ("gemm", "grouped", "trmm")
    features: ClassVar[frozenset[str]] = FIRST_FEATURES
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

    @property
    def checker(self) -> Checker:
        """How `tune check` reads, judges and fixes one of its configurations."""
        return Checker(self.parse, [rule for rule in self.rules if not rule.needs_problem])

    @property
    def has_vectorized_model(self) -> bool:
        """Whether `predict_all_us` is overridden, and so fast enough to rank a whole space."""
        return type(self).predict_all_us is not Family.predict_all_us

    @property
    def variants(self) -> Sequence[Axes]:
        """The choices that decide the other axes, as CUTLASS 2.x's operator classes do.

        Each is a value of `variant`'s `narrowed`. Most families have one, which chooses nothing.
        """
        return [{}]

    def variant(self, problem: Problem, target: Target, narrowed: Axes) -> "Family[C]":
        """Return the instance that serves the choice in `narrowed`, or else the usual one."""
        return self

    def unserved(self, problem: Problem) -> str | None:
        """Say why the family is not offered a problem at all, or return None if it is."""
        if problem.kind not in self.kinds:
            return f"serves {', '.join(self.kinds)}, not {problem.kind}"
        unknown = [word for word in problem.features if word not in self.features]
        return f"does not serve {unknown[0].replace('_', ' ')}" if unknown else None

    def leads(self, target: Target) -> bool:
        """Whether it comes first on this target, whatever its place in `FAMILIES`."""
        return False

    def competes(self, problem: Problem) -> bool:
        """Whether it is searched beside an earlier family that is the problem's default."""
        return False

    def stand_in(self, problem: Problem) -> Problem:
        """Return a problem on which the family's rules answer as they do on this one.

        Problems that have one stand-in share one list of legal kernels, which is made once.
        """
        return problem

    @abstractmethod
    def given(self, problem: Problem) -> dict[str, Value]:
        """Return the fields that the problem decides."""

    @abstractmethod
    def axes(self, problem: Problem, target: Target) -> Axes:
        """Return the values of every other field. A launch axis lists its plainest value first."""

    @abstractmethod
    def predict_us(self, config: C, problem: Problem, hardware: Hardware) -> float:
        """Estimate a configuration's time. It orders the search, and is never shown as a time."""

    def predict_all_us(
        self, configs: Sequence[C], problem: Problem, hardware: Hardware
    ) -> list[float]:
        """Estimate the times of many configurations, of which there is at least one."""
        return [self.predict_us(config, problem, hardware) for config in configs]

    def ranks_well(self, problem: Problem) -> bool:
        """Whether recorded times show that the cost model puts the best kernels first."""
        return False

    def guess_launch(self, config: C, problem: Problem, hardware: Hardware) -> dict[str, Value]:
        """Suggest values of the launch axes, with which a kernel is ranked among the others."""
        return {}

    def suggest(self, problem: Problem, timed: Timed) -> Iterable[Mapping[str, Value]]:
        """Suggest kernels from the trials of the problems that this one is made of, the best first.

        Each suggestion gives values for the same axes. The cost model chooses the others.
        """
        return ()

    def launch_effect(self, config: C, problem: Problem, hardware: Hardware) -> Hashable:
        """Return a key shared by a kernel's launches that behave alike. The search tries one."""
        return config

    def similarity_key(self, config: C) -> Hashable:
        """Return a key shared by kernels that perform alike. The search spreads over these."""
        return config.kernel_name

    def batching_key(self, config: C) -> tuple[Any, ...]:
        """Return a sort key that puts kernels which share template instantiations together."""
        return ()

    @abstractmethod
    def parse(self, keys: Mapping[str, object]) -> tuple[C, Target]:
        """Return the configuration that a user's keys describe, and its target."""
