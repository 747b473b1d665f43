"""The base classes of the objects that the swap puts in place of a module's `forward`."""

import copy
import inspect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch import operators
from tiletune.serving.pytorch.suitability import suits_kernels
from tiletune.space.problem import Problem

# Makes a random tensor of the given shape, with the dtype and device of a module's weights.
Random = Callable[..., Tensor]


class ForwardWrapper:
    """A callable that is stored as one module's `forward`, and remembers the original.

    A deep copy of the model stays swapped. A pickle holds the original `forward`, because loaded
    kernels cannot be saved; it loads without tiletune.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.original: Callable[..., Any] = module.forward

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), ((self.original,),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class Replacement(ForwardWrapper):
    """Computes one kind of module with a bundle's kernels.

    A call that `compute` was not written for, or that no kernel could take, goes to the original.

    Attributes:
        dispatcher: The bundle. With None, PyTorch multiplies; the equivalence check uses that.
        dtype: The weights' dtype at the swap, which is the only one that was checked.
    """

    argument_count: ClassVar[int] = 1

    def __init__(self, dispatcher: Dispatcher | None, module: nn.Module) -> None:
        super().__init__(module)
        self.dispatcher = dispatcher
        self.dtype = self.matrices()[0].dtype
        names = tuple(inspect.signature(type(module).forward).parameters)
        self.argument_names = names[1 : 1 + self.argument_count]

    @staticmethod
    def recognises(module: Any) -> bool:
        """Whether the module has the attributes that this class reads."""
        raise NotImplementedError

    def matrices(self) -> list[Tensor]:
        """Returns the parameters that the kernels multiply by."""
        raise NotImplementedError

    def problems(self) -> list[list[Problem]]:
        """Returns, for each product, the problems that could serve it. Their m is arbitrary."""
        raise NotImplementedError

    def examples(self, random: Random) -> list[tuple[Tensor, ...]]:
        """Returns arguments on which to compare `compute` with the original."""
        raise NotImplementedError

    def compute(self, *arguments: Any) -> Any:
        """Returns what the module's own `forward` should."""
        raise NotImplementedError

    def accepts(self, *arguments: Any) -> bool:
        """Whether `compute` may take this call."""
        matrices = self.matrices()
        if not all(isinstance(each, Tensor) for each in arguments):
            return False
        if not suits_kernels([*arguments, *matrices]):
            return False
        return bool(arguments[0].dtype == self.dtype and matrices[0].dtype == self.dtype)

    def multiply(self, operator: str, tensors: Sequence[Tensor | None]) -> Tensor:
        """Runs one of the table's operators."""
        if self.dispatcher is None:
            return operators.OPERATORS[operator].fallback(*tensors)
        return operators.call(self.dispatcher, operator, tensors)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = args
        if kwargs:
            arguments += tuple(kwargs.get(name) for name in self.argument_names[len(args) :])
        complete = len(args) + len(kwargs) == len(arguments) == self.argument_count
        if complete and self.accepts(*arguments):
            return self.compute(*arguments)
        output = self.original(*args, **kwargs)
        if self.dispatcher is not None:
            operators.count_unsuitable(self.dispatcher)
        return output
