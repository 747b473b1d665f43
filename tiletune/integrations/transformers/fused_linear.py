"""Runs Linear layers that read the same input as one GEMM, as engines do."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from tiletune.integrations.transformers.linear import Linear
from tiletune.integrations.transformers.packed_parameters import pack, packed_view
from tiletune.integrations.transformers.replacement import ForwardWrapper
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch import operators
from tiletune.serving.pytorch.eager import run
from tiletune.serving.pytorch.suitability import is_traced, suits_kernels

_LINEAR = operators.OPERATORS["linear"]


class FusedGroup(ForwardWrapper):
    """Wraps the `forward` of the layers' parent. During it, the first layer computes for all.

    Attributes:
        zero_biases: A stand-in, by index, for each layer that lacks the bias that others have.
        active: Whether the parent is running. A layer that is called by itself runs alone.
        pending: The input and the output of each layer that has not been called yet, by index.
        shares_input: Whether the layers get the same tensor, unchanged. If not, each runs alone.
            The first eager call finds out, by comparing the input with `snapshot`.
    """

    def __init__(self, dispatcher: Dispatcher, parent: nn.Module, layers: list[nn.Module]) -> None:
        super().__init__(parent)
        self.dispatcher, self.layers = dispatcher, layers
        self.zero_biases: dict[int, Tensor] = {}
        if any(layer.bias is not None for layer in layers):
            for index, layer in enumerate(layers):
                if layer.bias is None:
                    with torch.inference_mode(layer.weight.is_inference()):
                        self.zero_biases[index] = layer.weight.new_zeros(layer.weight.shape[0])
        self.active = False
        self.pending: dict[int, tuple[Tensor, Tensor]] = {}
        self.shares_input: bool | None = None
        self.snapshot: tuple[Tensor, Tensor] | None = None  # an input, and a copy of it
        for parameters in filter(None, self.parameters()):
            pack(parameters)

    def parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the layers' weights and their biases."""
        biases = [
            self.zero_biases.get(index) if layer.bias is None else layer.bias
            for index, layer in enumerate(self.layers)
        ]
        return [layer.weight for layer in self.layers], [b for b in biases if b is not None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A hook that is added later may change a layer's input in place.
        hooked = any(layer._forward_pre_hooks for layer in self.layers)
        self.active = self.shares_input is not False and not hooked
        try:
            return self.original(*args, **kwargs)
        finally:
            self.active = False
            self.pending.clear()
            if not is_traced() and self.snapshot is not None:
                self.shares_input, self.snapshot = self.shares_input is not False, None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Packs the copy's parameters too, since each was cloned into memory of its own."""
        for parameters in filter(None, self.parameters()):
            if packed_view(parameters) is not None:
                pack([copy.deepcopy(each, memo) for each in parameters])
        return super().__deepcopy__(memo)

    def output(self, index: int, x: Tensor) -> Tensor | None:
        """Returns one layer's slice of the fused product, or None if it has to run alone."""
        pending = self.pending.pop(index, None)
        if pending is not None and self._is_same_input(pending[0], x):
            return pending[1]
        weights, biases = self.parameters()
        if not self.active or len(biases) not in (0, len(weights)):
            return None
        if not suits_kernels([*weights, *biases]) or any(w.dtype != x.dtype for w in weights):
            return None
        if any(zeros.device != x.device for zeros in self.zero_biases.values()):
            return None  # the model has moved since the swap
        if is_traced():
            whole = torch.ops.tiletune.fused_linear(self.dispatcher.name, x, weights, biases)
        else:
            whole = _fused_linear(self.dispatcher, x, weights, biases)
            if self.shares_input is None and not _is_capturing(x):
                self.snapshot = x, x.clone()
        outputs: Sequence[Tensor] = whole.split_with_sizes([w.shape[0] for w in weights], -1)
        for other, output in enumerate(outputs):
            if other != index:
                self.pending[other] = x, output
        return outputs[index]

    def _is_same_input(self, first: Tensor, x: Tensor) -> bool:
        if is_traced() or (snapshot := self.snapshot) is None or snapshot[0] is not first:
            return first is x
        if first is not x or not torch.allclose(*snapshot, rtol=0, atol=0, equal_nan=True):
            self.shares_input = self.active = False
        return self.shares_input is not False


class FusedLinear(Linear):
    """One layer of a `FusedGroup`."""

    def __init__(self, group: FusedGroup, index: int) -> None:
        super().__init__(group.dispatcher, group.layers[index])
        self.group, self.index = group, index

    def compute(self, *arguments: Any) -> Any:
        output = self.group.output(self.index, arguments[0])
        return super().compute(*arguments) if output is None else output


def _is_capturing(x: Tensor) -> bool:
    return bool(x.is_cuda and torch.cuda.is_current_stream_capturing())


def _fused_linear(
    dispatcher: Dispatcher, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]
) -> Tensor:
    weight, bias = packed_view(weights), packed_view(biases) if biases else None
    if weight is not None and (bias is not None or not biases):
        return run(dispatcher, _LINEAR, (x, weight, bias), ())
    # The parameters have been moved or replaced since they were packed.
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    return torch.cat([run(dispatcher, _LINEAR, (x, w, b), ()) for w, b in pairs], -1)


operators.define(
    "fused_linear",
    "Tensor x, Tensor[] weights, Tensor[] biases",
    _fused_linear,
    lambda x, weights, biases: x.new_empty((*x.shape[:-1], sum(w.shape[0] for w in weights))),
)
