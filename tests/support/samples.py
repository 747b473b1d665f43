"""Awkward problems, and seeded samples of the legal configurations for them."""

import itertools
import random
from dataclasses import replace

from tiletune import Problem
from tiletune.space.enumeration import enumerate_space
from tiletune.space.families import FAMILIES, parse_config
from tiletune.space.weight_formats import WEIGHT_FORMATS

TYPES = ("f16", "bf16", "tf32", "f32", "f64")
SHORT_TILES = Problem.experts(
    9000, 2568, 56, 70
)  # one step each, so the producer is furthest ahead


def awkward_problems():
    """No size is a multiple of a tile; some are multiples of nothing at all."""
    for dtype, layout in itertools.product(TYPES, ("rc", "rr", "cr", "cc")):
        yield Problem.gemm(328, 264, 1096, dtype=dtype, layout=layout)
    for dtype, layout in zip(TYPES, ("rc", "rrc", "cr", "ccc", "rr"), strict=True):
        yield Problem.gemm(131, 67, 259, dtype=dtype, layout=layout, alpha=-0.5, beta=1.5)
    yield Problem.gemm(1, 1, 1)
    yield Problem.gemm(7, 1030, 4100, bias=True)
    yield Problem.gemm(16, 520, 2056, dtype="f16", bias=True, alpha=2)
    yield Problem.gemm(72, 136, 520, bias=True, beta=0.5)
    yield Problem.gemm(33, 40, 72, dtype="tf32", batch=5, bias=True, beta=2)
    yield Problem.gemm(50, 70, 90, dtype="f64", layout="rr", batch=3, bias=True)

    yield Problem.experts(40, 264, 264, 64)  # most experts are empty, and n = k
    yield Problem.experts(700, 264, 264, 5, layout="rr", dtype="f16")
    yield Problem.experts(333, 77, 131, 33, alpha=0.25, beta=1)
    yield Problem.experts(200, 72, 136, 4, layout="cr", dtype="tf32")
    yield Problem.experts(200, 72, 136, 4, dtype="f64")
    yield Problem.grouped([(100, 264, 72), (0, 8, 8), (1, 8, 1032), (513, 136, 200)])
    yield Problem.grouped([(31, 17, 5), (64, 129, 257)], dtype="f32", layout="crc", beta=-1)

    for scales, fast_accum in itertools.product(("row", "tensor"), (False, True)):
        fp8 = {"dtype": "e4m3", "scales": scales, "fast_accum": fast_accum}
        yield Problem.gemm(77, 272, 1104, bias=fast_accum, **fp8)
        yield Problem.experts(900, 272, 528, 40, **fp8)
    for scales in ("block", "row_tensor", "tensor_row"):
        yield Problem.gemm(77, 400, 1104, dtype="e4m3", scales=scales, bias=True, out_dtype="f16")
        yield Problem.experts(900, 400, 528, 40, dtype="e4m3", scales=scales)
    yield Problem.gemm(332, 2112, 1024, dtype="e4m3", scales="block")
    yield Problem.gemm(77, 272, 1104, dtype="e5m2")
    yield Problem.gemm(1, 333, 1096)
    yield Problem.gemm(3000, 2568, 200, batch=2)  # many tiles for each block
    yield Problem.experts(5000, 1288, 328, 70, beta=0.5)
    yield Problem.trmm(2200, 2440, dtype="bf16")
    yield Problem.trmm(2200, 2440, dtype="f64", side="right")

    rng = random.Random(0)
    triangles = itertools.product(("left", "right"), ("lower", "upper"), ("nonunit", "unit"))
    for (side, fill, diag), dtype in itertools.product(triangles, TYPES):
        yield Problem.trmm(
            *rng.choice([(328, 264), (131, 259)] if dtype in TYPES[2:] else [(328, 264)]),
            dtype=dtype,
            side=side,
            fill=fill,
            diag=diag,
            trans=rng.random() < 0.5,
            layout="".join(rng.choices("rc", k=3)),
            alpha=rng.choice([1, -1.5]),
        )

    yield Problem.gemm(328, 264, 1104, dtype="s8")
    yield Problem.gemm(131, 67, 259, dtype="s8", layout="rr", alpha=-2, beta=3, bias=True)
    yield Problem.experts(333, 72, 144, 9, dtype="s8")
    for dtype in ("cf32", "cf64"):
        yield Problem.gemm(131, 67, 259, dtype=dtype, layout="crc", alpha=-0.5, beta=1.5)
        yield Problem.gemm(33, 40, 72, dtype=dtype, batch=3, bias=True)
        yield Problem.experts(200, 77, 131, 4, dtype=dtype)
        for options in (
            {"layout": "ccc", "trans": True, "conj": True},
            {"side": "right", "fill": "upper", "diag": "unit", "conj": True},
            {"layout": "rc", "side": "right", "trans": True, "alpha": -1.5},
        ):
            yield Problem.trmm(131, 259, dtype=dtype, **options)


def running_ahead():
    """Block-scaled kernels whose loop runs ahead: each structure, with its problem."""
    block = {"dtype": "e4m3", "scales": "block"}
    dense = Problem.gemm(150, 328, 272, alpha=-0.5, bias=True, **block)
    experts = Problem.experts(330, 72, 272, 3, **block)
    one_step = Problem.experts(200, 264, 112, 9, **block)
    structures = [
        (dense, {"tile": "128x256x128", "stages": 2}),
        (experts, {"tile": "256x32x128", "stages": 2}),
        (one_step, {"tile": "128x256x128", "persistent": 2, "staged_store": True}),
        (one_step, {"tile": "192x64x128", "consumers": 1, "persistent": 2, "cluster_n": 2}),
        (dense, {"tile": "128x128x128", "cluster_m": 2, "staged_store": True, "persistent": 0}),
    ]
    for problem, keys in structures:
        yield problem, _configured("wgmma", problem, **keys)


