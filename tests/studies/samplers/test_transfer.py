"""What the search of a whole layer takes from those of its grouped products."""

from dataclasses import replace

import pytest

from tiletune import Problem
from tiletune.space.families import legal_spaces, parse_config
from tiletune.space.ranking import Candidate
from tiletune.space.target import TARGETS
from tiletune.studies.samplers.base import Allowance
from tiletune.studies.samplers.model import ModelSampler
from tiletune.studies.samplers.rounds import RoundStudy
from tiletune.studies.samplers.transfer import TransferPool

SM90 = TARGETS["sm90"]
LAYER = Problem.moe(64, 512, 256, 8, 2)
UP, DOWN = Problem.experts(128, 512, 512, 8), Problem.experts(128, 512, 256, 8)
NARROWED = {"tile_n": (16, 160), "cluster_m": (1,)}


def first_round(up_problem):
    """The products' fastest exchanged kernels are ones that the cost model would not choose."""
    pool = TransferPool()
    timed = {
        up_problem: [
            ("128x16x64", 2, 0, 9.0),
            ("192x152x64", 3, 1, 10.0),
            ("64x16x64", 1, 1, 20.0),
        ],
        DOWN: [("64x16x64", 1, 1, 20.0), ("256x160x64", 2, 1, 10.0)],
    }
    for problem, trials in timed.items():
        observations = pool.begin(*legal_spaces(problem, SM90, narrowed=NARROWED))
        for tile, consumers, exchange, time_us in trials:
            keys = {"tile": tile, "consumers": consumers, "exchange": exchange}
            config, _ = parse_config({"family": "wgmma", "problem": "grouped", **keys})
            observations.trials.append((Candidate(config, time_us), time_us))
    spaces = legal_spaces(LAYER, SM90, narrowed=NARROWED)
    study = RoundStudy(ModelSampler(spaces, SM90.typical, pool, trials=40, seed=0))
    configs = [proposal.config for proposal in study.ask_round(Allowance(40, set(), 1e9))]
    assert len(set(configs)) == 8
    return [(c.tile_n, c.up_tile_m, c.up_schedule, c.down_tile_m) for c in configs]


@pytest.mark.slow
def test_a_layer_first_tries_the_tiles_of_its_fastest_exchanged_products():
    assert first_round(UP)[0] == (160, 192, "triple", 256)


@pytest.mark.parametrize("changes", [{"n": 640}, {"m": 1024}], ids=str)
@pytest.mark.slow
def test_other_products_suggest_nothing(changes):
    assert (160, 192, "triple", 256) not in first_round(replace(UP, **changes))
