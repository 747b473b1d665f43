"""Learning where the cost model is wrong, from the trials so far."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from tiletune.space.ranking import Candidate

# Of the logarithm of a measured time over the estimate. They are fixed, since a few dozen trials
# are too few to fit them.
NOISE = 0.008
NEAR, FAR = (0.025, 1.5), (0.06, 4.0)  # a spread, and the distance over which it is shared
LAUNCH_WEIGHT = 0.4  # a launch axis moves the time less than a compiled one
OUTLIER = 0.3  # a far slower trial says that its region is bad, and no more than that
OPTIMISM = 0.7  # standard deviations

Floats = NDArray[np.float64]


class Surrogate:
    """A Gaussian process over the axes, for the error of the cost model's logarithm."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._columns: dict[tuple[str, object], int] = {}
        for space in {id(c.space): c.space for c in candidates}.values():
            self._columns.setdefault(("family", space.family.name), len(self._columns))
            for name, values in space.axes.items():
                for value in values if len(values) > 1 else ():
                    key = (name, value if isinstance(value, str) else None)
                    self._columns.setdefault(key, len(self._columns))
        self._rows: dict[int, tuple[Candidate, Floats]] = {}

    def hopes_us(
        self, trials: Sequence[tuple[Candidate, float]], candidates: Sequence[Candidate]
    ) -> Floats:
        """For each candidate, a time that it could plausibly reach."""
        estimates = np.array([candidate.predicted_us for candidate in candidates])
        if not trials:
            return estimates
        errors = np.array([math.log(time_us / tried.predicted_us) for tried, time_us in trials])
        usual = np.median(errors)
        covariance = NEAR[0] ** 2 * RBF(NEAR[1]) + FAR[0] ** 2 * RBF(FAR[1])
        process = GaussianProcessRegressor(covariance, alpha=NOISE**2, optimizer=None)
        with config_context(assume_finite=True, skip_parameter_validation=True):
            known = np.array([self._features(tried) for tried, _ in trials])
            process.fit(known, np.minimum(errors - usual, OUTLIER))
            asked = np.array([self._features(candidate) for candidate in candidates])
            mean, deviation = process.predict(asked, return_std=True)
        hopes: Floats = estimates * np.exp(usual + mean - OPTIMISM * deviation)
        return hopes

    def _features(self, candidate: Candidate) -> Floats:
        """A doubling of a number, a flipped flag and another name are each about one unit."""
        if id(candidate) not in self._rows:
            config, row = candidate.config, np.zeros(len(self._columns))
            row[self._columns["family", config.family]] = 3
            launch = config.names("launch")
            for name, value in config.values("axis", "launch").items():
                named = isinstance(value, str)
                if (column := self._columns.get((name, value if named else None))) is None:
                    continue
                size = 1.0 if named else math.log2(1 + int(value or 0))
                row[column] = size * (LAUNCH_WEIGHT if name in launch else 1)
            self._rows[id(candidate)] = candidate, row  # holding it keeps its id unique
        return self._rows[id(candidate)][1]
