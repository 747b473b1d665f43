"""Add a rule in Python, and see what it removes from a space."""

from tiletune import Problem
from tiletune.space.families import legal_spaces
from tiletune.space.rules import rule
from tiletune.space.target import find_target
from tiletune.space.user_space import UserSpace


@rule
def two_blocks_fit(config, target):
    """Leave room for a second block, or for another stream's kernel."""
    if 2 * config.smem_bytes > target.smem_bytes:
        return f"two blocks need {2 * config.smem_bytes:,} of {target.smem_bytes:,} bytes"
    return None


mine = UserSpace(axes={"stages": (3, 4)}, rules=(two_blocks_fit,))
(space,) = legal_spaces(Problem.gemm(1024, 4096, 4096), find_target("sm80"), user=mine)
removed = space.pruning.counts["two_blocks_fit"]
print(f"{len(space.kernels):,} kernels are left; two_blocks_fit removed {removed:,}")
