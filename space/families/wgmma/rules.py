"""What a `wgmma` kernel needs, from the PTX ISA and from how its parts fit together."""

from tiletune.space.dtypes import DTYPES
from tiletune.space.families.packed_stages import scales_are_whole_copies
from tiletune.space.families.wgmma.config import MOST_STAGES
from tiletune.space.families.wgmma.config import WgmmaConfig as Config
from tiletune.space.problem import Problem
from tiletune.space.rules import (
    every_split_has_work,
    fits_shared_memory,
    groups_are_experts,
    problem_rule,
    rule,
)
from tiletune.space.target import Target
from tiletune.space.workload import alignments

MOST_WIDTHS = 16  # tensor maps among the kernel's parameters


@rule
def needs_hopper(config: Config, target: Target) -> str | None:
    """wgmma exists on sm_90a alone: neither older nor newer GPUs have it."""
    if target.arch != "sm90":
        return f"wgmma is sm90's instruction, and the target is {target.arch}; choose arch sm90"
    if target.timed_on not in (None, 90):
        return f"wgmma is sm90's instruction, and this GPU is sm{target.timed_on}"
    return None


@rule
def type_is_served(config: Config, target: Target) -> str | None:
    """wgmma truncates to tf32, which doubles the error; only 3xTF32 rounds beforehand."""
    served = {
        "gemm": ("f16", "bf16", "e4m3", "e5m2", "f32", "f64"),
        "grouped": ("f16", "bf16", "e4m3", "e5m2"),
        "trmm": ("f16", "bf16", "f32", "f64"),
    }[config.problem]
    if config.dtype not in served:
        return f"serves {config.problem} in {', '.join(served)}, not in {config.dtype}"
    return None


@rule
def fp8_is_k_major(config: Config, target: Target) -> str | None:
    """wgmma transposes only 16-bit operands."""
    if config.size == 1 and (config.layout_a, config.layout_b) != ("row", "col"):
        return f"{config.dtype} needs k contiguous in both operands, which is layout rc"
    return None


@rule
def block_scales_stand_alone(config: Config, target: Target) -> str | None:
    """They are applied as each 128 of k is added to the f32 total."""
    if config.block_scales and (config.dtype != "e4m3" or config.fast_accum or config.has_scales):
        return "block_scales goes with e4m3, and without fast_accum and has_scales"
    return None


@rule
def codes_pass_through_registers(config: Config, target: Target) -> str | None:
    """Only the m side can come from registers. Its rows of codes are one line of TMA's each."""
    if not config.weight_format:
        return None
    if config.size != 2 or config.problem == "trmm" or config.k_major != (True, True):
        return "4-bit weights are for gemm and experts in bf16 or f16, with layout rc"
    if config.weight_format == "mxfp4" and config.dtype == "f16":
        return "f16 lacks the range of mxfp4's scales; the family mma serves them"
    if not config.exchange:
        return "4-bit weights need exchange"
    if config.cluster_n > 1:
        return "4-bit weights are not multicast; use cluster_n=1"
    if config.tile_k not in (64, 128, 256):
        return f"tile_k is {config.tile_k}; with 4-bit weights it must be 64, 128 or 256"
    return None


@rule
def triangle_is_on_the_m_side(config: Config, target: Target) -> str | None:
    """There each consumer can mask its own rows, and a cluster's tiles end at the same k."""
    if config.problem != "trmm":
        return None
    if config.exchange != (config.side == "right"):
        return f"a triangle on the {config.side} needs exchange={config.side == 'right'}"
    if config.cluster_m > 1:
        return f"tiles along the triangle end at different k; cluster_m is {config.cluster_m}"
    return None


@rule
def consumers_share_the_rows(config: Config, target: Target) -> str | None:
    """An instruction takes 64 rows, and ping-pong is a game for two."""
    if config.consumers > 3 or (config.pingpong and config.consumers != 2):
        allowed = "2 in ping-pong" if config.pingpong else "1, 2 or 3"
        return f"consumers is {config.consumers}; it must be {allowed}"
    rows = 64 if config.pingpong else 64 * config.consumers
    if config.tile_m % rows or config.tile_m > 256:
        return f"tile_m is {config.tile_m}; it must be a multiple of {rows}, and 256 at most"
    return None


@rule
def width_is_an_instruction(config: Config, target: Target) -> str | None:
    """wgmma's n runs to 256 in steps of 8; an operand that is not k-major comes in whole lines."""
    step = 8 if config.k_major[1] or config.dtype == "f32" else config.line
    if config.tile_n % step or config.tile_n > 256:
        return f"tile_n is {config.tile_n}; it must be a multiple of {step}, and 256 at most"
    return None


@rule
def tile_k_is_whole_lines(config: Config, target: Target) -> str | None:
    """A stage is made of swizzled lines of 128 bytes, and a box has 256 of them at most."""
    if config.tile_k % config.line or config.tile_k > 4 * config.line:
        return f"tile_k is {config.tile_k}; it must be 1 to 4 times {config.line}"
    return None


