"""What a whole expert layer needs, beyond what each of its two products does."""

from functools import lru_cache

from tiletune.space.dtypes import DTYPES
from tiletune.space.families.moe.config import ROWS_OF_A_SCALE, WIDTH_STEP
from tiletune.space.families.moe.config import MoeConfig as Config
from tiletune.space.families.wgmma.config import MOST_SUMMED_SLOTS, WgmmaConfig
from tiletune.space.families.wgmma.rules import RULES as PRODUCT_RULES
from tiletune.space.families.wgmma.rules import needs_hopper
from tiletune.space.problem import Problem
from tiletune.space.rules import broken_rules, problem_rule, rule
from tiletune.space.target import Target

MOST_EXPERTS = 1023  # the routing kernel has a thread for each, and one for foreign ids
MOST_SLOTS = 1 << 24  # so that a count of their blocks of scales fits 32 bits
MOST_UNSORTED_SLOTS = 32


@lru_cache(maxsize=8192)
def _first_broken(product: WgmmaConfig, target: Target) -> str | None:
    return next((reason.message for reason in broken_rules(PRODUCT_RULES, product, target)), None)


@rule
def tiles_hold_whole_blocks(config: Config, target: Target) -> str | None:
    """An epilogue can quantize only if a tile, or a pair of them, has all that a scale covers."""
    if not config.fused_quantize:
        return None
    if not config.block_scales:
        return "fused_quantize needs block scales"
    if config.up_tile_m not in (ROWS_OF_A_SCALE // 2, ROWS_OF_A_SCALE):
        return f"up_tile_m is {config.up_tile_m}; with fused_quantize it must be 128 or 256"
    return None


@rule
def a_block_has_one_slot(config: Config, target: Target) -> str | None:
    """With `fused_combine` a block has one tile of one slot, and its cluster the token's others."""
    if config.fused_combine and (config.cluster_m > 1 or config.down_schedule == "pingpong"):
        return "fused_combine goes without cluster_m and without a pingpong down_schedule"
    return None


@rule
def up_product_is_legal(config: Config, target: Target) -> str | None:
    """The gate and up product obeys the rules of `wgmma`."""
    if config.gather and config.up_schedule == "triple":
        return "three consumers leave a gathering producer too few registers"
    return _first_broken(config.up, target)


@rule
def down_product_is_legal(config: Config, target: Target) -> str | None:
    """The down product obeys the rules of `wgmma`."""
    return _first_broken(config.down, target)


@problem_rule
def rows_are_whole_vectors(config: Config, problem: Problem) -> str | None:
    """Every kernel of the layer moves 16 bytes at a time."""
    step = 16 // DTYPES[config.dtype].size
    if problem.n % step or problem.k % step:
        return f"the hidden size is {problem.k} and the width {problem.n}; use multiples of {step}"
    return None


@problem_rule
def up_rows_share_their_scales(config: Config, problem: Problem) -> str | None:
    """Each 32 rows of the up weights must lie within one block of scales."""
    if config.block_scales and problem.n % 32:
        return f"the width is {problem.n}; with block scales it must be a multiple of 32"
    return None


@problem_rule
def experts_can_be_sorted(config: Config, problem: Problem) -> str | None:
    """One block of threads holds all the experts' counts, and rows are counted in 32 bits."""
    if (problem.groups or 1) > MOST_EXPERTS:
        return f"there are {problem.groups:,} experts; the routing kernel sorts {MOST_EXPERTS:,}"
    if problem.m * problem.fusion.top_k > MOST_SLOTS:
        return f"tokens times top_k must be {MOST_SLOTS:,} at most"
    return None


@problem_rule
def only_few_slots_go_unsorted(config: Config, problem: Problem) -> str | None:
    """Unsorted, each slot reads its expert's weights anew, so the time grows with the slots."""
    slots = problem.m * problem.fusion.top_k
    if not config.sort and slots > MOST_UNSORTED_SLOTS:
        return f"tokens times top_k is {slots:,}; sort=0 is for {MOST_UNSORTED_SLOTS} at most"
    return None


@problem_rule
def only_few_slots_are_combined(config: Config, problem: Problem) -> str | None:
    """`fused_combine` does not sort, and needs a block of one cluster for each slot of a token."""
    if not config.fused_combine:
        return None
    if (slots := problem.m * problem.fusion.top_k) > MOST_UNSORTED_SLOTS:
        return f"tokens times top_k is {slots:,}; fused_combine takes {MOST_UNSORTED_SLOTS} at most"
    if problem.fusion.top_k > MOST_SUMMED_SLOTS:
        return f"top_k is {problem.fusion.top_k}; fused_combine adds {MOST_SUMMED_SLOTS} at most"
    return None


@problem_rule
def combining_has_no_idle_choices(config: Config, problem: Problem) -> str | None:
    """A search should not meet one kernel under two names: each tile holds a single token."""
    if config.fused_combine and (config.tile_n > WIDTH_STEP or config.staged_store):
        return f"fused_combine has no use for staged_store, or for a tile_n over {WIDTH_STEP}"
    return None


RULES = (
    needs_hopper,
    tiles_hold_whole_blocks,
    a_block_has_one_slot,
    up_product_is_legal,
    down_product_is_legal,
    rows_are_whole_vectors,
    up_rows_share_their_scales,
    experts_can_be_sorted,
    only_few_slots_go_unsorted,
    only_few_slots_are_combined,
    combining_has_no_idle_choices,
)
