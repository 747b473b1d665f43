"""The samplers and the schedule, on made-up times."""

import statistics
import threading
import time
from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest
from synthetic import NARROWED, TARGET, SyntheticEvaluator, run_synthetic

from tiletune import Problem, TiletuneError
from tiletune.codegen.artifact import Artifact
from tiletune.runner.result import Result, Status
from tiletune.runner.timing import corrected_for_drift, drifts
from tiletune.space.families import FAMILIES, legal_spaces
from tiletune.space.rules import broken_rules
from tiletune.space.target import TARGETS
from tiletune.studies.samplers.base import Allowance
from tiletune.studies.samplers.model import ModelSampler
from tiletune.studies.samplers.plain import every_row, shuffled_rows
from tiletune.studies.samplers.rounds import RoundStudy
from tiletune.studies.samplers.transfer import TransferPool
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.strategy import DEFAULT_TRIALS, SAMPLERS, Strategy

GEMM = Problem.gemm(48, 4096, 4096)
EXPERTS = Problem.experts(256, 1024, 512, 16)
H100 = TARGETS["sm90"].typical
HOPPER = {"narrowed": {}, "arch": "sm90"}
TINY = NARROWED | {"tile_m": (64,), "tile_n": (64,), "warp_m": (32,), "warp_n": (32,)}
TINY |= {"warp_k": (32,), "instruction_k": (16,)}


def table(folder, name):
    return pd.read_parquet(folder / f"{name}.parquet")


def next_round(sampler, allowance):
    return [proposal.config for proposal in RoundStudy(sampler).ask_round(allowance)]


class Exact(SyntheticEvaluator):
    """Every kernel works, and screening sees its true time."""

    def evaluate(self, problem, config, control):
        self.evaluated.append((problem, config))
        built = Artifact(config.kernel_name, "0" * 32, "nowhere.so", 128, 0, 1.0)
        return built, Result(Status.OK, samples_us=(self.true_us(config),) * 3, error=1e-3)


def favoured(config):
    return config.tile_k == 64


class Surprising(Exact):
    """The cost model does not know which kernels are favoured, so only trials can tell."""

    @staticmethod
    def true_us(config):
        estimate = FAMILIES["wgmma"].predict_us(config, GEMM, H100)
        return estimate * (0.9 if favoured(config) else 1)


def favoured_share(evaluated):
    return statistics.mean(favoured(config) for _, config in evaluated)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.slow
def test_no_trial_is_illegal_or_a_repeat_even_after_a_resume(tmp_path, sampler):
    evaluator = run_synthetic(tmp_path, [GEMM, EXPERTS], trials=18, sampler=sampler)
    run_synthetic(tmp_path, [GEMM, EXPERTS], 30, evaluator, sampler=sampler)
    assert len(set(evaluator.evaluated)) == len(evaluator.evaluated) == 60
    for problem, config in evaluator.evaluated:
        assert not broken_rules(FAMILIES[config.family].rules, config, TARGET, problem)
    prepared = {config.kernel_name for config in evaluator.prepared}
    assert {config.kernel_name for _, config in evaluator.evaluated} == prepared


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_small_space_is_exhausted(tmp_path, sampler):
    evaluator = run_synthetic(tmp_path, [EXPERTS], 1000, narrowed=TINY, sampler=sampler)
    launches = table(tmp_path, "trials").groupby(["kernel", "status"]).size()
    assert len(launches) == 2 * 2  # stages, exchange
    for (_, status), count in launches.items():
        gives_up = sampler == "model" and status != "ok"
        assert count == (1 if gives_up else 3), "each grid_waves"
    assert len(set(evaluator.evaluated)) == launches.sum()


@pytest.mark.slow
def test_grid_has_no_limit_of_its_own(tmp_path):
    narrowed = TINY | {"stages": (2, 3, 4, 5, 6, 8)}
    rows = set(every_row(legal_spaces(GEMM, TARGET, narrowed=narrowed)))
    evaluator = run_synthetic(tmp_path, [GEMM], None, narrowed=narrowed, sampler="grid")
    assert len(evaluator.evaluated) == len(rows) > DEFAULT_TRIALS
    assert {config for _, config in evaluator.evaluated} == rows


def test_random_rows_are_uniform_and_follow_the_seed():
    spaces = legal_spaces(EXPERTS, TARGET, narrowed=TINY)
    rows = list(every_row(spaces))
    assert Counter(shuffled_rows(spaces, 1)) == Counter(rows)
    assert list(shuffled_rows(spaces, 1)) == list(shuffled_rows(spaces, 1))
    firsts = Counter(next(shuffled_rows(spaces, seed)) for seed in range(100 * len(rows)))
    assert all(70 < firsts[row] < 130 for row in rows)


