"""What a CUTLASS 2.x kernel needs. Each rule names the header that it was read from."""

from tiletune.space.dtypes import DTYPES
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.families.cutlass2x.instructions import first_capability, instructions
from tiletune.space.families.cutlass2x.thread_maps import copy_gap, store_gap, vector_elements
from tiletune.space.problem import Problem
from tiletune.space.rules import fits_shared_memory, problem_rule, rule
from tiletune.space.target import REGISTERS_PER_SM, Target

LINE_BYTES = 128  # shared memory's 32 banks, within which CUTLASS permutes vectors
GRID_LIMIT = 65535  # blocks along a grid's y and z


def _shape(extents: tuple[int, ...]) -> str:
    return "x".join(map(str, extents))


@rule
def operator_class_is_supported(config: Config, target: Target) -> str | None:
    """The rules below are those of the `mma.sync` tensor-core kernels."""
    if config.op_class != "tensorop":
        return f"operator class {config.op_class} is not supported; use tensorop"
    return None


@rule
def instruction_exists(config: Config, target: Target) -> str | None:
    """Tensor cores multiply a few types, in a few shapes (arch/mma_sm*.h)."""
    shapes = instructions(config.dtype_a, target.capability)
    if not shapes:
        if (first := first_capability(config.dtype_a)) is None:
            return f"has no kernel for {config.dtype_a}"
        return f"{config.dtype_a} on tensor cores needs sm{first} or later, not {target.arch}"
    if config.instruction not in shapes:
        return (
            f"{target.arch} has no {_shape(config.instruction)} instruction for "
            f"{config.dtype_a}; use {' or '.join(map(_shape, shapes))}"
        )
    return None


@rule
def types_go_together(config: Config, target: Target) -> str | None:
    """An instruction has one operand type and its own accumulators (arch/mma_sm*.h)."""
    if config.dtype_a != config.dtype_b:
        return f"A is {config.dtype_a} and B is {config.dtype_b}; give them one type"
    allowed = ("f32", "f16") if config.dtype_a == "f16" else (DTYPES[config.dtype_a].accumulator,)
    if config.dtype_acc not in allowed:
        return f"{config.dtype_a} accumulates in {' or '.join(allowed)}, not {config.dtype_acc}"
    if config.math == "3xtf32" and config.dtype_a != "f32":
        return f"3xTF32 splits f32 operands, not {config.dtype_a}; use math=plain"
    return None


@rule
def schedule_applies(config: Config, target: Target) -> str | None:
    """Only GemmUniversal has stream-K; an exchange is undone by a row-major store."""
    if config.problem != "gemm" and config.stream_k:
        return f"stream-K is for gemm, not {config.problem}"
    if (config.problem == "trmm" or config.layout_c == "col") and config.exchange:
        return "exchange is for a gemm or grouped kernel with a row-major output"
    return None


@rule
def triangle_is_masked_by_element(config: Config, target: Target) -> str | None:
    """cp.async moves 4 bytes at least (predicated_tile_access_iterator_triangular_matrix.h)."""
    if config.problem != "trmm":
        return None
    if DTYPES[config.dtype_a].size < 4:
        return (
            f"CUTLASS masks the triangle one element at a time, which needs elements of 4 bytes "
            f"or more; use tf32, f32 or f64, not {config.dtype_a}"
        )
    if config.align_a != 1:
        return f"the triangle is masked one element at a time; align_a is {config.align_a}, not 1"
    return None


@rule
def alignment_fits_a_vector(config: Config, target: Target) -> str | None:
    """A thread's vector is a whole number of accesses (predicated_tile_access_iterator.h)."""
    for key, dtype, align in (
        ("align_a", config.dtype_a, config.align_a),
        ("align_b", config.dtype_b, config.align_b),
    ):
        vector = 1 if dtype == "f64" else 16 // DTYPES[dtype].size
        if vector % align:
            return f"{key} is {align}; for {dtype} it must divide {vector}"
    widest = 32 // DTYPES[config.dtype_c].size  # the largest store in arch/memory.h
    if widest % config.align_c:
        return f"align_c is {config.align_c}; for {config.dtype_c} it must divide {widest}"
    return None


@rule
def warp_k_is_even_steps(config: Config, target: Target) -> str | None:
    """The main loop double-buffers fragments (gemm/threadblock/mma_base.h)."""
    if config.warp_k % (2 * config.instruction_k):
        return (
            f"warp_k is {config.warp_k}; it must be a multiple of {2 * config.instruction_k}, "
            f"which is two instructions"
        )
    return None


