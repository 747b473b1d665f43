"""Which kernels CUTLASS has: the types, tags, instructions and stages that go together."""

from tiletune.space.elements import ELEMENTS, FP8, type_clash
from tiletune.space.families.cutlass2x.config import DP4A
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.families.cutlass2x.instructions import NEWEST, instructions
from tiletune.space.families.cutlass2x.tags import TagOnly
from tiletune.space.keys import spell_extents
from tiletune.space.rules import rule
from tiletune.space.target import Target, capability


@rule
def instruction_exists(config: Config, target: Target) -> str | None:
    """Each operator class multiplies a few types, in a few shapes (arch/mma_sm*.h, wmma_sm*.h)."""
    dtype = "f16" if config.rounds_to_f16 else config.dtype_a
    newest = NEWEST if isinstance(target, TagOnly) else target.capability
    shapes = instructions(config.core, dtype, newest)
    if not shapes:
        later = instructions("mma" if config.core == "volta" else config.core, dtype)
        if not later:
            return f"{config.op_class} has no kernel for {dtype}"
        first = min(later.values())
        arch = config.arch_tag if first <= target.capability else target.arch
        return f"{dtype} on tensor cores needs sm{first} or later, not {arch}"
    if config.instruction in shapes:
        return None
    given, allowed = spell_extents(config.instruction), " or ".join(map(spell_extents, shapes))
    if config.core == "simt":
        return f"SIMT needs instruction {allowed}, not {given}"
    if dtype == "f64" and config.instruction in ((16, 8, 8), (16, 8, 16)):
        return (
            f"the main loop cannot feed the {given} instruction for f64: it compiles, and gives "
            f"wrong numbers; use {allowed}"
        )
    where = f"{config.op_class} on {config.arch_tag if config.core == 'volta' else target.arch}"
    return f"{where} has no {given} instruction for {dtype}; use {allowed}"


@rule
def types_go_together(config: Config, target: Target) -> str | None:
    """An instruction has one operand type and its own accumulators (arch/mma_sm*.h)."""
    if clash := type_clash(config.dtype_a, config.dtype_b, config.dtype_acc, config.dtype_c):
        return clash
    if config.math == "3xtf32" and (config.dtype_a not in ("f32", "cf32") or config.core != "mma"):
        return (
            f"3xTF32 splits f32 operands for tensorop, not {config.dtype_a} for "
            f"{config.op_class}; use math=plain"
        )
    if config.math == "fast_accum" and config.dtype_a not in FP8:
        return f"fast accumulation is for fp8, not {config.dtype_a}; use math=plain"
    if config.conj and not (config.is_complex and config.problem == "trmm"):
        return f"conj is for a complex trmm, not for {config.problem} in {config.dtype_a}"
    return None


@rule
def tag_has_the_kernel(config: Config, target: Target) -> str | None:
    """Kernels are specialised by ArchTag (gemm/kernel/default_{gemm,gemm_complex,trmm}.h)."""
    tags: tuple[str, ...]
    if config.problem == "trmm":
        if config.op_class != "tensorop":
            return f"Trmm has only tensorop kernels, not {config.op_class}"
        what, tags = "Trmm", ("sm80", "sm90")
    elif config.is_complex:
        what = f"complex {config.op_class}"
        tags = ("sm50", "sm80") if config.core == "simt" else ("sm80", "sm90")
    elif config.op_class == "tensorop":
        what, tags = "tensorop", ("sm70", "sm75", "sm80", "sm89", "sm90")
    else:
        return None
    if config.arch_tag not in tags:
        return (
            f"CUTLASS has {what} kernels for the tags {', '.join(tags)}, and none for "
            f"{config.arch_tag}; a later GPU runs sm80's"
        )
    return None