@pytest.mark.slow
def test_later_rounds_follow_what_was_measured(tmp_path):
    evaluator = run_synthetic(tmp_path, [GEMM], 60, Surprising(), **HOPPER)
    assert favoured_share(evaluator.evaluated[:12]) < 0.6 < favoured_share(evaluator.evaluated[12:])
    assert favoured(table(tmp_path, "best").iloc[0])
    assert len({config.kernel_name for _, config in evaluator.evaluated}) < 60, "some relaunches"


@pytest.mark.slow
def test_an_earlier_study_steers_the_first_round_and_lends_no_time(tmp_path):
    run_synthetic(tmp_path / "earlier", [GEMM], 40, Surprising(), **HOPPER)
    similar, warm_start = Problem.gemm(40, 4096, 4096), (tmp_path / "earlier",)
    cold = run_synthetic(tmp_path / "cold", [similar], 40, Surprising(), **HOPPER)
    warm = run_synthetic(
        tmp_path / "warm", [similar], 40, Surprising(), warm_start=warm_start, **HOPPER
    )
    assert favoured_share(cold.evaluated[:8]) < favoured_share(warm.evaluated[:8])
    assert favoured(warm.evaluated[0][1])
    assert len(table(tmp_path / "warm", "trials")) == len(warm.evaluated) == 40

    same = run_synthetic(
        tmp_path / "same",
        [GEMM],
        3,
        Surprising(),
        sampler="random",
        warm_start=warm_start,
        **HOPPER,
    )
    assert same.evaluated[0][1].key == table(tmp_path / "earlier", "best")["config"][0]


def test_a_problem_learns_from_the_others_of_its_run():
    transfer, samplers = TransferPool(), []
    for m in (48, 40):
        spaces = legal_spaces(Problem.gemm(m, 4096, 4096), TARGETS["sm90"])
        samplers.append(ModelSampler(spaces, H100, transfer, 40, seed=0))
    allowance = Allowance(40, set(), float("inf"))
    before = next_round(samplers[1], allowance)
    for _ in range(4):
        for config in next_round(samplers[0], allowance):
            samplers[0].observe(config, Surprising.true_us(config))
    after = next_round(samplers[1], allowance)
    assert favoured_share(enumerate(before)) < 0.6 < favoured_share(enumerate(after))


def test_a_problem_that_stops_after_one_round_still_teaches():
    transfer, (space,) = TransferPool(), legal_spaces(GEMM, TARGETS["sm90"])
    sampler = ModelSampler([space], H100, transfer, DEFAULT_TRIALS, seed=0)
    batch = next_round(sampler, Allowance(DEFAULT_TRIALS, set(), 1e9))
    for config in batch:
        sampler.observe(config, 10.0)
    (observed,) = transfer.near(space, transfer.begin(space))
    assert [candidate.config for candidate, _ in observed.trials] == batch


def test_launches_that_do_the_same_get_one_trial(tmp_path):
    """One row of tiles in one wave has no use for `raster` or `persistent`."""
    tile = {"exchange": (False,), "tile_m": (64,), "tile_n": (64,), "tile_k": (64,)}
    plain = dict.fromkeys(("consumers", "cluster_m", "cluster_n", "split_k"), (1,))
    evaluator = run_synthetic(
        tmp_path, [GEMM], 500, Surprising(), narrowed=tile | plain, arch="sm90"
    )
    tried = Counter((config.kernel_name, config.l2_hint) for _, config in evaluator.evaluated)
    assert {hint for _, hint in tried} == {0, 1}
    assert set(tried.values()) == {1}


@pytest.mark.parametrize(
    ("rows", "same_as"), [((8, 0, 64), 1), ((65, 0, 300), 0), ((8, 0, 300), None)]
)
def test_evicting_what_is_read_once_is_new_only_among_mixed_experts(rows, same_as):
    problem = Problem.experts(sum(rows), 4096, 1024, 3, expert_counts=(rows,))
    family = FAMILIES["wgmma"]
    kernel, _ = family.parse({"problem": "grouped", "tile": "64x64x64", "exchange": True})
    effects = [
        family.launch_effect(kernel.changed({"l2_hint": h}), problem, H100) for h in range(3)
    ]
    assert effects[0] != effects[1]
    assert effects.index(effects[2]) == (2 if same_as is None else same_as)


@pytest.mark.slow
def test_builds_are_weighed_and_kept_within_the_time():
    spaces = legal_spaces(GEMM, TARGETS["sm90"], ("wgmma", "cutlass2x"))
    sampler = ModelSampler(spaces, H100, TransferPool(), 80, seed=0)
    families = Counter(c.family for c in next_round(sampler, Allowance(80, set(), float("inf"))))
    assert families["wgmma"] > families["cutlass2x"] > 0
    tight = next_round(sampler, Allowance(80, set(), 3.0))
    assert [config.family for config in tight] == ["wgmma"] * 6
    built = {config.kernel_name for config in tight}
    assert {
        config.kernel_name for config in next_round(sampler, Allowance(80, built, 0.0))
    } >= built


