"""How a problem's numbers are stored, scaled, multiplied and summed."""

from dataclasses import dataclass

from tiletune.space.dtypes import DType
from tiletune.space.weight_formats import WeightFormat


@dataclass(frozen=True)
class Scaling:
    """Which elements of an operand share one f32 scale. None stands for the whole extent.

    Attributes:
        outer: So many rows of A, or columns of B.
        k: So many elements along k.
    """

    outer: int | None
    k: int | None


SCALE_BLOCK = 128
PER_TENSOR, PER_ROW = Scaling(None, None), Scaling(1, None)

# For each value of `Problem.scales`, how A and how B is scaled.
SCALINGS = {
    "tensor": (PER_TENSOR, PER_TENSOR),
    "row": (PER_ROW, PER_ROW),
    "row_tensor": (PER_ROW, PER_TENSOR),
    "tensor_row": (PER_TENSOR, PER_ROW),
    "block": (Scaling(1, SCALE_BLOCK), Scaling(SCALE_BLOCK, SCALE_BLOCK)),
}


@dataclass(frozen=True)
class OperandFormat:
    """How A or B lies in memory. With `packed`, it is 4-bit codes that widen to `element`."""

    element: DType
    scaling: Scaling | None = None
    packed: WeightFormat | None = None


@dataclass(frozen=True)
class Numerics:
    """The types of one product.

    Attributes:
        multiply: The type in which elements are multiplied, which decides the peak rate.
        output: The type of C, D and the bias.
        fast_accum: Whether fp8 sums may stay in the tensor cores.
    """

    a: OperandFormat
    b: OperandFormat
    multiply: DType
    accumulator: DType
    output: DType
    fast_accum: bool