def awkward_layers():
    yield Problem.moe(5, 272, 208, 7, 3)
    yield Problem.moe(301, 272, 208, 7, 3, dtype="f16", activation="swiglu_oai", bias=True)
    yield Problem.moe(5, 400, 224, 40, 9, dtype="e4m3", scales="row", activation="gelu")
    yield Problem.moe(301, 400, 224, 7, 3, dtype="e4m3", scales="block")


def fused_layers():
    """Layers with a step in a product's epilogue: each structure, with its problem.

    The width ends inside a block of scales, so that a pair's second tile lies beyond it.
    """
    block = {"dtype": "e4m3", "scales": "block"}
    many = Problem.moe(85, 144, 288, 3, 2, **block)
    biased = Problem.moe(9, 144, 224, 4, 3, **block, activation="swiglu_oai", bias=True)
    quantizing = [
        (many, 112, 256, "cooperative", {}),
        (many, 96, 128, "cooperative", {"gather": False}),
        (many, 16, 128, "pingpong", {}),
        (many, 32, 256, "pingpong", {"gather": False, "cluster_m": 2}),
        (biased, 16, 128, "single", {"sort": 0}),
        (replace(biased, out_dtype="f16"), 8, 256, "single", {}),
    ]
    for problem, tile_n, tile_m, schedule, keys in quantizing:
        keys |= {"tile_n": tile_n, "up_tile_m": tile_m, "up_schedule": schedule}
        yield problem, _configured("moe", problem, fused_quantize=True, **keys)
    combining = [
        (Problem.moe(2, 272, 72, 9, 8), 128, "cooperative", {}),
        (Problem.moe(3, 200, 72, 2, 3, dtype="f16", bias=True), 192, "triple", {"gather": False}),
        (Problem.moe(3, 144, 80, 4, 1, dtype="e4m3", scales="row"), 64, "single", {}),
        (Problem.moe(2, 160, 96, 6, 4, weight_format="mxfp4"), 128, "single", {}),
        (biased, 256, "cooperative", {"fused_quantize": True, "up_tile_m": 128}),
    ]
    for problem, tile_m, schedule, keys in combining:
        keys |= {"tile_n": 16, "down_tile_m": tile_m, "down_schedule": schedule, "sort": 0}
        yield problem, _configured("moe", problem, fused_combine=True, **keys)


def _configured(family, problem, **keys):
    given = FAMILIES[family].given(problem)
    keys |= {key: value for key, value in given.items() if value is not None and value is not False}
    return parse_config({"family": family, **keys})[0]


def mma_problems():
    """Small enough for an emulator. Each has a tail along k, and partial tiles on both sides."""
    yield Problem.gemm(75, 141, 1064, batch=2, bias=True, alpha=-0.5, beta=1.5)
    yield Problem.gemm(1, 77, 296, dtype="f16")
    yield Problem.experts(150, 99, 200, 35)
    yield Problem.gemm(75, 140, 328, batch=2, bias=True, beta=0.5)  # rows of whole fours
    yield Problem.experts(150, 100, 72, 3, dtype="f16")
    yield Problem.moe(3, 104, 72, 7, 3, activation="gelu")
    yield Problem.moe(70, 104, 136, 5, 2, dtype="f16", activation="swiglu_oai", bias=True)
    for index, (name, packed) in enumerate(WEIGHT_FORMATS.items()):
        first, second = ("bf16", "f16") if index % 2 else ("f16", "bf16")
        options = {"weight_format": name, "bias": index % 3 == 0}
        yield Problem.gemm(19, 136, 9 * packed.group, dtype=first, **options)
        yield Problem.experts(90, 72, 3 * packed.group, 5, dtype=second, weight_format=name)
    yield Problem.moe(2, 160, 96, 6, 4, weight_format="mxfp4", activation="swiglu_oai", bias=True)
    yield Problem.moe(40, 192, 64, 6, 2, weight_format="uint4g64", dtype="f16")
    yield Problem.moe(9, 96, 160, 3, 2, weight_format="uint4g32", activation="swiglu_oai")


def sample_configs(family, problem, target, count, narrowed=None):
    """Fewer, or none, where the family has no more for the problem."""
    space = enumerate_space(family, problem, target, narrowed)
    rng = random.Random(str(problem))
    kernels = rng.sample(space.kernels, min(count, len(space.kernels)))
    return [rng.choice(space.launches(kernel)) for kernel in kernels]


def dynamic_scheduler_configs(problem, target):
    """A grouped `wgmma` kernel for each way in which the dynamic scheduler hands out tiles."""
    kernels = enumerate_space(FAMILIES["wgmma"], problem, target).kernels
    shuffled = random.Random(str(problem)).sample(kernels, len(kernels))
    ways = {(c.sharers, c.consumers, c.pingpong): c for c in shuffled}
    deepest = {("deepest", c.pingpong): c for c in sorted(kernels, key=lambda c: c.stage_count)}
    return [c.changed({"persistent": 2, "l2_hint": 2}) for c in (ways | deepest).values()]
