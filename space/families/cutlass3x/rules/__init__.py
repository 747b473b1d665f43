"""What a CUTLASS 3.x kernel needs. Headers without a folder are in gemm/collective/builders."""

from tiletune.space.families.cutlass3x.rules import kinds, names, problems, stores, swizzles, tiles
from tiletune.space.rules import fits_shared_memory, rule, sizes_are_aligned

_OF_KERNELS = (
    kinds.builder_exists,
    kinds.target_runs_the_tag,
    kinds.types_have_an_instruction,
    kinds.schedule_exists,
    kinds.layouts_suit_the_main_loop,
    kinds.copies_are_aligned,
    kinds.scheduler_suits_the_kernel,
    tiles.tile_m_suits_the_schedule,
    tiles.tile_n_suits_the_instruction,
    tiles.tile_k_is_whole_instructions,
    tiles.register_loop_has_four_steps,
    tiles.transposed_tiles_are_whole_lines,
    tiles.threads_share_copies,
    tiles.cluster_can_launch,
    tiles.multicast_slices_are_aligned,
    tiles.pipeline_has_two_stages,
    tiles.register_loop_counts_its_stages,
    swizzles.stages_keep_the_swizzle,
    swizzles.swapped_tiles_take_each_others_layouts,
    stores.epilogue_can_store,
    stores.epilogue_can_fuse,
    fits_shared_memory,
)

RULES = (
    *_OF_KERNELS,
    problems.precision_is_kept,
    problems.rows_are_aligned,
    problems.grid_can_launch,
    problems.launch_suits_the_scheduler,
)
# For a configuration that a user wrote, which comes with no problem.
WRITTEN_RULES = (
    kinds.tensor_cores_are_used,
    *_OF_KERNELS,
    names.schedule_suits_the_problem,
    names.epilogue_suits_the_schedule,
    names.stages_leave_room_for_the_epilogue,
    rule(problems.launch_suits_the_scheduler.check),
    sizes_are_aligned,
)
