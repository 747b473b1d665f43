"""Keeping only so many kernels."""

import math

import pytest
from made_up_runs import FEW_WGMMA, LAYERS, tuned_run

from tiletune import Problem, TiletuneError
from tiletune.export.budget import describe_loss, within_budget
from tiletune.export.routes import plan_products


@pytest.mark.slow
def test_a_budget_keeps_the_kernels_that_lose_least(layers):
    def loss(tuned):
        return sum(math.log(winner.slowdown) for winner in tuned.winners)

    budgets = [within_budget(layers, most) for most in (1, 2, 3, len(LAYERS))]
    for most, kept in zip((1, 2, 3), budgets, strict=False):
        routed = {r.config.kernel_name for p in plan_products(kept) for r in p.routes}
        assert len(routed) <= most
        assert [winner.problem for winner in kept.winners] == LAYERS
    assert loss(budgets[0]) > loss(budgets[1]) >= loss(budgets[2]) >= loss(budgets[3]) == 0
    assert "it is an estimate" in describe_loss(budgets[0].winners)
    assert all(w.row["measured"] == (w.row["time_us"] is not None) for w in budgets[0].winners)


def test_a_budget_follows_the_weights(tmp_path):
    for heavy in (16, 2048):
        problems = [Problem.gemm(m, 6144, 1024, weight=1e3 ** (m == heavy)) for m in (16, 2048)]
        tuned = tuned_run(tmp_path, problems, "sm90", FEW_WGMMA)
        slowdowns = {w.problem.m: w.slowdown for w in within_budget(tuned, 1).winners}
        assert slowdowns.pop(heavy) == 1 < slowdowns.popitem()[1]


def test_a_budget_that_cannot_serve_every_type_is_refused(tmp_path):
    problems = [Problem.gemm(16, 512, 256, dtype=dtype) for dtype in ("f16", "bf16")]
    with pytest.raises(TiletuneError, match="take 2 kernels"):
        within_budget(tuned_run(tmp_path, problems), 1)
