"""Runs other tuners on our recordings: `pip install kernel-tuner nvidia-matmul-heuristics`."""

import random
import warnings
from collections.abc import Hashable
from contextlib import suppress

import numpy as np

from tiletune.space.config import Config
from tiletune.space.problem import Problem

# Its hill climbers are left out: in a sample hardly a row has a neighbour, and they never end.
KERNEL_TUNER_STRATEGIES = (
    *("bayes_opt", "genetic_algorithm", "simulated_annealing", "dual_annealing"),
    *("pso", "diff_evo", "hybrid_vndx", "adaptive_tabu_greywolf"),
)
RESTARTS = 30  # of a strategy that ends with trials to spare
Scores = dict[Config, float | None]


def kernel_tuner(scores: Scores, strategy: str, trials: int, seed: int) -> list[Config]:
    """Return the distinct rows that a strategy tries in simulation mode, in order.

    Its space is the recorded rows, so a point outside them costs it no trial.
    """
    from kernel_tuner import util
    from kernel_tuner.interface import Options, strategy_map
    from kernel_tuner.runners.simulation import SimulationRunner
    from kernel_tuner.searchspace import Searchspace

    trials = min(trials, len(scores) - 1)  # some strategies never see that a space is exhausted
    names = next(iter(scores)).names("axis", "launch")
    axes = {name: sorted({getattr(config, name) for config in scores}) for name in names}
    axes = {name: values for name, values in axes.items() if len(values) > 1}
    places = {name: list(range(len(values))) for name, values in axes.items()}
    cache, rows = {}, {}
    for config, score_us in scores.items():
        point = {name: values.index(getattr(config, name)) for name, values in axes.items()}
        outcome = {"time": score_us} if score_us else {"__error__": util.RuntimeFailedConfig()}
        key = ",".join(map(str, point.values()))
        cache[key], rows[key] = point | outcome, config

    tried: list[Config] = []

    class Watched(SimulationRunner):
        def run(self, points: list[tuple[int, ...]], options: Options) -> list[dict]:
            tried.extend(rows[",".join(str(int(place)) for place in point)] for point in points)
            return super().run([tuple(map(int, point)) for point in points], options)

    space = Searchspace(None, None, None, from_cache={"tune_params": places, "cache": cache})
    runner = Watched(None, Options(kernel_name="recorded"), Options(quiet=True), 1, None)
    options = Options(
        tune_params=places,
        cache=cache,
        metrics=None,
        restrictions=None,
        verbose=False,
        seed=seed,
        objective=["time"],
        objective_higher_is_better=[False],
        max_fevals=trials,
        strategy_options=Options(max_fevals=trials),
        budget=util.TuningBudget(None, trials),
    )
    random.seed(seed)
    np.random.seed(seed)
    for _ in range(RESTARTS):
        # diff_evo fails if its first population snaps to too few rows.
        with warnings.catch_warnings(), suppress(util.StopCriterionReached, IndexError):
            warnings.simplefilter("ignore")
            strategy_map[strategy].tune(space, runner, options)
        if options.budget.is_done():
            break
    return list(dict.fromkeys(tried))[:trials]


def nvidia_heuristic(problem: Problem, scores: Scores, count: int) -> list[list[Config]]:
    """Return, for each answer for an H100, the recorded rows with its tile, cluster and split."""
    import nvMatmulHeuristics as nv

    hopper = "cluster_m" in next(iter(scores)).names("axis")
    target = nv.NvMatmulHeuristicsTarget["CUTLASS3" if hopper else "CUTLASS"]
    flags = nv.NvMatmulHeuristicsFlags.PERF_MODEL_BASED_AUTO_TUNING
    library = nv.NvMatmulHeuristicsInterface(target, precision="TST", flags=flags)  # bf16, f32 sums
    gpu, layout = library.createHardwareDescriptor(), nv.NvMatmulHeuristicsMatmulLayout.TN_ROW_MAJOR
    library.setHardwarePredefinedGpu(gpu, nv.NvMatmulHeuristicsNvidiaGpu.H100_SXM)
    library.loadInternalDiscoverySet(layout, gpu)
    answers = library.get_with_mnk(problem.m, problem.n, problem.k, layout, count, gpu)
    library.handle = None  # its destructor crashes the process

    def shape(config: Config) -> Hashable:
        tile = config.tile_m, config.tile_n
        cluster = (config.cluster_m, config.cluster_n) if hopper else (1, 1)
        order = -1 if config.exchange else 1
        return tile[::order], cluster[::order], config.split_k

    wanted = (
        ((k.cta_tile_m, k.cta_tile_n), (k.cluster_m, k.cluster_n), max(1, k.split_k))
        for k in (answer["kernel"] for answer in answers)
    )
    return [[config for config in scores if shape(config) == each] for each in wanted]
