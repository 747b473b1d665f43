"""Tune under rules of your own. Without a GPU, the best few are only ranked and compiled.

python examples/own_rule.py [OUT]
"""

import sys

import tiletune


@tiletune.rule
def two_blocks_fit(config, target):
    """Leave room for a second block, or for another stream's kernel."""
    if 2 * config.smem_bytes > target.smem_bytes:
        return f"two blocks need {2 * config.smem_bytes:,} of {target.smem_bytes:,} bytes"
    return None


@tiletune.problem_rule
def k_is_whole_steps(config, problem):
    """A rule that depends on the problem's sizes."""
    if problem.k % config.tile_k:
        return f"tile_k is {config.tile_k}, which does not divide k = {problem.k:,}"
    return None


result = tiletune.tune(
    tiletune.Problem.gemm(1024, 4096, 4128),
    arch="sm80",
    family="mma",  # the one whose configurations the rules read
    rules=[two_blocks_fit, k_is_whole_steps],
    trials=24,
    out=sys.argv[1] if len(sys.argv) > 1 else "tune-out/own-rule",
)
print(result.best[["kernel", "tile_m", "tile_n", "tile_k", "stages", "measured", "time_us"]])
