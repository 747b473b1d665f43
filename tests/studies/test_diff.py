"""Comparing the winners of two runs."""

import json

import pytest
from fleet_runs import SMALL, WIDE, fleet_run
from made_up_runs import kept_bundle

from tiletune import TiletuneError
from tiletune.studies.diff import pair_winners, read_winner_rows


def row(time_us, device="H100", problem=SMALL, arch="sm90"):
    timed = {"time_us": time_us, "measured": time_us is not None}
    return problem.to_row() | timed | {"device": device, "arch": arch}


@pytest.mark.parametrize(
    ("a", "b", "verdicts"),
    [
        ([row(100)], [row(105)], ["same"]),
        ([row(100)], [row(105.1)], ["slower"]),
        ([row(100)], [row(90)], ["faster"]),
        ([row(100)], [row(200, arch="sm80")], ["slower"]),
        ([row(100)], [row(200, "A100")], ["other_gpu"]),
        ([row(100)], [row(None, None)], ["not_measured"]),
        ([row(None)], [row(100)], ["not_measured"]),
        ([row(100)], [row(200, problem=WIDE)], ["only_in_a", "only_in_b"]),
        ([row(1), row(9, "A100")], [row(9, "A100"), row(2)], ["slower", "same"]),
        ([row(1), row(9, "A100")], [row(9, "H200"), row(1)], ["same", "only_in_a", "only_in_b"]),
        ([row(9, arch="sm80"), row(1)], [row(1)], ["only_in_a", "same"]),
    ],
)
def test_only_times_of_one_gpu_model_are_compared(a, b, verdicts):
    pairs = pair_winners(a, b)
    assert [pair.verdict for pair in pairs] == verdicts
    for pair in pairs:
        assert (pair.change is not None) == (pair.verdict in ("same", "slower", "faster"))


def test_a_bundle_is_read_only_if_it_is_whole(tmp_path):
    bundle = kept_bundle(tmp_path)
    pairs = pair_winners(read_winner_rows(bundle), read_winner_rows(bundle / "best.parquet"))
    assert [pair.change for pair in pairs] == [0]
    (bundle / "example.c").write_text("")
    with pytest.raises(TiletuneError, match="checksum"):
        read_winner_rows(bundle)


@pytest.mark.slow
def test_the_command_fails_only_if_b_is_slower(tune, tmp_path):
    fleet_run(tmp_path / "a", "H100", {SMALL: 10, WIDE: 20})
    fleet_run(tmp_path / "b", "H100", {SMALL: 11}, place=1)
    done = tune("diff", "a", "b")
    assert done.returncode == 1
    assert "+10.0%  slower in B" in done.stdout
    assert "1 slower in B, 1 only in A" in done.stderr
    done = tune("diff", "b", "a/best.parquet", "--json")
    assert done.returncode == 0
    rows = map(json.loads, done.stdout.splitlines())
    found = [(row["time_us_a"], row["time_us_b"], row["verdict"]) for row in rows]
    assert found == [(11, 10, "faster"), (None, 20, "only_in_b")]
    assert tune("diff", "a", "missing").returncode == 2
