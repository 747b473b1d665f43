"""What a CUTLASS 2.x kernel needs. Each rule names the header that it was read from."""

from tiletune.space.families.cutlass2x.rules import (
    copies,
    epilogue,
    kinds,
    operators,
    problems,
    resources,
    warps,
)
from tiletune.space.rules import sizes_are_aligned

RULES = (
    kinds.tag_has_the_kernel,
    kinds.instruction_exists,
    kinds.types_go_together,
    kinds.schedule_applies,
    kinds.triangle_is_masked_by_element,
    kinds.bytes_are_k_major,
    kinds.alignment_fits_a_vector,
    kinds.stages_suit_the_main_loop,
    kinds.split_operands_stay_f32,
    epilogue.output_vector_exists,
    epilogue.scales_meet_whole_sums,
    warps.warp_k_is_even_steps,
    warps.warps_divide_tile,
    warps.instructions_divide_warp,
    warps.k_is_sliced_by_narrow_types,
    warps.wide_types_need_two_warps,
    warps.rows_fit_a_line,
    warps.warps_find_their_fragments,
    warps.wmma_fragments_are_aligned,
    warps.lanes_divide_warp,
    warps.padding_keeps_loads_aligned,
    copies.warps_share_copies,
    copies.copies_keep_the_permutation,
    copies.threads_share_copies,
    copies.unit_diagonal_has_narrow_warps,
    copies.predicates_fit,
    epilogue.warps_share_stores,
    epilogue.volta_warps_are_short,
    epilogue.byte_outputs_keep_their_order,
    epilogue.half_outputs_keep_their_order,
    resources.block_fits_a_multiprocessor,
    resources.fits_shared_memory,
    problems.rows_are_aligned,
    problems.keeps_precision,
    problems.k_can_be_split,
    problems.grid_is_launchable,
)

# What `tune check` and `tune emit` add.
WRITTEN_RULES = (
    *(rule for rule in RULES if not rule.needs_problem),
    operators.operator_is_defined,
    operators.epilogue_has_the_kernels_types,
    sizes_are_aligned,
)
