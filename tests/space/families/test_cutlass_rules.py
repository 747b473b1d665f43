"""The CUTLASS rules, against known outcomes and against the causes that they state."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiletune import Problem
from tiletune.codegen.nvcc import compile_library
from tiletune.codegen.render import render
from tiletune.codegen.toolchain import find_toolchain
from tiletune.space.elements import ELEMENTS
from tiletune.space.families import FAMILIES, legal_spaces, parse_config
from tiletune.space.families.cutlass2x.tags import TAGS
from tiletune.space.ranking import rank
from tiletune.space.target import TARGETS
from tiletune.space.verdict import check_keys
from tiletune.system.processes import ProcessGroup


def keys(words):
    return dict(word.split("=") for word in words.split())


@pytest.fixture(scope="module")
def judged(shared):
    rows = map(json.loads, (shared / "validity/configs.jsonl").read_text().splitlines())
    return [(row, check_keys(row, ignore_unknown=True)) for row in rows]


@pytest.mark.slow
def test_cutlass_rules_agree_with_known_outcomes(judged):
    assert len(judged) > 1500
    assert [row for row, verdict in judged if verdict.legal != (row["expect"] == "accept")] == []


@pytest.mark.slow
def test_shared_memory_is_what_the_compiler_found(judged):
    sized = [(row, verdict) for row, verdict in judged if "smem_bytes" in row]
    assert len(sized) > 400
    assert [row for row, verdict in sized if verdict.config.smem_bytes != row["smem_bytes"]] == []


@pytest.mark.slow
def test_every_known_2x_failure_has_a_legal_fix(judged):
    for row, verdict in judged:
        assert verdict.fix or verdict.legal or row["api"] == "3x", row
        if verdict.fix:
            assert check_keys(row | verdict.fix, ignore_unknown=True).legal, row


@pytest.mark.parametrize(
    ("words", "rule"),
    [
        ("arch=sm75 op_class=simt dtype=cf32", "tag_has_the_kernel"),
        ("arch=sm61 op_class=simt dtype=f32 stages=3", "stages_suit_the_main_loop"),
        ("arch=sm86", "tag_has_the_kernel"),
        ("problem=trmm op_class=simt", "tag_has_the_kernel"),
        ("arch=sm90 dtype=f64 instruction=16x8x8", "instruction_exists"),
        ("arch=sm75 arch_tag=sm75 instruction=16x8x16", "instruction_exists"),
        ("dtype=s8 layout_b=row", "bytes_are_k_major"),
        ("op_class=simt dtype=f32 arch=sm90 stages=3", "stages_suit_the_main_loop"),
        ("op_class=wmma stages=3", "stages_suit_the_main_loop"),
        ("dtype=f32 math=3xtf32 stages=2 tile=128x128x32", "split_operands_stay_f32"),
        ("dtype=s8 dtype_c=f16 align_c=4", "output_vector_exists"),
        ("op_class=simt dtype=f32 tile=64x64x8 warp=32x64x4", "k_is_sliced_by_narrow_types"),
        ("dtype=cf64 tile=16x16x16", "wide_types_need_two_warps"),
        ("layout_a=col tile=32x128x64 warp=16x64x64", "warps_find_their_fragments"),
        ("op_class=wmma dtype=s8 layout_a=col instruction=8x32x16", "wmma_fragments_are_aligned"),
        ("op_class=simt dtype=f32 tile=48x64x8 warp=24x64x8", "lanes_divide_warp"),
        ("op_class=simt dtype=f32 tile=128x128x16", "padding_keeps_loads_aligned"),
        ("tile=192x128x32 warp=64x64x32", "warps_share_copies"),
        ("dtype=cf32 tile=96x64x16 warp=48x32x16", "copies_keep_the_permutation"),
        ("op_class=wmma tile=192x64x32 warp=64x32x32", "threads_share_copies"),
        ("arch=sm70 tile=128x64x32 warp=128x64x32", "volta_warps_are_short"),
        ("dtype=s8 dtype_c=s8 warp=32x128x64", "byte_outputs_keep_their_order"),
        ("tile=128x128x32 warp=32x128x32", "half_outputs_keep_their_order"),
        ("dtype=s8 operator=OpMultiplyAdd", "operator_is_defined"),
        ("dtype=e4m3 has_scales=true stream_k=true", "scales_meet_whole_sums"),
        ("problem=trmm conj=true", "types_go_together"),
        ("math=fast_accum", "types_go_together"),
        ("op_class=simt dtype=f64 tile=32x128x16 warp=32x16x16 stages=3", "warps_share_stores"),
        ("op_class=simt dtype=s8 tile=128x256x16 warp=64x32x16", "block_fits_a_multiprocessor"),
        ("arch=sm70 tile=64x128x32 warp=32x128x32", "volta_warps_are_short"),
        (
            "problem=trmm dtype=cf64 diag=unit tile=64x64x8 warp=16x64x8",
            "unit_diagonal_has_narrow_warps",
        ),
        ("k=100", "sizes_are_aligned"),
        ("api=3x tile=64x128x64 schedule=cooperative", "tile_m_suits_the_schedule"),
        ("api=3x problem=grouped schedule=tma", "schedule_exists"),
        ("api=3x problem=grouped dtype=e4m3 layout_b=row", "layouts_suit_the_main_loop"),
        ("api=3x schedule=pingpong align_a=4", "copies_are_aligned"),
        ("api=3x tile=128x128x24", "tile_k_is_whole_instructions"),
        ("api=3x schedule=cpasync tile=64x8x16 align_a=4", "threads_share_copies"),
        (
            "api=3x arch=sm100 dtype=f32 layout_b=row tile=128x16x32",
            "transposed_tiles_are_whole_lines",
        ),
        ("api=3x stages=1", "pipeline_has_two_stages"),
        ("api=3x tile=256x256x64 stages=4", "fits_shared_memory"),
        ("api=3x arch=sm100 schedule=2sm", "cluster_can_launch"),
        ("api=3x arch=sm100 tile=256x128x64", "tile_m_suits_the_schedule"),
        ("api=3x arch=sm100 tile=256x24x64 cluster=2x1x1", "tile_n_suits_the_instruction"),
        ("api=3x arch=sm120 cluster=2x1x1", "cluster_can_launch"),
        ("family=wgmma tile=100x128x64", "consumers_share_the_rows"),
    ],
)
def test_one_cause_breaks_one_rule_and_has_a_fix(words, rule):
    verdict = check_keys(keys(words))
    assert [reason.rule for reason in verdict.reasons] == [rule]
    assert check_keys(keys(words) | verdict.fix).legal


def test_a_tag_does_not_limit_the_instruction_and_says_so():
    verdict = check_keys(keys("arch=sm80 dtype=f64 instruction=16x8x4"))
    assert verdict.legal
    assert "sm90 or later" in verdict.note


def test_a_new_tag_keeps_the_memory_of_the_old():
    assert check_keys(keys("arch=sm86 stages=8")).fix == {"arch": "sm80", "stages": 6}


def test_a_fix_overrides_keys_as_they_were_spelled():
    assert check_keys(keys("tile_k=48 warp=64x64x32")).fix.keys() == {"tile_k"}


EXTENTS = st.sampled_from([1, 3, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 65536])
SHAPES = st.tuples(EXTENTS, EXTENTS, EXTENTS).map(lambda shape: "x".join(map(str, shape)))
COMMON = {
    "problem": st.sampled_from(["gemm", "grouped", "trmm"]),
    "arch": st.sampled_from(list(TARGETS)),
    "op_class": st.sampled_from(["tensorop", "simt", "wmma"]),
    "tile": SHAPES,
    "stages": st.integers(1, 12),
    **{key: st.sampled_from(list(ELEMENTS)) for key in ("dtype", "dtype_c")},
    **{f"layout_{letter}": st.sampled_from(["row", "col"]) for letter in "abc"},
    **{f"align_{letter}": EXTENTS for letter in "abc"},
}
ANY_KEYS = st.fixed_dictionaries(
    {},
    optional={**COMMON, "arch": st.sampled_from(list(TAGS)), "warp": SHAPES, "instruction": SHAPES},
) | st.fixed_dictionaries({"api": st.just("3x")}, optional={**COMMON, "cluster": SHAPES})


@given(ANY_KEYS)
@pytest.mark.slow
def test_any_configuration_gets_an_answer_and_any_fix_is_legal(written):
    verdict = check_keys(written)
    assert all(reason.message for reason in verdict.reasons)
    if verdict.fix is not None:
        assert not verdict.legal
        assert check_keys(written | verdict.fix).legal


@pytest.mark.parametrize(
    ("problem", "arch", "asked", "found"),
    [
        (Problem.experts(512, 256, 256, 8, dtype="f64"), "sm70", None, "Simt"),
        (Problem.gemm(512, 512, 512, dtype="f32"), "sm75", None, "Simt"),
        (Problem.gemm(512, 512, 512, dtype="f16"), "sm70", None, "TensorOp"),
        (Problem.gemm(512, 512, 512, dtype="f32"), "sm90", "simt", "Simt"),
        (Problem.gemm(512, 512, 512, dtype="f16", alpha=2, beta=1), "sm80", "wmma", "WmmaTensorOp"),
        (Problem.gemm(512, 512, 512, dtype="s8"), "sm70", None, "Simt"),
        (Problem.gemm(512, 512, 512, dtype="s8"), "sm80", None, "TensorOp"),
        (Problem.gemm(512, 512, 512, dtype="s8", layout="rr"), "sm75", None, "WmmaTensorOp"),
        (Problem.experts(512, 256, 256, 8, dtype="e4m3"), "sm89", None, "TensorOp"),
        (Problem.experts(512, 256, 256, 8, dtype="cf32"), "sm86", "simt", "Simt"),
        (Problem.gemm(512, 512, 512, dtype="cf64"), "sm70", None, "Simt"),
        (Problem.trmm(512, 512, dtype="cf64", trans=True, conj=True), "sm90", None, "TensorOp"),
    ],
)
@pytest.mark.slow
def test_each_operator_class_has_a_space(problem, arch, asked, found):
    target = TARGETS[arch]
    spaces = legal_spaces(problem, target, ["cutlass2x"], asked and {"op_class": (asked,)})
    ranked = rank(spaces, target.typical)
    assert len(ranked) > 30
    assert f"OpClass{found}," in render(FAMILIES["cutlass2x"], [ranked[0].config])
    for candidate in ranked[::10]:
        assert check_keys(json.loads(candidate.config.key) | {"arch": arch}).legal


@pytest.mark.parametrize("fast", [False, True])
def test_fp8_sums_leave_the_tensor_cores_unless_the_problem_allows_otherwise(fast):
    problem = Problem.gemm(64, 64, 64, dtype="e4m3", fast_accum=fast)
    (space,) = legal_spaces(problem, TARGETS["sm89"])
    assert {(c.has_scales, c.operator) for c in space.kernels} == {
        (True, "OpMultiplyAddFastAccum" if fast else "OpMultiplyAdd")
    }
    assert min(c.stages for c in space.kernels) == (2 if fast else 3)


@pytest.mark.parametrize("dtype", ["f64", "cf64"])
def test_hoppers_f64_instruction_is_searched_only_where_it_exists(dtype):
    def found(arch):
        (space,) = legal_spaces(Problem.trmm(64, 64, dtype=dtype), TARGETS[arch], ["cutlass2x"])
        return {config.instruction for config in space.kernels}

    assert found("sm89") == {(8, 8, 4)}
    assert found("sm90") == {(8, 8, 4), (16, 8, 4)}


@pytest.mark.compiler
@pytest.mark.parametrize(
    "kernels",
    [
        [
            "op_class=simt dtype=bf16 tile=32x64x8",
            "op_class=wmma tile=64x64x32",
            "arch=sm70 tile=64x64x32",
            "dtype=s8 tile=64x64x64",
            "arch=sm89 dtype=e4m3 tile=64x64x64 has_scales=true exchange=true",
            "arch=sm90 tile=64x128x32 stages=2 layout_a=col layout_c=col",
        ],
        [
            "problem=grouped op_class=simt dtype=f64 tile=32x32x16 warp=16x16x16 stages=4",
            "problem=grouped dtype=cf32 tile=32x32x16 warp=16x16x16",
            "problem=grouped arch=sm50 op_class=simt dtype=cf64 tile=16x32x8 warp=16x32x8",
        ],
    ],
    ids=["gemm", "grouped"],
)
def test_each_kind_of_kernel_builds_with_the_derived_memory(kernels):
    assert all(check_keys(keys(words)).legal for words in kernels)
    configs = [parse_config(keys(words))[0] for words in kernels]
    source = render(FAMILIES["cutlass2x"], configs) + "".join(
        f"static_assert(sizeof({c.kernel_name}_types::Kernel::SharedStorage) == {c.smem_bytes});\n"
        for c in configs
    )
    compiled = compile_library(find_toolchain(90), source, 90, ProcessGroup())
    assert compiled.binary, compiled.log
