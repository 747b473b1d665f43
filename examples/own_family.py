"""Tune a kernel of your own: a plain f32 GEMM, whose template is own_family.cu.j2.

python examples/own_family.py [OUT]
"""

import math
import sys
from pathlib import Path

import tiletune


@tiletune.rule
def block_can_launch(config, target):
    threads = (config.tile // config.patch) ** 2
    if not 32 <= threads <= 1024:
        return f"a block would have {threads:,} threads; it needs 32 to 1,024"
    return None


@tiletune.problem_rule
def is_a_plain_product(config, problem):
    if (problem.kind, problem.dtype, problem.layout) != ("gemm", "f32", "rc"):
        return f"the kernel is an f32 gemm with layout rc, and the problem is {problem}"
    if problem.batch > 1 or problem.bias or problem.beta:
        return "the kernel has no batch, bias or beta"
    return None


def cost(config, problem):
    """Tiles that overhang the edges waste work, and small patches read shared memory more."""
    covered = math.prod(math.ceil(side / config.tile) for side in (problem.m, problem.n))
    return covered * config.tile**2 / (problem.m * problem.n) * (4 + 16 / config.patch)


tiletune.add_family(
    "patches",
    Path(__file__).with_name("own_family.cu.j2"),
    axes={"tile": [32, 64, 128], "patch": [2, 4, 8], "depth": [8, 16]},
    launch_axes={"columns_first": [0, 1]},
    rules=[block_can_launch, is_a_plain_product],
    cost=cost,
)
result = tiletune.tune(
    tiletune.Problem.gemm(1000, 1100, 1200, dtype="f32"),
    family="patches",
    trials=16,
    out=sys.argv[1] if len(sys.argv) > 1 else "tune-out/own-family",
)
print(result.best[["kernel", "tile", "patch", "depth", "columns_first", "measured", "time_us"]])
