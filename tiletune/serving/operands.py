"""The arrays that a `Plan` takes for a problem, and how each is checked and put into a launch."""

from dataclasses import dataclass
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.formats.abi import Arguments, Strides
from tiletune.serving.arrays import Form, packed_strides
from tiletune.space.dtypes import STORED
from tiletune.space.problem import Problem
from tiletune.space.tensors import ONE, Extent, Size, Tensor

# The kernel's name for each argument, in the order in which a call gives them.
_OF_A_PRODUCT = {name: name for name in ("a", "b", "scale_a", "scale_b", "offsets", "bias", "c")}
_EXCHANGED = {"a": "b", "b": "a", "scale_a": "scale_b", "scale_b": "scale_a"}
_OF_A_LAYER = {
    **{"x": "a", "w13": "b", "w2": "down"},
    **{"topk_ids": "expert_ids", "topk_weights": "routing_weights"},
    **{"w13_scale": "scale_b", "w2_scale": "scale_down"},
    **{"w13_bias": "bias", "w2_bias": "bias_down"},
}
_IN_PRODUCT = ("a", "b", "c", "d")
_IN_LAYER = (
    *("expert_ids", "routing_weights", "down", "scale_down", "bias_down"),
    *("group_scales_down", "zeros_down"),
)
# The other types that an array may have, by what it holds or else by its own type.
_ALSO = {"routing": "s64", "u32": "s32", "e8m0": "u8"}


@dataclass(frozen=True)
class Operand:
    """One array of a call.

    Attributes:
        name: As the caller knows it.
        field: As `Arguments` knows it.
        tensor: What the kernel takes it for.
        transposed: Whether the caller's array is the transpose of that.
    """

    name: str
    field: str
    tensor: Tensor
    size: Size
    transposed: bool

    def holder(self, arguments: Arguments) -> Any:
        """The part of `arguments` that has its field."""
        if self.field in _IN_PRODUCT:
            return arguments.product
        return arguments.layer if self.field in _IN_LAYER else arguments

    def set_strides(self, arguments: Arguments, form: Form) -> None:
        """Checks an array's type, shape and strides, and writes the strides into `arguments`."""
        tensor, holder = self.tensor, self.holder(arguments)
        rows, columns = tensor.rows.of(self.size), tensor.columns.of(self.size)
        by_rows = tensor.layout == "r"
        stack, down, across = self._strides(form, rows, columns)
        (inner, width), (ld, count) = ((across, columns), (down, rows))[:: 1 if by_rows else -1]
        inner = inner or 1
        ld = ld or inner * width
        stack = stack or ld * count
        if self.field.startswith("scale_") and tensor.is_matrix:  # block scales take any strides
            pair = (ld, inner) if by_rows else (inner, ld)
            setattr(holder, f"{self.field}_strides", Strides(*pair, stack))
        elif self.field not in (*_IN_PRODUCT, "down"):
            if (stack, ld, inner) != packed_strides((tensor.copies, count, width)):
                raise TiletuneError(f"{self._has_strides(form)}; it must be contiguous")
        elif inner != 1:
            order = "row-major" if by_rows != self.transposed else "column-major"
            raise TiletuneError(f"{self._has_strides(form)}; the problem's layout has it {order}")
        elif self.field == "down":
            holder.ld_down, holder.stride_down = ld, stack
        else:
            setattr(holder, f"ld{self.field}", ld)
            setattr(arguments, f"stride_{self.field}", stack)
        if self.field == "expert_ids":
            holder.id_bytes = form.element_bytes

    def _strides(self, form: Form, rows: int, columns: int) -> tuple[int, int, int]:
        """Between copies, and between the kernel's rows and columns; 0 where there is only one.

        Dimensions of size 1 say nothing about memory, so the array may have more or fewer.
        """
        shape = (self.tensor.copies, *((columns, rows) if self.transposed else (rows, columns)))
        own = self.tensor.element.name
        dtypes = (own, *filter(None, map(_ALSO.get, (self.tensor.content, own))))
        sides = [side for side in zip(form.strides, form.shape, strict=True) if side[1] != 1]
        if form.dtype not in dtypes or [n for _, n in sides] != [n for n in shape if n != 1]:
            raise TiletuneError(
                f"{self.name} is {list(form.shape)} {form.dtype}; the plan's problem needs "
                f"{list(shape[shape[0] == 1 :])} {' or '.join(dtypes)}"
            )
        end = 1
        for stride, size in sorted(sides):
            if stride < end:
                raise TiletuneError(f"{self._has_strides(form)}; give no expanded or reversed view")
            end = stride * size
        stack, first, second = (sides.pop(0)[0] if size != 1 else 0 for size in shape)
        return (stack, second, first) if self.transposed else (stack, first, second)

    def _has_strides(self, form: Form) -> str:
        return f"{self.name} has the strides {list(form.strides)}"


def operands_of(problem: Problem) -> dict[str, Operand]:
    """The arrays of a call by name, in their order, and `out` last.

    Packed weights count as their words here; `packed_operands_of` has the rest of them.
    """
    one, tensors = problem.row_major, dict(problem.tensors)
    if problem.has_experts:
        tensors["offsets"] = Tensor(STORED["s32"], ONE, Extent(times=problem.groups or 1))
    by_columns = len(problem.layout) == 3  # then the kernel computes the transposed product
    transposed = {"a": by_columns != problem.trans, "scale_b": True, "w13": True, "w2": True}
    transposed |= dict.fromkeys(("b", "c", "out"), by_columns)
    transposed["b"] |= bool(problem.weight_format)  # their words are [n,k/8]
    fields = _OF_A_LAYER if problem.kind == "moe" else _OF_A_PRODUCT
    if one.side == "right" if one.side else by_columns:
        fields = fields | _EXCHANGED
    return {
        name: Operand(
            name, field, tensors[field], (one.m, one.n, one.k), bool(transposed.get(name))
        )
        for name, field in (fields | {"out": "d"}).items()
        if field in tensors
    }


def packed_operands_of(problem: Problem) -> dict[str, Operand]:
    """The scales and zero points of packed weights, by such names as `b.scales`."""
    weights = {"w13": "b", "w2": "down"} if problem.kind == "moe" else {"b": "b"}
    fields = {
        f"{name}.{part}": f"{prefix}_{field}"
        for name, field in weights.items()
        for part, prefix in (("scales", "group_scales"), ("zeros", "zeros"))
    }
    return {
        name: Operand(name, field, problem.tensors[field], (problem.m, problem.n, problem.k), False)
        for name, field in fields.items()
        if field in problem.tensors
    }
