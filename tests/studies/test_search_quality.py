"""The default sampler on the recorded H100 studies."""

from functools import partial

import pytest
from fit_cost import FITTING
from record import RECORDINGS, STUDIES
from search_quality import curve, replayed

from tiletune.space.problem import KINDS
from tiletune.studies.storage.archive import SUFFIX, load_histories


@pytest.fixture(scope="module")
def histories():
    return [each for name in STUDIES for each in load_histories(RECORDINGS / f"{name}{SUFFIX}")]


def test_no_recorded_shape_had_a_part_in_a_fit(histories):
    fitted = [each for path in FITTING.iterdir() for each in load_histories(path)]
    shapes = [{(h.problem.n, h.problem.k) for h in some} for some in (histories, fitted)]
    assert all(shapes)
    assert shapes[0].isdisjoint(shapes[1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("trials", "share"), [(16, 0.98), (32, 0.99)])
def test_a_few_trials_come_near_the_best(histories, kind, trials, share):
    of_kind = [history for history in histories if history.problem.kind == kind]
    assert curve(partial(replayed, "model"), of_kind, trials, seeds=2)[-1] >= share
