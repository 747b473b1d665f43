"""The tensors that a problem reads and writes.

Operands, the reference, the memory traffic and a bundle's argument checks all follow from this
list, so a new input is added here once.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tiletune.space.dtypes import STORED, DType
from tiletune.space.numerics import Numerics, OperandFormat
from tiletune.space.weight_formats import WORD_CODES

Size = tuple[int, int, int]
Content = Literal["normal", "scales", "codes", "zeros", "routing", "output"]
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")


class Extent(NamedTuple):
    """One side of a tensor: a product's m, n or k, or 1 for None; times a count, in blocks."""

    side: str | None = None
    block: int = 1
    times: int = 1

    def of(self, size: Size) -> int:
        """Its value in a product of this size."""
        whole = size["mnk".index(self.side)] if self.side else 1
        return -(-whole * self.times // self.block)


ONE, M, N, K = Extent(), Extent("m"), Extent("n"), Extent("k")


@dataclass(frozen=True)
class Tensor:
    """A matrix or a vector, or a stack of them.

    Attributes:
        content: What the tuner fills it with; an output is filled by the kernel.
        layout: `r` if the elements of a row are neighbours, and `c` if those of a column are.
        copies: One for each matrix of a batch, or for each expert.
        fan_in: If set, its numbers are divided by the root of this, as a model's weights are.
    """

    element: DType
    rows: Extent
    columns: Extent
    content: Content = "normal"
    layout: str = "r"
    copies: int = 1
    fan_in: Extent = ONE

    @property
    def contiguous(self) -> Extent:
        """The side whose elements are neighbours in memory."""
        return self.columns if self.layout == "r" else self.rows

    @property
    def is_matrix(self) -> bool:
        """Whether it grows with two of m, n and k. The others are negligible as traffic."""
        return bool(self.rows.side and self.columns.side)

    def elements(self, size: Size) -> int:
        """How many one copy has."""
        return self.rows.of(size) * self.columns.of(size)

    def strides(self, size: Size) -> tuple[int, int]:
        """From one row to the next and from one column to the next, when packed; 0 if no next."""
        ld = self.contiguous.of(size)
        down, across = (ld, 1) if self.layout == "r" else (1, ld)
        return down * (self.rows != ONE), across * (self.columns != ONE)


@dataclass(frozen=True)
class Fusion:
    """What a kernel does besides multiplying.

    Attributes:
        bias: It adds a vector to every row.
        source: It adds beta times C.
        activation: It is a whole expert layer, with this between its two products.
        top_k: The experts whose results such a layer sums for each token.
    """

    bias: bool = False
    source: bool = False
    activation: str | None = None
    top_k: int = 1


def product_tensors(
    numerics: Numerics, fusion: Fusion, layouts: tuple[str, str], batch: int, experts: int | None
) -> dict[str, Tensor]:
    """Those of `d = a b`, by the names that the kernel's arguments give them."""
    weights, output = experts or batch, numerics.output
    tensors = {
        "a": Tensor(numerics.a.element, M, K, layout=layouts[0], copies=batch),
        "b": Tensor(numerics.b.element, K, N, layout=layouts[1], copies=weights),
        "c": Tensor(output, M, N, copies=batch) if fusion.source else None,
        "bias": Tensor(output, ONE, N) if fusion.bias else None,
        "scale_a": _scales(numerics.a, M, K, batch),
        "scale_b": _scales(numerics.b, N, K, weights),
        "d": Tensor(output, M, N, "output", copies=batch),
        **_packed("b", numerics.b, K, N, weights),
    }
    return {name: tensor for name, tensor in tensors.items() if tensor}


def layer_tensors(numerics: Numerics, fusion: Fusion, experts: int) -> dict[str, Tensor]:
    """Those of an expert layer, in which m counts tokens, k is the hidden size and n the width.

    `b` is the gate and up weights. The hidden states are never stored as fp8.
    """
    hidden, both, slots = numerics.output, N._replace(times=2), Extent(times=fusion.top_k)
    tensors: dict[str, Tensor | None] = {"a": Tensor(hidden, M, K)}
    for names, k, n in (
        (("b", "scale_b", "bias"), K, both),
        (("down", "scale_down", "bias_down"), N, K),
    ):
        scales = _scales(numerics.b, n, k, experts)
        weights = Tensor(numerics.b.element, k, n, "normal", "c", experts, ONE if scales else k)
        bias = Tensor(hidden, ONE, n, copies=experts) if fusion.bias else None
        tensors |= zip(names, (weights, scales and replace(scales, fan_in=k), bias), strict=True)
        tensors |= _packed(names[0], numerics.b, k, n, experts, fan_in=k)
    tensors["expert_ids"] = Tensor(STORED["s32"], M, slots, "routing")
    tensors["routing_weights"] = Tensor(STORED["f32"], M, slots, "scales")
    tensors["d"] = Tensor(hidden, M, K, "output")
    return {name: tensor for name, tensor in tensors.items() if tensor}


def _packed(
    name: str, operand: OperandFormat, k: Extent, n: Extent, copies: int, fan_in: Extent = ONE
) -> dict[str, Tensor]:
    """What stands in for a matrix of weights if it is packed: words, scales and zero points."""
    if (packed := operand.packed) is None:
        return {}
    groups, scale = k._replace(block=packed.group), STORED[packed.scale_type(operand.element.name)]
    tensors = {
        name: Tensor(STORED["u32"], k._replace(block=WORD_CODES), n, "codes", "c", copies),
        f"group_scales_{name}": Tensor(scale, groups, n, "scales", "r", copies, fan_in),
    }
    if packed.has_zeros:
        tensors[f"zeros_{name}"] = Tensor(STORED["u8"], groups, n, "zeros", "r", copies)
    return tensors


def _scales(operand: OperandFormat, outer: Extent, k: Extent, copies: int) -> Tensor | None:
    """A row for each block of A's rows or B's columns, and a column for each block along k.

    They lie as cuBLASLt and DeepGEMM want them: by columns, unless the blocks are square.
    """
    if (scaling := operand.scaling) is None:
        return None
    rows = outer._replace(block=scaling.outer) if scaling.outer else ONE
    columns = k._replace(block=scaling.k) if scaling.k else ONE
    return Tensor(STORED["f32"], rows, columns, "scales", "r" if rows.block > 1 else "c", copies)
