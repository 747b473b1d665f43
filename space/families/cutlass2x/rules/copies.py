"""How threads share the copy of A and B to shared memory."""

from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass2x.config import DP4A, Operand
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.families.cutlass2x.thread_maps import strip_gap, warp_copies
from tiletune.space.rules import rule
from tiletune.space.target import Target

PREDICATES = 64


def _warp_copies(config: Config, operand: Operand) -> int | str:
    contiguous, strided = operand.extents(config.tile_k)
    if config.core == "volta":
        lanes = 4 if operand.k_major else 8
    elif operand.size >= 8:
        lanes = 128 // operand.size
    else:
        lanes = min(contiguous // operand.vector, 8)
    striped = operand.size == 8 and not operand.k_major
    return warp_copies(contiguous, strided, operand.vector, lanes, config.warps, striped)


@rule
def warps_share_copies(config: Config, target: Target) -> str | None:
    """Every warp copies an equal part of each operand (transform/pitch_linear_thread_map.h)."""
    if config.op_class != "tensorop":
        return None
    for operand in config.operands:
        if isinstance(gap := _warp_copies(config, operand), str):
            return f"{operand.name} cannot be copied: {gap}"
    return None


@rule
def copies_keep_the_permutation(config: Config, target: Target) -> str | None:
    """Some iterators permute by a copy's number within its warp, and not by its row.

    So each warp must start where the pattern does. See the crosswise iterators of
    regular_tile_access_iterator_tensor_op_sm80.h and regular_tile_iterator_tensor_op_sm70.h.
    """
    size = ELEMENTS[config.dtype_a].size
    if config.op_class != "tensorop" or (config.core == "mma" and size < 8):
        return None
    period = 8 if size == 8 else 2
    for operand in config.operands:
        copies = _warp_copies(config, operand)
        if not operand.k_major or isinstance(copies, str) or copies % period == 0:
            continue
        if size == 16 or period % copies:  # the 128-bit iterator asserts whole periods
            return (
                f"each of {config.warps} warps makes {copies} copies down {operand.name}'s "
                f"{operand.tile} rows, whose permutation repeats every {period} copies; change "
                f"tile_{operand.along} or the number of warps"
            )
    return None


@rule
def threads_share_copies(config: Config, target: Target) -> str | None:
    """SIMT and wmma lay their threads along rows (transform/pitch_linear_thread_map.h).

    The map rounds its passes up and nothing masks the last, which overwrites what follows.
    """
    if config.op_class == "tensorop":
        return None
    for operand in config.operands:
        contiguous, strided = operand.extents(config.tile_k)
        vector = operand.vector if config.core == "wmma" else 1
        if config.instruction == DP4A:  # a thread copies squares of 4x4
            vector, strided = 4, -(-strided // 4)
        if gap := strip_gap(contiguous, strided, vector, config.threads):
            return f"{operand.name} cannot be copied: {gap}"
        if vector == 1 and operand.k_major and contiguous > config.threads:
            return (
                f"{operand.name} is transposed in one pass along k, so tile_k {contiguous} may "
                f"not exceed the {config.threads} threads"
            )
    return None


@rule
def unit_diagonal_has_narrow_warps(config: Config, target: Target) -> str | None:
    """Threads branch at each copy to write the ones (gemm/threadblock/mma_blas3_multistage.h).

    With wide warps that loop gave wrong numbers on an H100, from nvcc 13.0 and 13.5. Neither the
    header nor the PTX shows why, so this bound is the widest that was always right.
    """
    widest = min(64, 512 // ELEMENTS[config.dtype_a].size)
    if config.diag == "unit" and config.warp_n > widest:
        return (
            f"warp_n is {config.warp_n}; with a unit diagonal, {config.dtype_a} warps wider than "
            f"{widest} can compile and give wrong numbers"
        )
    return None


@rule
def predicates_fit(config: Config, target: Target) -> str | None:
    """A thread keeps a bit for each of its accesses (predicated_tile_access_iterator.h)."""
    for operand in config.operands:
        width = min(operand.align, operand.vector)
        accesses = operand.tile * config.tile_k // (config.threads * width)
        if accesses > PREDICATES:
            return (
                f"each thread makes {accesses} accesses to {operand.name}'s tile, and "
                f"{PREDICATES} is the limit; use more warps, a smaller tile or a larger alignment"
            )
    return None
