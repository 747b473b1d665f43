import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiletune import Problem, TiletuneError
from tiletune.runner.placement import place
from tiletune.space.problem import LAYOUTS
from tiletune.space.workload import alignments, routings, traffic_bytes

extents = st.integers(1, 6)
problems = st.one_of(
    st.builds(Problem.gemm, extents, extents, extents, layout=st.sampled_from(LAYOUTS)),
    st.builds(
        Problem.trmm,
        extents,
        extents,
        layout=st.sampled_from(LAYOUTS),
        side=st.sampled_from(["left", "right"]),
        fill=st.sampled_from(["lower", "upper"]),
        diag=st.sampled_from(["unit", "nonunit"]),
        trans=st.booleans(),
    ),
)


def computed(problem, a_memory, b_memory):
    """The output's memory, by the definition in BLAS."""
    m, n, k = problem.m, problem.n, problem.k
    orders = ["C" if letter == "r" else "F" for letter in problem.layout.ljust(3, "r")]
    if problem.kind == "gemm":
        a, b = a_memory.reshape(m, k, order=orders[0]), b_memory.reshape(k, n, order=orders[1])
        return (a @ b).flatten(orders[2])
    a, b = a_memory.reshape(k, k, order=orders[0]), b_memory.reshape(m, n, order=orders[1])
    a = np.tril(a) if problem.fill == "lower" else np.triu(a)
    if problem.diag == "unit":
        np.fill_diagonal(a, 1)
    a = a.T if problem.trans else a
    return (a @ b if problem.side == "left" else b @ a).flatten(orders[2])


@given(problems)
def test_the_row_major_form_is_the_same_computation(problem):
    rng, (m, n, k) = np.random.default_rng(0), (problem.m, problem.n, problem.k)
    sizes = (m * k, k * n) if problem.kind == "gemm" else (k * k, m * n)
    a, b = (rng.integers(2, 99, size) for size in sizes)
    lowered = problem.row_major
    assert len(lowered.layout) == 2
    assert not lowered.trans
    exchanged = problem.kind == "gemm" and len(problem.layout) == 3
    assert (computed(lowered, *((b, a) if exchanged else (a, b))) == computed(problem, a, b)).all()


@given(problems | st.just(Problem.grouped([(0, 2, 3), (4, 5, 6)], beta=2, name="x")))
def test_a_problem_survives_its_row(problem):
    assert Problem.from_row(problem.to_row()) == problem


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Problem.gemm(0, 1, 1), "m is 0"),
        (lambda: Problem.gemm(1, 2.5, 1), "n is 2.5"),
        (lambda: Problem.gemm(1, 1, 2**31), "k is 2147483648"),
        (lambda: Problem.gemm(1, 1, 1, dtype="half"), "use one of f16, bf16"),
        (lambda: Problem.gemm(1, 1, 1, layout="tn"), "unknown layout"),
        (lambda: Problem.gemm(1, 1, 1, alpha=float("nan")), "finite"),
        (lambda: Problem.gemm(1, 1, 1, side="left"), "side applies to trmm"),
        (lambda: Problem.gemm(1, 1, 1, bias=True, layout="rcc"), "row-major output"),
        (lambda: Problem.gemm(1, 1, 1, fast_accum=True), "apply to e4m3"),
        (lambda: Problem.gemm(1, 1, 1, dtype="s8", scales="row"), "apply to e4m3"),
        (lambda: Problem.gemm(1, 1, 1, dtype="s8", alpha=0.5), "give a whole number"),
        (lambda: Problem.gemm(1, 1, 1, dtype="cf32", alpha=1j), "and real"),
        (lambda: Problem.gemm(1, 1, 1, dtype="cf32", conj=True), "conj applies to trmm"),
        (lambda: Problem.trmm(4, 4, beta=1), "beta applies to gemm and grouped"),
        (lambda: Problem("trmm", 4, 8, 8), "is 4x4, but k is 8"),
        (lambda: Problem.experts(8, 8, 8, 0), "groups is 0"),
        (lambda: Problem.gemm(1, 1, 1, weight=-1), "weight is -1"),
        (lambda: Problem.gemm(1, 1, 1, expert_counts=[[1]]), "applies to experts"),
        (lambda: Problem.experts(8, 8, 8, 3, expert_counts=[[4, 4]]), "2 counts for 3 experts"),
        (lambda: Problem.experts(8, 8, 8, 2, expert_counts=[4, 4]), "lists of whole numbers"),
        (lambda: Problem.experts(8, 8, 8, 2, expert_counts=[[0, 0]]), "not all 0"),
        (lambda: Problem.experts(8, 8, 8, 2, expert_counts=[[9, -1]]), "none negative"),
        (lambda: Problem.experts(8, 8, 8, 2, expert_counts=[[4, 4]] * 4), "at most 3"),
        (lambda: Problem.grouped([]), "at least one"),
        (lambda: Problem.grouped([(1, 2)]), r"give it as \(m, n, k\)"),
    ],
)
def test_impossible_problems_are_refused(make, complaint):
    with pytest.raises(TiletuneError, match=complaint):
        make()


