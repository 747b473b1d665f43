"""Kernels that are wrong on purpose are recorded as such, and the study goes on."""

import pytest

import tiletune
from tiletune.runner.process import client

pytestmark = pytest.mark.gpu


def test_each_defect_gets_its_status_and_none_wins(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "TRIAL_TIMEOUT_S", 3.0)
    problem = tiletune.Problem.gemm(200, 136, 264, dtype="f32")
    result = tiletune.tune(problem, family="planted", out=tmp_path)

    trials = result.trials.set_index("defect")
    assert trials["status"].to_dict() == {
        "writes_nothing": "no_output",
        "wrong_edge_tile": "wrong_result",
        "writes_past_output": "out_of_bounds",
        "faults": "fault",
        "hangs": "timeout",
        "does_not_compile": "compile_failed",
        "cannot_launch": "launch_failed",
        "writes_past_workspace": "out_of_bounds",
        "loses_precision": "wrong_result",
        "none": "ok",
        "none_but_slow": "ok",
    }
    assert "64 of 27,200 outputs are wrong" in trials["message"]["wrong_edge_tile"]
    assert "ILLEGAL_ADDRESS" in trials["message"]["faults"]
    assert trials[trials["status"] != "ok"]["time_us"].isna().all()

    (winner,) = result.best.to_dict("records")
    assert winner["defect"] == "none"
    assert winner["time_low_us"] <= winner["time_us"] <= winner["time_high_us"]
    assert winner["baseline_faster"] == (winner["baseline_us"] < winner["time_us"])