@pytest.mark.parametrize(
    "problems",
    [
        [Problem.gemm(m, 6144, 4096) for m in (16, 1024)],
        [Problem.experts(m, 1536, 2048, 128) for m in (128, 1024)],
        [Problem.trmm(order, order) for order in (2048, 4096)],
    ],
    ids=["gemm", "grouped", "trmm"],
)
@pytest.mark.slow
def test_a_cutlass_run_asks_nvcc_for_everything_at_once(tmp_path, problems):
    class Counting(Exact):
        rounds = 0

        def prepare(self, configs):
            known = {config.kernel_name for config in self.prepared}
            self.rounds += any(config.kernel_name not in known for config in configs)
            super().prepare(configs)

    evaluator = run_synthetic(
        tmp_path, problems, DEFAULT_TRIALS, Counting(), narrowed={}, families=["cutlass2x"]
    )
    assert (evaluator.rounds, len(evaluator.evaluated)) == (1, 2 * DEFAULT_TRIALS)


def test_the_search_stops_at_the_floor_unless_trials_are_given(tmp_path):
    class AtTheFloor(Exact):
        true_us = staticmethod(lambda config: H100.roofline_us(GEMM))

    assert len(run_synthetic(tmp_path / "a", [GEMM], None, AtTheFloor(), **HOPPER).evaluated) < 20
    assert not run_synthetic(tmp_path / "a", [GEMM], None, AtTheFloor(), **HOPPER).evaluated
    assert len(run_synthetic(tmp_path / "b", [GEMM], 30, AtTheFloor(), **HOPPER).evaluated) == 30


def test_a_spent_time_still_gives_each_problem_a_winner(tmp_path):
    progress = Progress(deadline=time.monotonic())
    evaluator = run_synthetic(tmp_path, [GEMM, EXPERTS], progress=progress)
    assert len(evaluator.evaluated) < 10
    assert len(table(tmp_path, "best")) == 2


def test_equal_finalists_go_by_a_fixed_rule(tmp_path):
    class Equal(Exact):
        true_us = staticmethod(lambda config: 50 + hash(config.key) % 10 / 1000)

    evaluator = run_synthetic(tmp_path, [GEMM], evaluator=Equal())
    assert table(tmp_path, "best")["config"][0] == min(c.key for c in evaluator.compared[0])


def test_a_moving_clock_does_not_pick_the_winner():
    clocks = [1.0, 1.0, 1.1, 1.3, 1.3]
    fast, slow = [10 * clock for clock in clocks], [10.2 * clock for clock in clocks]
    fast[2] = 12.0  # the clock sank between the two
    assert statistics.median(fast) > statistics.median(slow)
    scores = [
        statistics.median(s) / d for s, d in zip((fast, slow), drifts([fast, slow]), strict=True)
    ]
    assert scores[1] / scores[0] == pytest.approx(1.02)


@pytest.mark.parametrize(
    ("throttle", "implied_us", "score_us"),
    [("power_cap", 80, 80), ("power_cap,other_load", 80, 100), ("", 25, 100)],
)
def test_a_disturbed_control_flatters_no_kernel(throttle, implied_us, score_us):
    timed = Result(Status.OK, samples_us=(100.0,), throttle=throttle)
    assert corrected_for_drift(timed, implied_us).score_us == pytest.approx(score_us)


def test_one_fluke_does_not_keep_the_fastest_kernel_out_of_the_final(tmp_path):
    class Fluke(Exact):
        def evaluate(self, problem, config, control):
            built, result = super().evaluate(problem, config, control)
            return built, replace(result, drift=4.0) if len(self.evaluated) == 1 else result

    evaluator = run_synthetic(tmp_path, [EXPERTS], 20, Fluke())
    times_us = [Fluke.true_us(config) for _, config in evaluator.evaluated]
    assert table(tmp_path, "best")["time_us"][0] <= 1.002 * min(times_us) < times_us[0]


def test_each_problem_stays_on_one_gpu_and_all_gpus_work(tmp_path):
    together = threading.Barrier(2, timeout=60)

    class Meeting(SyntheticEvaluator):
        def evaluate(self, *arguments):
            if not self.evaluated:
                together.wait()
            return super().evaluate(*arguments)

    problems = [Problem.gemm(m, 512, 512) for m in (16, 32, 48, 64, 80)]
    gpus = run_synthetic(tmp_path, problems, 6, [Meeting(), Meeting()])
    first, second = ({problem for problem, _ in gpu.evaluated} for gpu in gpus)
    assert first | second == set(problems)
    assert not first & second
    assert [len(gpu.compared) for gpu in gpus] == [len(first), len(second)]


def test_bad_strategies_are_refused(tmp_path):
    with pytest.raises(TiletuneError, match="tpe"):
        Strategy(sampler="bayes")
    with pytest.raises(TiletuneError, match="does not exist"):
        Strategy(warm_start=(tmp_path / "nothing",))
