"""Fit a family's cost model to its recordings in recordings/fitting/. It needs no GPU.

python benchmarks/fit_cost.py wgmma|mma|cutlass2x [KIND]

It rewrites the family's fitted.json. Only the order within a problem matters, most near its top.
With a kind of problem, only that kind's corrections change, and the others' searches stay the same.
"""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from sklearn.linear_model import Ridge

from tiletune.space.config import Config
from tiletune.space.families import config_from_key
from tiletune.space.families.cutlass2x import cost as cutlass2x
from tiletune.space.families.mma import cost as mma
from tiletune.space.families.wgmma import cost as wgmma
from tiletune.space.families.wgmma.cost import Floats
from tiletune.space.fitted import Estimate, Fit
from tiletune.space.problem import PRODUCT_KINDS
from tiletune.studies.records import History
from tiletune.studies.storage.archive import load_histories

FITTING = Path(__file__).parent / "recordings" / "fitting"
NEAR = 0.15  # a row this far behind the best, measured or predicted, counts half
LEVEL = 0.5  # the weight of a whole problem's error
OUTLIER = 0.015  # beyond this, an error counts less than its square
STIFFNESS = 0.03  # holds a constant that the data says little about
RIDGE, OWN_SHARE = 1.0, 0.5  # a kind's own corrections are held closer than the shared ones
MODELS = {"wgmma": wgmma, "mma": mma, "cutlass2x": cutlass2x}

Constants = wgmma.Constants | mma.Constants | cutlass2x.Constants


def one_by_one(configs: Sequence[Config], *arguments: object) -> Estimate:
    found = (MODELS[config.family].estimate(config, *arguments) for config in configs)
    times_us, streaming, traits = zip(*found, strict=True)
    columns = {name: np.array([each[name] for each in traits]) for name in traits[0]}
    return Estimate(np.array(times_us), np.array(streaming), columns)


@dataclass
class Case:
    history: History
    estimate: Callable[[Constants], Estimate]
    measured: Floats  # logarithms, the fastest first
    weights: Floats

    @classmethod
    def of(cls, history: History) -> "Case":
        trials = history.ranked
        configs = [config_from_key(trial.kernel.config) for trial in trials]
        where = history.problem.row_major, history.hardware
        if configs[0].family == "wgmma":
            estimate = partial(wgmma.estimate, wgmma.Kernels(configs), *where)
        else:
            estimate = partial(one_by_one, configs, *where)
        measured = np.log([trial.result.score_us for trial in trials])
        return cls(history, estimate, measured, np.ones(len(trials)))

    def weigh(self, fit: Constants) -> None:
        predicted = np.log(self.estimate(fit).time_us)
        behind = np.minimum(self.measured - self.measured[0], predicted - predicted.min())
        self.weights = 1 / (1 + (behind / NEAR) ** 2)

    def centred(self, values: Floats) -> Floats:
        """Weighted rows without their mean, and then that mean."""
        level = np.average(values, axis=0, weights=self.weights**2)
        return np.concatenate([((values - level).T * self.weights).T, [LEVEL * level]])

    def errors(self, fit: Constants) -> Floats:
        return self.measured - np.log(self.estimate(fit).time_us)

    def design(self, fit: Constants) -> Floats:
        """The traits for each limit: first as all kinds share them, then for each kind."""
        found = self.estimate(fit)
        traits = np.array(list(found.traits.values()), float)
        both = np.concatenate([traits * found.streaming, traits * (1 - found.streaming)]).T
        own = (OWN_SHARE * (kind == self.history.problem.kind) for kind in PRODUCT_KINDS)
        return np.concatenate([share * both for share in (1, *own)], axis=1)


def fit_constants(cases: list[Case], start: Constants) -> Constants:
    def residuals(logs: Floats) -> Floats:
        fit = start._make((np.exp(logs) * start).tolist())
        return np.concatenate([*(c.centred(c.errors(fit)) for c in cases), STIFFNESS * logs])

    found = least_squares(
        residuals, np.zeros(len(start)), loss="soft_l1", f_scale=OUTLIER, max_nfev=40, ftol=1e-4
    )
    return start._make((np.exp(found.x) * start).tolist())


def fit_corrections(cases: list[Case], fit: Constants) -> Floats:
    design = np.concatenate([case.centred(case.design(fit)) for case in cases])
    errors = np.concatenate([case.centred(case.errors(fit)) for case in cases])
    ridge, trust = Ridge(RIDGE, fit_intercept=False), np.ones(len(errors))
    for _ in range(4):
        ridge.fit(design, errors, sample_weight=trust)
        trust = 1 / np.hypot(1, (errors - ridge.predict(design)) / OUTLIER)
    return ridge.coef_


def report_held_out(cases: list[Case], fit: Constants, folds: int = 5) -> None:
    """Each n and k is judged by corrections that were fitted without it."""
    shapes = sorted({(case.history.problem.n, case.history.problem.k) for case in cases})
    fold = [shapes.index((c.history.problem.n, c.history.problem.k)) % folds for c in cases]
    found = {case.history.problem.kind: [] for case in cases}
    for held in range(folds):
        factors = fit_corrections([c for c, f in zip(cases, fold, strict=True) if f != held], fit)
        for case in (c for c, f in zip(cases, fold, strict=True) if f == held):
            errors = case.errors(fit) - case.design(fit) @ factors
            order = case.measured[(case.measured - errors).argsort()]
            shares = [np.exp(case.measured[0] - order[:rows].min()) for rows in (1, 4, 16)]
            found[case.history.problem.kind].append([np.abs(case.centred(errors)).mean(), *shares])
    for kind, rows in found.items():
        error, *shares = np.mean(rows, axis=0)
        print(f"{kind}: error {error:.2%}; first 1, 4, 16 rows:", *(f"{s:.1%}" for s in shares))


def write(cases: list[Case], fit: Constants, model: Fit, only: str | None) -> None:
    names = cases[0].estimate(fit).traits
    shared, *own = fit_corrections(cases, fit).reshape(1 + len(PRODUCT_KINDS), 2, len(names))
    corrections = {
        kind: dict(zip(names, (shared + OWN_SHARE * each).T.round(4).tolist(), strict=True))
        for kind, each in zip(PRODUCT_KINDS, own, strict=True)
        if any(case.history.problem.kind == kind for case in cases)
    }
    if only:
        corrections = json.loads(model.file.read_text())["corrections"] | {only: corrections[only]}
    constants = {name: float(f"{value:.4g}") for name, value in fit._asdict().items()}
    text = json.dumps({"constants": constants, "corrections": corrections}, indent=1)
    model.file.write_text(text.replace("\n    ", " ").replace("\n   ]", " ]") + "\n")


def load_cases(family: str) -> list[Case]:
    paths = sorted(FITTING.glob(f"{family}-*"))
    return [Case.of(history) for path in paths for history in load_histories(path)]


def main(family: str, only: str | None = None) -> None:
    cases, constants = load_cases(family), MODELS[family].FIT.constants
    for _ in range(2):  # the weights depend on the fit
        for case in cases:
            case.weigh(constants)
        constants = constants if only else fit_constants(cases, constants)
    report_held_out(cases, constants)
    write(cases, constants, MODELS[family].FIT, only)


if __name__ == "__main__":
    main(*sys.argv[1:])
