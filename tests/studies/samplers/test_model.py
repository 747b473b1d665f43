"""The default sampler on the recorded H100 studies."""

import statistics
from functools import partial

import pytest
from fit_cost import FITTING
from record import RECORDINGS, STUDIES
from search_quality import curve, effort, replayed

from tiletune.space.problem import PRODUCT_KINDS
from tiletune.studies.storage.archive import SUFFIX, load_histories


@pytest.fixture(scope="module")
def histories():
    return [each for name in STUDIES for each in load_histories(RECORDINGS / f"{name}{SUFFIX}")]


@pytest.mark.slow
def test_no_recorded_shape_had_a_part_in_a_fit(histories):
    fitted = [each for path in FITTING.iterdir() for each in load_histories(path)]
    shapes = [{(h.problem.n, h.problem.k) for h in some} for some in (histories, fitted)]
    assert all(shapes)
    assert shapes[0].isdisjoint(shapes[1])


@pytest.mark.slow
def test_the_early_stop_saves_most_of_the_trials_and_loses_under_a_percent(histories):
    hopper = [history for history in histories if history.environment["arch"] == "sm90"]
    trials, _, slowdowns = effort(hopper, None)
    assert trials <= 28 * len(hopper)
    assert statistics.geometric_mean(slowdowns) < 1.01


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
@pytest.mark.parametrize(("trials", "share"), [(16, 0.98), (32, 0.99)])
@pytest.mark.slow
def test_a_few_trials_come_near_the_best(histories, kind, trials, share):
    of_kind = [history for history in histories if history.problem.kind == kind]
    assert curve(partial(replayed, "model"), of_kind, trials, seeds=2)[-1] >= share
