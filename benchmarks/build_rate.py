"""Measures how many kernels of a family are built in a minute, from an empty cache, without a GPU.

python benchmarks/build_rate.py [--family cutlass3x] [--arch sm90] [--kernels N]

The kernels are those that a run would build first for Llama-3-8B's output projection, at few, some
and many tokens: each problem's best-ranked, interleaved. By default they fill a file per core.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

from tiletune import Problem
from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import find_toolchain
from tiletune.space.config import Config
from tiletune.space.families import find_family, legal_spaces
from tiletune.space.ranking import rank
from tiletune.space.target import Target, find_target

TOKENS = (16, 328, 4096)


def first_kernels(family: str, target: Target, count: int) -> list[Config]:
    dtype = "e4m3" if target.arch == "sm120" else "bf16"
    rankings = [
        rank(
            legal_spaces(Problem.gemm(m, 4096, 4096, dtype=dtype), target, [family]), target.typical
        )
        for m in TOKENS
    ]
    interleaved = (each.config for row in zip(*rankings, strict=False) for each in row)
    return list({config.kernel_name: config for config in interleaved}.values())[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", default="cutlass3x")
    parser.add_argument("--arch", default="sm90")
    parser.add_argument("--kernels", type=int)
    options = parser.parse_args()
    target = find_target(options.arch)
    with (
        tempfile.TemporaryDirectory() as cache,
        Builder(find_toolchain(target.capability), Cache(Path(cache))) as builder,
    ):
        count = options.kernels or builder.jobs * find_family(options.family).kernels_per_file
        configs = first_kernels(options.family, target, count)
        started = time.monotonic()
        for future in builder.submit(configs, target.capability):
            future.result()
        elapsed_s, counts = time.monotonic() - started, builder.counts()
    peak_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    tiles = len({(vars(config)["tile_m"], vars(config)["tile_n"]) for config in configs})
    print(
        f"built {counts.built} {options.family} kernels of {tiles} tile shapes ({counts.failed} "
        f"failed) in {elapsed_s:.1f} s on {builder.jobs} cores: "
        f"{60 * counts.built / elapsed_s:.0f} a minute. A compiler took up to {peak_gib:.1f} GiB"
    )


if __name__ == "__main__":
    main()
