"""The C structures of codegen/templates/abi.h, and the flags of a bundle's `tiletune_problem`."""

import ctypes
from ctypes import c_char_p, c_double, c_int32, c_int64, c_uint64, c_void_p
from enum import IntFlag

from tiletune.space.problem import Problem
from tiletune.space.weight_formats import WEIGHT_FORMATS


class Flags(IntFlag):
    """A problem's features. tiletune.h takes its names and values from here, so they never change.

    A bundle compares flags exactly, so an old one has no plan for a problem with a new bit.
    """

    BIAS = 1 << 0
    SOURCE = 1 << 1
    TENSOR_SCALES = 1 << 2
    ROW_SCALES = 1 << 3
    FAST_ACCUM = 1 << 4
    RIGHT = 1 << 5
    UPPER = 1 << 6
    UNIT = 1 << 7
    CONJUGATE = 1 << 8
    BLOCK_SCALES = 1 << 9
    ROW_TENSOR_SCALES = 1 << 10
    TENSOR_ROW_SCALES = 1 << 11
    F16_OUTPUT = 1 << 12
    SILU = 1 << 13
    GELU = 1 << 14
    GELU_TANH = 1 << 15
    SWIGLU_OAI = 1 << 16


FORMAT_1_FLAGS = (1 << 9) - 1
# Bits 17 to 20 are a number, of which a problem has one at most.
WEIGHT_FLAGS = {f"{name}_weights": place << 17 for place, name in enumerate(WEIGHT_FORMATS, 1)}
TOP_K_SHIFT = 24
SCALE_STEPS = {"row": 1, "row_tensor": 2, "tensor_row": 3}  # tiletune_arguments::scale_step
_SPELLINGS = {"beta": "source", "conj": "conjugate"}
_WITHOUT_FLAG = ("left", "lower", "nonunit")


def flags(problem: Problem) -> int:
    """The flags of a row-major problem."""
    names = (_SPELLINGS.get(each, each) for each in problem.features if each not in _WITHOUT_FLAG)
    bits = sum(WEIGHT_FLAGS.get(name) or int(Flags[name.upper()]) for name in names)
    return bits + ((problem.top_k or 0) << TOP_K_SHIFT)


class Product(ctypes.Structure):
    """`tiletune_product`."""

    _fields_ = (
        *((name, c_int32) for name in ("m", "n", "k")),
        *((name, c_void_p) for name in ("a", "b", "c", "d")),
        *((name, c_int64) for name in ("lda", "ldb", "ldc", "ldd")),
    )


class Strides(ctypes.Structure):
    """`tiletune_strides`."""

    _fields_ = tuple((name, c_int64) for name in ("outer", "k", "expert"))


class Layer(ctypes.Structure):
    """`tiletune_layer`."""

    _fields_ = (
        *((name, c_void_p) for name in ("expert_ids", "routing_weights")),
        *((name, c_int32) for name in ("id_bytes", "top_k")),
        *((name, c_void_p) for name in ("down", "bias_down", "scale_down")),
        *((name, c_void_p) for name in ("group_scales_down", "zeros_down")),
        *((name, c_int64) for name in ("ld_down", "stride_down")),
        ("scale_down_strides", Strides),
    )


class Arguments(ctypes.Structure):
    """`tiletune_arguments`."""

    _fields_ = (
        ("product", Product),
        *((name, c_int32) for name in ("batch", "groups")),
        *((name, c_int64) for name in ("stride_a", "stride_b", "stride_c", "stride_d")),
        *((name, c_double) for name in ("alpha", "beta")),
        *((name, c_void_p) for name in ("bias", "offsets", "products", "scale_a", "scale_b")),
        ("scale_step", c_int32),
        ("workspace", c_void_p),
        ("options", c_int32 * 8),
        *((name, Strides) for name in ("scale_a_strides", "scale_b_strides")),
        *((name, c_void_p) for name in ("group_scales_b", "zeros_b")),
        ("layer", Layer),
    )


class OpenedKernel(ctypes.Structure):
    """`tiletune_kernel`."""

    _fields_ = (
        *((name, c_char_p) for name in ("image", "name")),
        *((name, c_int32) for name in ("sms", "resident_blocks")),
        ("state", c_uint64 * 16),
    )
