"""Fit the `wgmma` cost model's constants to recorded times, and print them. It needs no GPU.

python benchmarks/fit_cost.py [RECORDING...]

The default is recordings/fitting/. Only the order within a problem matters, and most near its top.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from tiletune.space.families import config_from_key
from tiletune.space.families.wgmma.cost import FITTED, Constants, Floats, Kernels, predict_us
from tiletune.studies.recordings import load_histories
from tiletune.studies.records import History

FITTING = Path(__file__).parent / "recordings" / "fitting"
NEAR = 0.08  # a row this far behind the best, measured or predicted, counts half
LEVEL = 0.5  # the weight of a whole problem's error
STIFFNESS = 0.02  # holds a constant that the data says little about


@dataclass
class Case:
    history: History
    kernels: Kernels
    measured: Floats

    @classmethod
    def of(cls, history: History) -> "Case":
        trials = history.ranked
        kernels = Kernels([config_from_key(trial.kernel.config) for trial in trials])
        return cls(history, kernels, np.log([trial.result.score_us for trial in trials]))

    def predicted(self, fit: Constants) -> Floats:
        problem = self.history.problem.row_major
        return np.log(predict_us(self.kernels, problem, self.history.hardware, fit))

    def weights(self, fit: Constants) -> Floats:
        predicted = self.predicted(fit)
        behind = np.minimum(self.measured - self.measured[0], predicted - predicted.min())
        return 1 / (1 + behind / NEAR)

    def errors(self, fit: Constants, weights: Floats) -> Floats:
        errors = self.predicted(fit) - self.measured
        level = np.average(errors, weights=weights**2)
        return np.append((errors - level) * weights, LEVEL * level)

    def share(self, fit: Constants, trials: int) -> float:
        """Of the best, that the model's first few rows reach."""
        return np.exp(
            self.measured[0] - self.measured[self.predicted(fit).argsort()[:trials]].min()
        )


def fitted(cases: list[Case], start: Constants = FITTED) -> Constants:
    for _ in range(2):  # the weights depend on the fit
        weights = [case.weights(start) for case in cases]

        def residuals(logs: Floats, start: Constants = start, weights: list = weights) -> Floats:
            fit = Constants(*np.exp(logs) * start)
            errors = [case.errors(fit, w) for case, w in zip(cases, weights, strict=True)]
            return np.concatenate([*errors, STIFFNESS * logs])

        found = least_squares(
            residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.015, max_nfev=25, ftol=1e-4
        )
        start = Constants(*np.exp(found.x) * start)
    return start


def summary(cases: list[Case], fit: Constants) -> None:
    for kind in sorted({case.history.problem.kind for case in cases}):
        some = [case for case in cases if case.history.problem.kind == kind]
        error = np.mean([np.abs(case.errors(fit, case.weights(fit))[:-1]).mean() for case in some])
        shares = [np.mean([case.share(fit, trials) for case in some]) for trials in (1, 4, 16)]
        print(f"{kind}: error {error:.2%}; first 1, 4, 16 rows:", *(f"{s:.1%}" for s in shares))


def load_cases(paths: list[Path]) -> list[Case]:
    histories = [history for path in paths for history in load_histories(path)]
    return [Case.of(h) for h in histories if h.winner and h.winner.kernel.family == "wgmma"]


if __name__ == "__main__":
    every = load_cases(list(map(Path, sys.argv[1:])) or sorted(FITTING.iterdir()))
    summary(every, FITTED)
    summary(every, constants := fitted(every))
    for name, value in constants._asdict().items():
        print(f"    {name}: float = {value:.3g}")
