"""Linear layers that read the same input, run as the one product that engines tune."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch import operators
from tiletune.serving.pytorch.eager import run

_LINEAR = operators.OPERATORS["linear"]


class Joined:
    """Within one forward of their parent, the first layer to be called computes for all.

    The layers keep their parameters, which come to lie one after another in memory.
    """

    def __init__(self, dispatcher: Dispatcher, parent: nn.Module, layers: list[nn.Linear]) -> None:
        self.dispatcher, self.layers = dispatcher, layers
        self.sharing = False
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}  # a layer's input and its output
        for name in ("weight", "bias"):
            parts = [part for layer in layers if (part := getattr(layer, name)) is not None]
            if parts:
                whole = torch.cat([part.data for part in parts])
                for part, piece in zip(parts, whole.split([len(p) for p in parts]), strict=True):
                    part.data = piece
        parent.register_forward_pre_hook(self.begin)
        parent.register_forward_hook(self.end, always_call=True)

    def begin(self, *ignored: object) -> None:
        self.sharing = True

    def end(self, *ignored: object) -> None:
        self.sharing = False
        self.waiting.clear()

    def forward(self, place: int, input: Tensor) -> Tensor:
        waiting = self.waiting.pop(place, None)
        if waiting is not None and waiting[0] is input:
            return waiting[1]
        weights: list[Tensor] = [layer.weight for layer in self.layers]
        biases: list[Tensor] = [layer.bias for layer in self.layers if layer.bias is not None]
        if not (self.sharing and operators.suits_kernels([input, *weights, *biases])):
            own = self.layers[place]
            return operators.call(self.dispatcher, "linear", (input, own.weight, own.bias))
        if operators.is_traced():
            whole = torch.ops.tiletune.joined_linear(self.dispatcher.name, input, weights, biases)
        else:
            whole = _joined_linear(self.dispatcher, input, weights, biases)
        outputs: Sequence[Tensor] = whole.split_with_sizes([w.shape[0] for w in weights], -1)
        for other, output in enumerate(outputs):
            if other != place:
                self.waiting[other] = input, output
        return outputs[place]


def _joined_linear(
    dispatcher: Dispatcher, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]
) -> Tensor:
    weight, bias = _as_one(weights), _as_one(biases) if biases else None
    if weight is not None and (bias is not None or not biases):
        return run(dispatcher, _LINEAR, (x, weight, bias), ())
    # The parameters have been moved or replaced since they were joined.
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    return torch.cat([run(dispatcher, _LINEAR, (x, w, b), ()) for w, b in pairs], -1)


def _as_one(parts: Sequence[Tensor]) -> Tensor | None:
    """A view of them all, if they still follow one another in one allocation."""
    first, rows = parts[0], 0
    end, storage = first.data_ptr(), first.untyped_storage()
    for part in parts:
        if part.data_ptr() != end or not part.is_contiguous():
            return None
        end, rows = end + part.nbytes, rows + part.shape[0]
    if end > storage.data_ptr() + storage.nbytes():
        return None
    return first.as_strided((rows, *first.shape[1:]), first.stride())


operators.define(
    "joined_linear",
    "Tensor x, Tensor[] weights, Tensor[] biases",
    _joined_linear,
    lambda x, weights, biases: x.new_empty((*x.shape[:-1], sum(w.shape[0] for w in weights))),
)
