"""Reads 4-bit weights out of the layouts of Marlin and Machete, exactly."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types

from tiletune.integrations.vllm.permutations import BAND, CodeOrder, find_places
from tiletune.integrations.vllm.repacked_site import Matrix
from tiletune.integrations.vllm.site import Unsupported
from tiletune.serving.pytorch.packed.codes import nibbles, scatter_bits
from tiletune.space.weight_formats import WEIGHT_FORMATS

ACTIVATION_ORDER = "its weights are in activation order (desc_act, or actorder 'group')"


def integer_format(group: int, has_zeros: bool) -> str:
    """The name of the format, or `Unsupported` if there is none."""
    name = f"{'u' * has_zeros}int4g{group}"
    if name not in WEIGHT_FORMATS:
        groups = f"groups of {group}" if group > 0 else "one scale for each output"
        raise Unsupported(f"its 4-bit weights have {groups}, and not groups of 32, 64 or 128")
    return name


@dataclass(frozen=True)
class Layout(ABC):
    """How a kernel of vLLM holds a matrix of n outputs and k inputs, or each one of a stack.

    Attributes:
        dtype: Of the activations.
    """

    n: int
    k: int
    format: str
    dtype: torch.dtype
    device: torch.device

    def require_plain(self, stored: Matrix, stack: tuple[int, ...] = ()) -> None:
        """Refuses tensors that hold more than the weights."""
        codes = torch.Size((*stack, self.n, self.k)).numel()
        scales = (*stack, self.k // WEIGHT_FORMATS[self.format].group, self.n)
        if self.k % BAND or 2 * stored.words.nbytes != codes or stored.scales.shape != scales:
            raise Unsupported("vLLM pads its 4-bit weights")

    def read(self, stored: Matrix) -> Matrix:
        """Returns a copy in our layout."""
        stack = stored.scales.shape[:-2]
        words = _code_order(self).words(stored.words, stack.numel())
        for matrix in words:
            matrix.copy_(scatter_bits(matrix, WEIGHT_FORMATS[self.format]))
        return Matrix(words.view(*stack, self.n, -1), *self.read_vectors(stored))

    @abstractmethod
    def repack(self, band: Tensor) -> Tensor:
        """Calls vLLM's packing function on a band in GPTQ's form."""

    @abstractmethod
    def read_vectors(self, stored: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns copies of the scales, the zero points and the bias, in our layout."""


class Machete(Layout):
    """Its scales are ours. For a zero point it holds minus its product with the scale."""

    def repack(self, band: Tensor) -> Tensor:
        has_zeros = WEIGHT_FORMATS[self.format].has_zeros
        return ops.machete_prepack_B(
            band.t().contiguous().t(),
            a_type=self.dtype,
            b_type=scalar_types.uint4 if has_zeros else scalar_types.uint4b8,
            group_scales_type=self.dtype,
        )

    def read_vectors(self, stored: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
        zeros = None
        if stored.zeros is not None:  # rounding the product moved the quotient by under 1/16
            quotients = stored.zeros.float() / stored.scales.float()
            zeros = quotients.nan_to_num(0).neg().round().to(torch.uint8)
        return stored.scales.clone(), zeros, None if stored.bias is None else stored.bias.clone()


class Marlin(Layout):
    """It also reorders the outputs of its scales, zero points and bias, each in its own way."""

    def repack(self, band: Tensor) -> Tensor:
        options: dict[str, Any] = {"size_k": BAND, "size_n": self.n, "num_bits": 4}
        if "perm" in inspect.signature(ops.gptq_marlin_repack).parameters:  # 0.26, and not 0.36
            options["perm"] = band.new_empty(0)
        return ops.gptq_marlin_repack(band.contiguous(), **options)

    def read_vectors(self, stored: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
        of_scales, of_zeros, of_bias = _marlin_outputs(self)
        scales = stored.scales.view(torch.uint8) if self.format == "mxfp4" else stored.scales
        return (
            scales.index_select(-1, of_scales),
            None if stored.zeros is None else nibbles(stored.zeros).index_select(-1, of_zeros),
            None if stored.bias is None else stored.bias.index_select(-1, of_bias).to(self.dtype),
        )


# Equal layers are read one after another, and an expert layer has two layouts.
@lru_cache(maxsize=2)
def _code_order(layout: Layout) -> CodeOrder:
    return CodeOrder(layout.repack, layout.n, layout.device)


@lru_cache(maxsize=2)
def _marlin_outputs(layout: Marlin) -> list[Tensor]:
    """Where each output lies in a row of the scales, of the zero points and of the bias."""
    n, group = layout.n, WEIGHT_FORMATS[layout.format].group

    def scales(row: Tensor) -> Tensor:
        row = marlin_utils.marlin_permute_scales(row, layout.k, n, group)
        if layout.format != "mxfp4":
            return row
        powers = (1 << row.int()).to(torch.bfloat16)
        return marlin_utils_fp4.mxfp4_marlin_process_scales(powers).view(torch.uint8) - 127

    def zeros(row: Tensor) -> Tensor:
        return nibbles(marlin_utils.marlin_zero_points(row.int(), 1, n, 4))

    rearrangements = scales, zeros, marlin_utils.marlin_permute_bias
    return [find_places(each, (1, n), layout.device) for each in rearrangements]


def forget_layouts() -> None:
    """Frees the device memory of what was learned about them."""
    _code_order.cache_clear()
    _marlin_outputs.cache_clear()
