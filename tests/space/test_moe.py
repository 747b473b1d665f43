"""Expert layers and the new scalings as problems, and the `moe` family's space."""

from dataclasses import replace

import pytest

from tiletune import Problem, TiletuneError
from tiletune.codegen.render import render
from tiletune.formats.abi import flags
from tiletune.space.enumeration import enumerate_space
from tiletune.space.families import FAMILIES, config_from_key, legal_spaces
from tiletune.space.ranking import rank
from tiletune.space.target import TARGETS
from tiletune.space.workload import expert_ids, layer_products, routings

SM90 = TARGETS["sm90"]
LAYER = Problem.moe(16, 256, 128, 8, 4)
FP8 = Problem.gemm(16, 256, 256, dtype="e4m3")
FEW = {"tile_n": (16,), "cluster_m": (1,)}
DISTINCT = [
    LAYER,
    replace(LAYER, top_k=2),
    replace(LAYER, activation="swiglu_oai", bias=True),
    replace(LAYER, dtype="e4m3", scales="block", out_dtype="f16"),
    FP8,
    replace(FP8, out_dtype="f16"),
    *(replace(FP8, scales=scales) for scales in ("block", "row_tensor", "tensor_row")),
]


def test_rows_flags_and_names_tell_the_problems_apart():
    assert [Problem.from_row(each.to_row()) for each in DISTINCT] == DISTINCT
    for key in (flags, str, lambda each: each.signature):
        assert len(set(map(key, DISTINCT))) == len(DISTINCT)


@pytest.mark.parametrize(
    ("problem", "changes", "complaint"),
    [
        (LAYER, {"dtype": "f32"}, "dtype of an expert layer"),
        (LAYER, {"dtype": "e4m3", "scales": "tensor"}, "scales of an expert layer"),
        (LAYER, {"top_k": 256}, "255 at most"),
        (LAYER, {"out_dtype": "f16"}, "applies to e4m3"),
        (FP8, {"top_k": 2}, "applies to moe"),
        (FP8, {"scales": "block", "fast_accum": True}, "exact sums"),
        (FP8, {"scales": "block", "dtype": "e5m2"}, "not with e5m2; use e4m3"),
    ],
)
def test_impossible_problems_are_refused(problem, changes, complaint):
    with pytest.raises(TiletuneError, match=complaint):
        replace(problem, **changes)


@pytest.mark.parametrize("problem", [LAYER, replace(LAYER, groups=3)], ids=str)
def test_a_layers_ids_agree_with_its_routings_and_products(problem):
    for ids, routing in zip(expert_ids(problem), routings(problem), strict=True):
        assert len(ids) == problem.m * problem.top_k
        assert [ids.count(expert) for expert in range(problem.groups)] == [m for m, _, _ in routing]
    assert sum(each.flops for each in layer_products(problem)) == problem.flops


@pytest.mark.parametrize("problem", DISTINCT[:4], ids=str)
def test_a_layer_has_kernels_that_render_and_sort_many_slots(problem):
    (space,) = legal_spaces(replace(problem, m=40), SM90, narrowed=FEW)
    best = rank([space], SM90.typical, 1)[0].config
    assert {each.sort for each in space.launches(best)} == {1}
    assert config_from_key(best.key) == best
    assert f"{best.kernel_name}_combine" in render(space.family, [best])


@pytest.mark.parametrize(
    ("tokens", "fusion"), [(1, "fused_combine"), (1, "fused_quantize"), (4096, "fused_quantize")]
)
@pytest.mark.slow
def test_the_model_puts_a_fusion_among_the_first_trials(tokens, fusion):
    problem = Problem.moe(tokens, 2048, 768, 128, 8, dtype="e4m3", scales="block")
    first = rank(legal_spaces(problem, SM90), SM90.typical, 8)
    assert any(getattr(each.config, fusion) for each in first)


@pytest.mark.parametrize(
    ("changes", "fusion", "rule"),
    [
        ({}, "fused_quantize", "tiles_hold_whole_blocks"),
        ({}, "fused_combine", "only_few_slots_are_combined"),
        ({"m": 1, "top_k": 9}, "fused_combine", "only_few_slots_are_combined"),
    ],
)
def test_a_fusion_that_does_not_apply_names_the_rule(changes, fusion, rule):
    space = enumerate_space(
        FAMILIES["moe"], replace(LAYER, **changes), SM90, FEW | {fusion: (True,)}
    )
    assert not space.kernels
    assert space.pruning.counts[rule]


@pytest.mark.parametrize(
    ("changes", "arch", "rule"),
    [
        ({}, "sm80", "needs_hopper"),
        ({"n": 100}, "sm90", "rows_are_whole_vectors"),
        ({"groups": 1024}, "sm90", "experts_can_be_sorted"),
        ({"n": 48, "dtype": "e4m3", "scales": "block"}, "sm90", "up_rows_share_their_scales"),
    ],
)
def test_a_layer_without_a_kernel_names_the_rule(changes, arch, rule):
    with pytest.raises(TiletuneError, match=rule):
        legal_spaces(replace(LAYER, **changes), TARGETS[arch], narrowed=FEW)
