"""A call site: the one method of a vLLM layer that the plug-in may redirect."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Generator, Tensor

from tiletune.serving.dispatcher import Dispatcher
from tiletune.space.problem import Problem

if TYPE_CHECKING:
    from tiletune.integrations.vllm.router import Router

Operands = tuple[Any, ...]


class Unsupported(Exception):
    """A layer stays with vLLM. The message says why."""


class Site(ABC):
    """One layer's product, which both vLLM and a bundle can compute from the same operands.

    Attributes:
        name: The layer's name in the model.
        problem: What it computes, at any m.
        stock_kernel: Names the kernel that vLLM chose, with whatever else decides its speed.
        is_head: Whether it sees a row for each sequence, and not for each token.
        quantizes: Whether each side rounds the activations to fp8 in its own way.
        original: vLLM's method.
        is_traced: Whether `torch.compile` sees the call. The operands then include the weights,
            since a graph runs all equal layers through the first one's site.
    """

    problem: Problem
    stock_kernel: str
    router: Router
    is_head = False
    quantizes = False
    is_traced: ClassVar[bool] = False

    def __init__(self, name: str, owner: object, method: str) -> None:
        """Raises TypeError if the method's parameters are not those of `redirected`."""
        self.name, self._owner, self._method = name, owner, method
        self.original: Callable[..., Tensor] = getattr(owner, method)
        theirs, ours = (
            list(inspect.signature(each).parameters) for each in (self.original, self.redirected)
        )
        if theirs != ours:
            raise TypeError(f"{type(owner).__name__}.{method} takes {', '.join(theirs)}")

    @property
    def key(self) -> str:
        """Equal for the layers that share their timings. It is the same in every process."""
        role = "head" if self.is_head else "layer"
        sizes = f"n{self.problem.n}_k{self.problem.k}"
        return f"{role}_{self.problem.signature}_{sizes} {self.stock_kernel}"

    def install(self, router: Router) -> None:
        """Redirects the method on this object alone. Its class and its weights stay as they are."""
        self.router = router
        setattr(self._owner, self._method, self.redirected)

    def trial(self) -> AbstractContextManager[None]:
        """Lets `tuned` run beside `stock`, on a copy of the weights if it needs one."""
        return nullcontext()

    @property
    def trial_bytes(self) -> int:
        """The memory that a `trial` takes."""
        return 0

    @abstractmethod
    def redirected(self, *arguments: Any, **options: Any) -> Tensor:
        """Stands in for vLLM's method, and asks `router` who computes the call."""

    @abstractmethod
    def sample(self, tokens: int, generator: Generator) -> Operands:
        """Random activations, in the form in which vLLM passes them."""

    @abstractmethod
    def stock(self, operands: Operands) -> Tensor:
        """Computes the call with vLLM's kernel."""

    @abstractmethod
    def tuned(self, dispatcher: Dispatcher, operands: Operands) -> Tensor:
        """Computes the call with the bundle's."""