@rule
def sums_fit_in_registers(config: Config, target: Target) -> str | None:
    """A spilled sum would make ptxas serialise every wgmma."""
    if config.consumers <= 3 and config.registers > config.register_limit:
        return (
            f"a consumer thread needs about {config.registers} registers and has "
            f"{config.register_limit}; use a smaller tile"
        )
    n, most = config.tile_n, 192 if config.weight_format else 200  # widened codes take four more
    if config.consumers == 3 and n > most:  # ptxas checks it before setmaxnreg
        return f"with 3 consumers one instruction has 128 registers; tile_n {n} > {most}"
    return None


@rule
def cluster_has_one_use(config: Config, target: Target) -> str | None:
    """A cluster shares operands among up to four blocks, or splits k among up to eight."""
    if config.sharers not in (1, 2, 4):
        return f"the cluster is {config.cluster_m}x{config.cluster_n}; use 1, 2 or 4 blocks"
    if config.tile_n % (8 * config.cluster_m):
        return (
            f"{config.cluster_m} blocks each load a share of tile_n {config.tile_n}, which must "
            f"then be a multiple of {8 * config.cluster_m}"
        )
    if config.tile_k % (8 * config.sharers) and not all(config.k_major):
        return f"{config.sharers} blocks cannot share tile_k {config.tile_k} in groups of 8"
    if config.split_k > 1 and config.sharers > 1:
        return f"a cluster that splits k {config.split_k} ways cannot also multicast"
    return None


@rule
def split_k_applies(config: Config, target: Target) -> str | None:
    """The blocks of a split own one tile, and exchange f32 sums through shared memory."""
    if config.split_k == 1:
        return None
    if config.problem != "gemm" or config.dtype == "f64" or config.split_k > 8:
        return f"split_k is {config.split_k}; only a gemm with f32 sums splits, 8 ways at most"
    if config.pingpong or config.staged_store:
        return (
            "a split leaves each block scattered columns of one tile: no pingpong or staged_store"
        )
    if config.partials_bytes > config.stage_count * config.stage_bytes:
        return f"the partial sums need {config.partials_bytes:,} bytes; use more stages"
    return None


@rule
def widths_follow_the_tokens(config: Config, target: Target) -> str | None:
    """A tile narrows to an expert's rows only where they are on the instruction's n side."""
    if not config.width_step:
        return None
    if config.problem != "grouped" or not config.exchange or config.layout_a != "row":
        return "width_step is for grouped kernels with exchange and a row-major A"
    if config.cluster_n > 1:
        return "blocks that share weights would need the same width; use cluster_n=1"
    step, count = 8 * config.cluster_m, config.tile_n / config.width_step
    if config.width_step % step or count % 1 or not 2 <= count <= MOST_WIDTHS:
        return (
            f"width_step is {config.width_step}; it must be a multiple of {step} that divides "
            f"tile_n {config.tile_n} into 2 to {MOST_WIDTHS} parts"
        )
    return None


@rule
def staged_store_is_16_bit(config: Config, target: Target) -> str | None:
    """stmatrix moves 16-bit elements."""
    if DTYPES[config.output].size != 2 and config.staged_store:
        return f"a staged store needs a 16-bit output, not {config.output}"
    return None


@rule
def stages_form_a_ring(config: Config, target: Target) -> str | None:
    """A stage is released one step late, and the barriers have a fixed space."""
    if config.stages and not 2 <= config.stages <= MOST_STAGES:
        return f"stages is {config.stages}; use 2 to {MOST_STAGES}, or 0 for as many as fit"
    return None


@problem_rule
def tma_can_address(config: Config, problem: Problem) -> str | None:
    """Every row that TMA reads or writes starts at a multiple of 16 bytes."""
    left, right, output = alignments(problem)
    right = left if config.weight_format else right  # a row of codes is whole runs of 16 bytes
    first, second = (right, left) if config.exchange else (left, right)
    narrowest = first if config.dtype == "f32" else min(first, second)  # f32 copies the other
    if narrowest * config.size < 16:
        return f"an operand's rows are aligned to {narrowest * config.size} bytes; TMA needs 16"
    if config.staged_store and output < 8:
        return f"D's rows are aligned to {2 * output} bytes; a staged store needs 16"
    return None


@problem_rule
def stages_differ_from_automatic(config: Config, problem: Problem) -> str | None:
    """A search should not meet one kernel under two names."""
    if config.stages == config.most_stages:
        return f"{config.stages} stages are as many as fit, which stages=0 already gives"
    return None


RULES = (
    needs_hopper,
    type_is_served,
    fp8_is_k_major,
    block_scales_stand_alone,
    codes_pass_through_registers,
    triangle_is_on_the_m_side,
    consumers_share_the_rows,
    width_is_an_instruction,
    tile_k_is_whole_lines,
    sums_fit_in_registers,
    cluster_has_one_use,
    split_k_applies,
    widths_follow_the_tokens,
    staged_store_is_16_bit,
    stages_form_a_ring,
    fits_shared_memory,
    groups_are_experts,
    tma_can_address,
    scales_are_whole_copies,
    every_split_has_work,
    stages_differ_from_automatic,
)