@rule
def schedule_applies(config: Config, target: Target) -> str | None:
    """Only GemmUniversal has stream-K (gemm/kernel/default_gemm_universal.h).

    An exchange is undone by a row-major store of our own, which knows one thread map.
    """
    if config.problem != "gemm" and config.stream_k:
        return f"stream-K is for gemm, not {config.problem}"
    if (config.core == "wmma" or config.is_complex) and config.stream_k:
        return "stream-K is not for wmma or complex kernels"
    if (config.problem == "trmm" or config.layout_c == "col") and config.exchange:
        return "exchange is for a gemm or grouped kernel with a row-major output"
    if config.core != "mma" and config.exchange:
        return "exchange is for tensorop kernels of sm75 and later"
    return None


@rule
def triangle_is_masked_by_element(config: Config, target: Target) -> str | None:
    """cp.async moves 4 bytes at least (predicated_tile_access_iterator_triangular_matrix.h)."""
    if config.problem != "trmm" or config.is_complex:
        return None
    if ELEMENTS[config.dtype_a].size < 4:
        return (
            f"CUTLASS masks the triangle one element at a time, which needs elements of 4 bytes "
            f"or more; use tf32, f32 or f64, not {config.dtype_a}"
        )
    if config.align_a != 1:
        return f"the triangle is masked one element at a time; align_a is {config.align_a}, not 1"
    return None


@rule
def bytes_are_k_major(config: Config, target: Target) -> str | None:
    """ldmatrix transposes only 16-bit elements (gemm/warp/mma_tensor_op_tile_iterator.h)."""
    if config.core != "mma" or ELEMENTS[config.dtype_a].size > 1:
        return None
    for key, needed in (("layout_a", "row"), ("layout_b", "col")):
        if getattr(config, key) != needed:
            return f"8-bit operands must be contiguous along k; {key} must be {needed}"
    return None


@rule
def alignment_fits_a_vector(config: Config, target: Target) -> str | None:
    """A thread's vector is a whole number of accesses (predicated_tile_access_iterator.h)."""
    if config.is_complex:
        return None
    for key, dtype, align in (
        ("align_a", config.dtype_a, config.align_a),
        ("align_b", config.dtype_b, config.align_b),
    ):
        if config.core == "simt":
            if align != 1 and config.instruction != DP4A:
                return f"{key} is {align}; SIMT copies one element at a time, so it must be 1"
        elif (vector := ELEMENTS[dtype].vector) % align:
            return f"{key} is {align}; for {dtype} it must divide {vector}"
    return None


@rule
def stages_suit_the_main_loop(config: Config, target: Target) -> str | None:
    """Two stages pass through registers; more use cp.async (gemm/threadblock/default_mma.h).

    gemm/kernel/default_gemm.h has the second kind for the tags of sm80 and later, and for SIMT
    only under Sm80 itself.
    """
    stages = config.stages
    if config.core == "wmma":
        return f"wmma has 1 or 2 stages, not {stages}" if stages > 2 else None
    least = 3 if config.dtype_a == "f64" and config.core == "mma" else 2
    if stages < least:
        return f"{config.dtype_a} {config.op_class} needs {least} stages or more, not {stages}"
    if not config.multistage:
        return None
    if stages > 2 and capability(config.arch_tag) < 80:
        return f"{stages} stages need cp.async, which {config.arch_tag} lacks; use 2"
    if target.capability < 80 and not isinstance(target, TagOnly):
        return f"this main loop needs cp.async, which {target.arch} lacks"
    if stages > 2 and config.core == "simt" and config.arch_tag != "sm80":
        return f"SIMT has {stages} stages only with the tag sm80, not {config.arch_tag}; use 2"
    if config.instruction == DP4A:
        return f"the 1x1x4 instruction has 2 stages, not {stages}"
    for operand in config.operands:
        if operand.align * operand.size < 4:
            return (
                f"cp.async moves 4 bytes or more, and {operand.name} is aligned to "
                f"{operand.align * operand.size}; use 2 stages"
            )
    return None


@rule
def split_operands_stay_f32(config: Config, target: Target) -> str | None:
    """The 2-stage loop ignores the operator, and rounds f32 to f16 (default_mma.h)."""
    if config.math == "3xtf32" and config.rounds_to_f16:
        return "with 2 stages CUTLASS converts f32 to f16 and ignores 3xTF32; use 3 or more"
    return None
