"""Relates the errors that CUTLASS's headers raise to our rules.

nvcc prints a user's aliases without their meanings, so an error alone often shows nothing else.
"""

import re

from tiletune.space.rules import Reason

_ERRORS = {
    "fits_shared_memory": "Stages set to value|Smem usage is too high|SMEM usage exceeded",
    "tile_m_suits_the_schedule": "Cooperative kernel (requires|must)|Tile_M must|TileShape_M\\.",
    "tile_n_suits_the_instruction": "Tile_N must be|Invalid TileShape_N",
    "epilogue_can_store": "C/D Should meet TMA|EPI_TILE_. must divide",
    "epilogue_can_fuse": "schedule doesn't support fusion",
    "copies_are_aligned": "meet TMA alignment",
    "types_have_an_instruction": "No eligible GMMA",
    "scheduler_suits_the_kernel": "support stream-K|specializing the tile scheduler",
    "schedule_suits_the_problem": "Only FP8 datatypes",
    "builder_exists": "Could not build a collective",
    "threads_share_copies": "iterations must be non-zero",
    "warp_k_is_even_steps": "two warp-level GEMM|iteration must be an even",
    "instructions_divide_warp": "divisible by operator shape",
    "instruction_exists": 'incomplete type "cutlass::arch::Mma<',
    "operator_is_defined": 'incomplete type "cutlass::gemm::device::DefaultGemmConfiguration<',
}
_REMEDIES = {  # where the error does not suggest one
    "fits_shared_memory": "Use a smaller tile, of which two stages or more fit",
    "threads_share_copies": "Use a larger tile, or fewer warps",
    "instruction_exists": "Use an instruction shape that exists for these types",
    "operator_is_defined": "These types have no defaults under this ArchTag; write every argument",
}


def explain(error: str) -> Reason | None:
    """Return the rule behind a compiler's error, or None."""
    for rule, pattern in _ERRORS.items():
        if re.search(pattern, error):
            said = re.sub(r'^error\W+|(?<=\w)<(?!\d).*|\.(?="$)', "", error)
            return Reason(rule, f"{said}. {_REMEDIES[rule]}" if rule in _REMEDIES else said)
    return None
