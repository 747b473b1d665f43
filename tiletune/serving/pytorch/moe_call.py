"""The arguments of `Table.moe`: checking them, and inferring their `Problem`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.errors import TiletuneError, require_choice
from tiletune.serving.packed_weights import PackedWeights
from tiletune.serving.pytorch import scales
from tiletune.serving.pytorch.infer_problem import DTYPES, FP8
from tiletune.serving.pytorch.packed.tensors import PackedTensors, shown
from tiletune.space.problem import MAX_EXTENT, MOST_TOP_K, OUT_DTYPES, Problem
from tiletune.space.tensors import ACTIVATIONS

TENSOR_NAMES = (
    *("x", "w13", "w2", "topk_ids", "topk_weights"),
    *("w13_scale", "w2_scale", "w13_bias", "w2_bias", "w13_zeros", "w2_zeros"),
)
_REQUIRED = 5
_HIDDEN_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class MoeCall(NamedTuple):
    """One call of a whole expert layer. `Table.moe` describes the fields.

    With a `weight_format`, the weights, scales and zero points are those of `PackedWeights`.
    """

    x: Tensor
    w13: Tensor
    w2: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    w13_scale: Tensor | None
    w2_scale: Tensor | None
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    activation: str
    use_fast_accum: bool
    w13_zeros: Tensor | None = None
    w2_zeros: Tensor | None = None
    weight_format: str | None = None

    @property
    def tensors(self) -> tuple[Any, ...]:
        """Those of `TENSOR_NAMES`."""
        return (*self[:9], self.w13_zeros, self.w2_zeros)

    @property
    def packed(self) -> tuple[PackedTensors, PackedTensors] | None:
        """Both weights, if they are packed."""
        if self.weight_format is None:
            return None
        return (
            PackedTensors(self.w13, self.w13_scale, self.w13_zeros, self.weight_format),
            PackedTensors(self.w2, self.w2_scale, self.w2_zeros, self.weight_format),
        )

    def with_packed(self, w13: Tensor | PackedWeights, w2: Tensor | PackedWeights) -> "MoeCall":
        """Returns the call with the tensors of packed weights in their places."""
        if not (isinstance(w13, PackedWeights) and isinstance(w2, PackedWeights)):
            raise TiletuneError("only one of w13 and w2 is packed; pack both, in one format")
        if w13.format != w2.format:
            raise TiletuneError(f"w13 is {w13.format} and w2 is {w2.format}; give both one format")
        if self.w13_scale is not None or self.w2_scale is not None:
            raise TiletuneError(
                "packed weights hold their scales; leave w13_scale and w2_scale out"
            )
        up, up_scales, up_zeros = w13.arrays()
        down, down_scales, down_zeros = w2.arrays()
        routing, biases = (self.topk_ids, self.topk_weights), (self.w13_bias, self.w2_bias)
        tensors = (self.x, up, down, *routing, up_scales, down_scales, *biases)
        return MoeCall(*tensors, self.activation, False, up_zeros, down_zeros, w13.format)

    def check_types(self, out: Tensor | None) -> None:
        """Refuses what is no tensor, and an output that is unlike x. Every call pays for this."""
        for place, value in enumerate((*self.tensors, out)):
            if not isinstance(value, Tensor) and (value is not None or place < _REQUIRED):
                name = (*TENSOR_NAMES, "out")[place]
                raise TiletuneError(f"{name} is a {type(value).__name__}; give a tensor")
        x = self.x
        if out is not None and (out.shape, out.dtype, out.device) != (x.shape, x.dtype, x.device):
            raise TiletuneError(
                f"out is {shown(out)} on {out.device}; make it like x, {shown(x)} on {x.device}"
            )

    def check(self) -> None:
        """Refuses tensors that make no expert layer."""
        require_choice("activation", self.activation, ACTIVATIONS)
        x, w13, w2, ids, shares = self.x, self.w13, self.w2, self.topk_ids, self.topk_weights
        for name, tensor in zip(TENSOR_NAMES, self.tensors, strict=True):
            if tensor is not None and tensor.device != x.device:
                raise TiletuneError(f"{name} is on {tensor.device}; move it to x's {x.device}")
        if x.dim() != 2 or x.dtype not in _HIDDEN_TYPES:
            raise TiletuneError(f"x is {shown(x)}; give [tokens, hidden] in bf16 or f16")
        for each in self.packed or ():
            each.check()
        up, down = (each.shape for each in self.packed or (w13, w2))
        stacked = len(down) == 3 and w2.numel() and down[1] == x.shape[1]
        if not stacked or up != (down[0], 2 * down[2], x.shape[1]):
            raise TiletuneError(
                f"w13 is {list(up)} and w2 is {list(down)}; they must be [experts, 2 * width, "
                f"{x.shape[1]}] and [experts, {x.shape[1]}, width]"
            )
        if ids.dim() != 2 or len(ids) != len(x) or ids.dtype not in (torch.int32, torch.int64):
            raise TiletuneError(
                f"topk_ids is {shown(ids)}; it must be [{len(x)}, top_k], in int32 or int64"
            )
        if shares.shape != ids.shape or not shares.is_floating_point():
            raise TiletuneError(
                f"topk_weights is {shown(shares)}; it must be floats, {list(ids.shape)} as the ids"
            )
        if (self.w13_bias is None) != (self.w2_bias is None):
            raise TiletuneError(
                "only one of w13_bias and w2_bias is given; give zeros for the other"
            )
        if packed := self.packed:
            for each in packed:
                each.check_type(x)
        else:
            _check_weights("w13", w13, self.w13_scale, x.dtype)
            _check_weights("w2", w2, self.w2_scale, x.dtype)
        _check_bias("w13_bias", self.w13_bias, up[:2])
        _check_bias("w2_bias", self.w2_bias, down[:2])

    def problems(self) -> Iterator[Problem]:
        """Yields the problems that describe a call. None does if the weights would need a copy."""
        w13, w2, (tokens, top_k) = self.w13, self.w2, self.topk_ids.shape
        packed, output = self.packed, DTYPES.get(self.x.dtype)
        experts, hidden, width = packed[1].shape if packed else w2.shape
        if output not in OUT_DTYPES or w13.dtype != w2.dtype:
            return
        if not (0 < tokens <= MAX_EXTENT and 0 < top_k <= MOST_TOP_K):
            return
        if not (has_rows(w13) and has_rows(w2)):
            return
        sizes = tokens, hidden, width, experts, top_k
        options: dict[str, Any] = {"activation": self.activation, "bias": self.w13_bias is not None}
        if packed:
            if all(each.suit_kernels(self.x) for each in packed):
                yield Problem.moe(*sizes, dtype=output, weight_format=self.weight_format, **options)
        elif self.w13_scale is None or self.w2_scale is None:
            yield Problem.moe(*sizes, dtype=output, **options)
        elif w13.dtype == torch.float8_e4m3fn:
            options |= {"dtype": "e4m3", "out_dtype": output}
            for kind in scales.of_layer_weights(w13, self.w13_scale):
                if kind in scales.of_layer_weights(w2, self.w2_scale):
                    if self.use_fast_accum and kind != "block":
                        yield Problem.moe(*sizes, scales=kind, fast_accum=True, **options)
                    yield Problem.moe(*sizes, scales=kind, **options)


def has_rows(tensor: Tensor) -> bool:
    """Whether a matrix, or each of a stack, is row-major with a leading dimension."""
    rows_apart = tensor.stride(-1) == 1 and tensor.stride(-2) >= tensor.shape[-1]
    return bool(rows_apart and tensor.stride(0))


def _check_weights(name: str, weights: Tensor, scale: Tensor | None, dtype: torch.dtype) -> None:
    experts, n, k = weights.shape
    if weights.dtype not in FP8:
        if weights.dtype != dtype:
            raise TiletuneError(f"{name} is {weights.dtype}; it must be x's {dtype}, or fp8")
        if scale is not None:
            raise TiletuneError(f"{name}_scale is for fp8, and {name} is {dtype}; leave it out")
    elif scale is None or not (
        scale.is_floating_point() and scales.of_layer_weights(weights, scale)
    ):
        raise TiletuneError(
            f"{name}_scale is {shown(scale)}; fp8 weights need floats of shape [{experts}], "
            f"[{experts}, {n}] or [{experts}, {scales.blocks(n)}, {scales.blocks(k)}]"
        )


def _check_bias(name: str, bias: Tensor | None, shape: tuple[int, ...]) -> None:
    if bias is not None and (bias.shape != shape or not bias.is_floating_point()):
        raise TiletuneError(f"{name} is {shown(bias)}; it must be floats, {list(shape)}")