@rule
def warps_divide_tile(config: Config, target: Target) -> str | None:
    """Warp tiles cover the block's tile exactly (gemm/threadblock/default_mma_core_sm80.h)."""
    for side in "kmn":
        tile, warp = getattr(config, f"tile_{side}"), getattr(config, f"warp_{side}")
        if tile % warp:
            return f"tile_{side} {tile} is no multiple of warp_{side} {warp}"
    return None


@rule
def instructions_divide_warp(config: Config, target: Target) -> str | None:
    """Instructions cover the warp's tile exactly (gemm/warp/mma_tensor_op.h)."""
    for side in "mn":
        warp, step = getattr(config, f"warp_{side}"), getattr(config, f"instruction_{side}")
        if warp % step:
            return f"warp_{side} {warp} is no multiple of the instruction's {step}"
    return None


@rule
def doubles_are_not_sliced(config: Config, target: Target) -> str | None:
    """The 64-bit iterators cannot skip another warp's k (mma_tensor_op_tile_iterator_sm80.h)."""
    if config.dtype_a == "f64" and config.warp_k != config.tile_k:
        return f"f64 warps cannot share k; warp_k is {config.warp_k} and tile_k {config.tile_k}"
    return None


@rule
def doubles_need_two_warps(config: Config, target: Target) -> str | None:
    """The 64-bit iterators assert it (regular_tile_access_iterator_tensor_op_sm80.h)."""
    if config.dtype_a == "f64" and config.warps == 1:
        return "f64 needs 2 warps or more, and the tile has 1; use a smaller warp"
    return None