def test_a_conjugate_survives_transposition_and_means_nothing_for_reals():
    folded = Problem.trmm(4, 6, dtype="cf32", layout="ccc", trans=True, conj=True).row_major
    assert (folded.conj, folded.trans, folded.side) == (True, False, "right")
    assert Problem.trmm(4, 6, conj=True) == Problem.trmm(4, 6)


def test_a_complex_product_is_four_real_ones():
    assert Problem.gemm(3, 5, 7, dtype="cf64").flops == 4 * Problem.gemm(3, 5, 7).flops == 840


@given(st.integers(1, 200_000), st.integers(1, 300))
@pytest.mark.slow
def test_every_routing_places_every_row(m, groups):
    for routing in routings(Problem.experts(m, 8, 8, groups)):
        assert len(routing) == groups
        assert sum(rows for rows, _, _ in routing) == m


def test_routings_are_skewed_and_differ():
    first, second, _ = ([m for m, _, _ in r] for r in routings(Problem.experts(8192, 8, 8, 128)))
    assert first != second
    assert max(first) > 4 * 8192 / 128


def rows_of(problem):
    return [[m for m, _, _ in routing] for routing in routings(problem)]


def test_synthetic_routings_are_the_same_in_every_release():
    assert rows_of(Problem.experts(40, 8, 8, 4)) == [[9, 11, 10, 10], [7, 12, 12, 9], [9, 8, 4, 19]]


def test_a_record_of_m_rows_is_the_routing_and_any_other_gives_the_popularity():
    problem = Problem.experts(1000, 8, 8, 3, expert_counts=[[990, 0, 10], [0, 9 << 40, 1 << 40]])
    exact, drawn = rows_of(problem)
    assert exact == [990, 0, 10]
    assert (drawn[0], sum(drawn)) == (0, 1000)
    assert drawn[1] == pytest.approx(900, abs=40)
    assert len(place(problem, 50 << 20).routings) == 2


def test_counts_tell_problems_apart_and_weights_do_not():
    plain = Problem.experts(8, 8, 8, 2)
    recorded = Problem.experts(8, 8, 8, 2, expert_counts=[[7, 1]], weight=3)
    assert recorded != plain == Problem.experts(8, 8, 8, 2, weight=3)
    assert Problem.from_row(recorded.to_row()).to_row() == recorded.to_row()


def test_only_the_weights_of_busy_experts_count_as_traffic():
    assert traffic_bytes(Problem.experts(1, 64, 64, 100)) == 2 * (64 + 64 * 64 + 64)


def test_alignment_follows_the_contiguous_side():
    assert alignments(Problem.gemm(3, 12, 64)) == (8, 8, 4)
    assert alignments(Problem.gemm(3, 12, 64, layout="cr")) == (1, 4, 4)
    assert alignments(Problem.experts(64, 64, 64, 4, layout="cc")) == (1, 8, 8)


@pytest.mark.parametrize("m", [1, 128, 8192])
def test_operands_rotate_through_twice_the_l2(m):
    problem, l2_bytes = Problem.experts(m, 1536, 2048, 128), 50 << 20
    placement = place(problem, l2_bytes)
    assert placement.sets * traffic_bytes(problem) >= 2 * l2_bytes
    assert placement.cycle % len(placement.routings) == 0
