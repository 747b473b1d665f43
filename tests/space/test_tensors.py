"""What is derived from a problem: its tensors, its features, its signature, and who serves it."""

from dataclasses import replace

import pytest
from samples import awkward_problems

from tiletune import Problem
from tiletune.formats.abi import flags
from tiletune.space.enumeration import enumerate_space
from tiletune.space.families import FAMILIES
from tiletune.space.target import TARGETS

FP8 = {"dtype": "e4m3", "fast_accum": True}


def described(problem):
    """Each tensor as its element's bytes, rows, columns, strides and copies."""
    one = problem.row_major
    size = one.m, one.n, one.k
    return {
        name: (t.element.size, t.rows.of(size), t.columns.of(size), t.strides(size), t.copies)
        for name, t in problem.tensors.items()
    }


def test_a_gemm_lists_its_source_and_bias_only_if_it_has_them():
    plain = {"a": (2, 3, 7, (7, 1), 1), "b": (2, 7, 5, (1, 7), 1), "d": (2, 3, 5, (5, 1), 1)}
    assert described(Problem.gemm(3, 5, 7)) == plain
    fused = plain | {"c": plain["d"], "bias": (2, 1, 5, (0, 1), 1)}
    assert described(Problem.gemm(3, 5, 7, beta=0.5, bias=True)) == fused
    outputs = [name for name, t in Problem.gemm(3, 5, 7).tensors.items() if t.content == "output"]
    assert outputs == ["d"]


def test_a_column_major_output_gives_the_tensors_of_the_transposed_product():
    assert described(Problem.gemm(3, 5, 7, dtype="f64", layout="rrc")) == {
        "a": (8, 5, 7, (1, 5), 1),
        "b": (8, 7, 3, (1, 7), 1),
        "d": (8, 5, 3, (3, 1), 1),
    }


def test_a_batch_stacks_every_matrix_and_experts_only_their_weights():
    def copies(problem):
        return {name: tensor.copies for name, tensor in problem.tensors.items()}

    assert copies(Problem.gemm(3, 5, 7, batch=4, bias=True)) == {"a": 4, "b": 4, "bias": 1, "d": 4}
    experts = Problem.experts(32, 16, 16, 6, dtype="e4m3", scales="row")
    assert copies(experts) == {"a": 1, "b": 6, "scale_a": 1, "scale_b": 6, "d": 1}


@pytest.mark.parametrize(("scales", "counts"), [("row", (3, 32)), ("tensor", (1, 1))])
def test_fp8_has_f32_scales_and_a_wider_output(scales, counts):
    tensors = Problem.gemm(3, 32, 16, dtype="e4m3", scales=scales).tensors
    sizes = {name: tensor.element.size for name, tensor in tensors.items()}
    assert sizes == {"a": 1, "b": 1, "scale_a": 4, "scale_b": 4, "d": 2}
    assert tuple(tensors[name].elements((3, 32, 16)) for name in ("scale_a", "scale_b")) == counts
    assert [name for name, tensor in tensors.items() if tensor.is_matrix] == ["a", "b", "d"]


@pytest.mark.parametrize(
    ("problem", "signature", "bits"),
    [
        (Problem.gemm(8, 16, 32, alpha=2), "gemm_bf16_rc", 0),
        (Problem.gemm(8, 16, 32, batch=3, bias=True, beta=1), "gemm_bf16_rc_batch3_bias_beta", 3),
        (Problem.gemm(8, 16, 32, scales="row", **FP8), "gemm_e4m3_rc_row_scales_fast_accum", 24),
        (Problem.gemm(8, 16, 32, dtype="e5m2", scales="tensor"), "gemm_e5m2_rc_tensor_scales", 4),
        (Problem.experts(64, 16, 32, 8), "grouped_bf16_rc_8experts", 0),
        (Problem.grouped([(8, 16, 32), (1, 8, 8)]), "grouped_bf16_rc_2sizes", 0),
        (Problem.trmm(8, 16), "trmm_f32_rr_left_lower_nonunit", 0),
        (
            Problem.trmm(8, 16, dtype="cf32", side="right", fill="upper", diag="unit", conj=True),
            "trmm_cf32_rr_right_upper_unit_conj",
            480,
        ),
    ],
    ids=str,
)
def test_signatures_and_flags_are_those_that_exports_already_hold(problem, signature, bits):
    assert problem.signature == signature
    assert signature.endswith("_".join(problem.features))
    assert flags(problem) == bits


def test_features_name_what_a_kernel_must_do_and_not_the_scalars():
    assert Problem.gemm(8, 16, 32, alpha=-3, batch=2).features == ()
    assert Problem.gemm(8, 16, 32, beta=-3, bias=True).features == ("bias", "beta")
    assert Problem.trmm(8, 16, trans=True).features == ("left", "lower", "nonunit", "trans")


def test_a_signature_leaves_out_sizes_scalars_and_names():
    problem = Problem.gemm(8, 16, 32, beta=1)
    assert replace(problem, m=9, n=1, k=2, alpha=3, beta=2, name="x").signature == problem.signature
    assert all(each.signature.isidentifier() for each in awkward_problems())


@pytest.mark.parametrize("name", ["cutlass2x", "cutlass3x", "wgmma"])
def test_a_family_is_not_offered_a_feature_or_a_kind_that_it_does_not_list(name, monkeypatch):
    family, problem = FAMILIES[name], Problem.gemm(64, 64, 64, scales="row", **FP8)
    assert family.unserved(problem) is None

    monkeypatch.setattr(type(family), "features", family.features - {"row_scales"})
    assert family.unserved(problem) == "does not serve row scales"
    assert family.unserved(replace(problem, scales="tensor")) is None
    assert not enumerate_space(family, problem, TARGETS["sm90"]).kernels

    monkeypatch.setattr(type(family), "kinds", ("grouped", "trmm"))
    assert family.unserved(problem) == "serves grouped, trmm, not gemm"