@rule
def rows_fit_a_line(config: Config, target: Target) -> str | None:
    """A tile's contiguous side is permuted by lines (layout/tensor_op_multiplicand_sm75.h)."""
    for operand in config.operands:
        line = LINE_BYTES // operand.size
        parts: tuple[int, ...]
        if operand.k_major:
            key, extent = "tile_k", config.tile_k
            parts = () if operand.size == 8 else (line // 4, line // 2, line)
            whole_lines = operand.size == 8
        else:
            key, extent = f"tile_{operand.along}", operand.tile
            parts = (line // 4, line // 2) if operand.size == 2 else ()
            whole_lines = True
        if extent not in parts and not (whole_lines and extent % line == 0):
            allowed = [*map(str, parts), *([f"a multiple of {line}"] if whole_lines else [])]
            return (
                f"{key} is {extent}, and is contiguous in {operand.name}; "
                f"it must be {' or '.join(allowed)}"
            )
    return None


@rule
def warps_find_their_fragments(config: Config, target: Target) -> str | None:
    """Warps load whole matrices, from offsets that keep the permutation.

    gemm/warp/mma_tensor_op_tile_iterator.h corrects a warp's offset for half a line, and for no
    smaller part. The others compile, and read the wrong columns.
    """
    for operand in config.operands:
        key, line = f"warp_{operand.along}", LINE_BYTES // operand.size
        step_bytes = config.instruction_k * operand.size
        if operand.size == 8:
            step = 16
        elif operand.k_major:  # ldmatrix loads four 8x16-byte matrices, or all that the warp has
            step = min(operand.warp, 8 * 64 // max(16, min(64, step_bytes)))
        else:
            step = 256 // config.instruction_k if operand.size == 2 else 8
        if not step or operand.warp % step:
            return f"{key} is {operand.warp}; {operand.name} is loaded in steps of {step}"
        shared = operand.warp < operand.tile and not operand.k_major and operand.size != 8
        if shared and operand.warp % line and operand.warp != line // 2:
            return (
                f"{key} is {operand.warp}, and is contiguous in {operand.name}; to share "
                f"tile_{operand.along} it must be {line // 2} or a multiple of {line}"
            )
    return None


@rule
def warps_share_copies(config: Config, target: Target) -> str | None:
    """Every warp copies an equal part of each operand (transform/pitch_linear_thread_map.h)."""
    for operand in config.operands:
        if gap := copy_gap(operand, config.tile_k, config.warps):
            return f"{operand.name} cannot be copied: {gap}"
    return None


@rule
def predicates_fit(config: Config, target: Target) -> str | None:
    """A thread keeps a bit for each of its accesses (predicated_tile_access_iterator.h)."""
    for operand in config.operands:
        width = min(operand.align, vector_elements(operand))
        accesses = operand.tile * config.tile_k // (config.threads * width)
        if accesses > 64:
            return (
                f"each thread makes {accesses} accesses to {operand.name}'s tile, and 64 is the "
                f"limit; use more warps, a smaller tile or a larger alignment"
            )
    return None


@rule
def warps_share_stores(config: Config, target: Target) -> str | None:
    """The epilogue stores 8 rows of each warp row at a time (output_tile_thread_map.h)."""
    _, warps_n, warps_k = config.warp_counts
    size = DTYPES[config.dtype_c].size
    if gap := store_gap(config.tile_n, warps_n * warps_k, config.align_c, size):
        return f"the output cannot be stored: {gap}"
    return None


@rule
def stages_suit_the_main_loop(config: Config, target: Target) -> str | None:
    """Two stages pass through registers; more use cp.async (gemm/threadblock/default_mma.h)."""
    least = 3 if config.dtype_a == "f64" else 2
    if config.stages < least:
        return f"{config.dtype_a} needs {least} stages or more, not {config.stages}"
    if not config.multistage:
        return None
    if target.capability < 80:
        return f"{config.stages} stages need cp.async, which {target.arch} lacks; use 2"
    for operand in config.operands:
        if operand.align * operand.size < 4:
            return (
                f"cp.async moves 4 bytes or more, and {operand.name} is aligned to "
                f"{operand.align * operand.size}; use 2 stages"
            )
    return None


@rule
def block_fits_a_multiprocessor(config: Config, target: Target) -> str | None:
    """CUTLASS sets no launch bounds, so a large block can want more registers than there are."""
    if config.threads > 1024:
        return f"needs {config.threads:,} threads; a block has 1,024 at most"
    if config.threads * min(config.registers, 255) > REGISTERS_PER_SM:
        return (
            f"{config.threads} threads of about {config.registers} registers exceed a "
            f"multiprocessor's {REGISTERS_PER_SM:,}; use 8 warps or fewer"
        )
    return None


@problem_rule
def keeps_precision(config: Config, problem: Problem) -> str | None:
    """Nothing may be rounded more coarsely than the problem's type implies."""
    if config.dtype_a == "f32" and not config.multistage:
        return "with 2 stages CUTLASS converts f32 to f16 (default_mma.h); use 3 or more"
    if config.split_k > 2 and not config.stream_k and config.dtype_c != config.dtype_acc:
        return (
            f"serial split-K would round to {config.dtype_c} {config.split_k} times; "
            f"use 2 slices, or stream-K, whose partial sums are {config.dtype_acc}"
        )
    return None


@problem_rule
def k_can_be_split(config: Config, problem: Problem) -> str | None:
    """GemmUniversal has one count for batches and slices (gemm/kernel/gemm_universal.h)."""
    if problem.batch > 1 and (config.split_k > 1 or config.stream_k):
        return f"a batch of {problem.batch} cannot also be split along k"
    if config.split_k > 1 and problem.k < 2 * config.split_k * config.tile_k:
        return f"k is {problem.k}, too short for {config.split_k} slices of two tiles"
    return None


@problem_rule
def grid_is_launchable(config: Config, problem: Problem) -> str | None:
    """Tiles along n and batches are a grid's y and z (threadblock_swizzle.h)."""
    if config.problem == "grouped" or config.stream_k:
        return None
    columns = problem.m if config.transposed else problem.n
    blocks = max(-(-columns // (config.tile_n * config.swizzle)), problem.batch)
    if blocks > GRID_LIMIT:
        return f"needs {blocks:,} blocks along one side of the grid; the limit is {GRID_LIMIT:,}"
    return None


RULES = (
    operator_class_is_supported,
    instruction_exists,
    types_go_together,
    schedule_applies,
    triangle_is_masked_by_element,
    alignment_fits_a_vector,
    warp_k_is_even_steps,
    warps_divide_tile,
    instructions_divide_warp,
    doubles_are_not_sliced,
    doubles_need_two_warps,
    rows_fit_a_line,
    warps_find_their_fragments,
    warps_share_copies,
    predicates_fit,
    warps_share_stores,
    stages_suit_the_main_loop,
    block_fits_a_multiprocessor,
    fits_shared_memory,
    keeps_precision,
    k_can_be_split,
    grid_is_launchable,
)
