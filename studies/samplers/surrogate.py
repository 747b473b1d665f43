"""A Gaussian process that learns the cost model's error from the trials of similar problems."""

import math
import operator
import random
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr
from sklearn import config_context
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Kernel

from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.ranking import Candidate
from tiletune.studies.samplers.transfer import Observations

Floats = NDArray[np.float64]

SHORTLIST = 160  # the most candidates whose covariances are worked out
IGNORED, EXACT = math.inf, 0.1  # length scales


# The process models log(score / estimate) as a sum of RBF kernels. Each has a standard deviation,
# as a share of the cost model's usual error, and a length scale. They are fixed, because a few
# dozen trials could not fit them.
NEAR, FAR = (0.6, 0.9), (0.65, 3.0)
LAUNCH = (0.35, 1.5)  # what a launch does to any kernel
SIMILAR = 0.4  # shared by the kernels that the family calls similar
OFFSET = 3.0  # shared by all the trials of a problem
LAUNCH_WEIGHT = 0.2  # a launch axis moves the time less than a compiled one
LEAST_DISTANCE = 0.4  # between two problems
NOISE = 0.004  # the relative standard deviation of a screening
DOUBT = 0.2  # a far slower trial says that its region is bad, and little more
JITTER = 0.002  # the seed's part: it orders rows that the models cannot tell apart
MOST_TRIALS = 256  # the process's work grows with the cube of their number


class Surrogate:
    """A Gaussian process over one space's axes and the problems' sizes."""

    def __init__(self, space: Space) -> None:
        self._family = space.family
        self._similar: dict[Hashable, int] = {}
        searched = {name: values for name, values in space.axes.items() if len(values) > 1}
        named = {name for name, values in searched.items() if isinstance(values[0], str)}
        self._numbers = [name for name in searched if name not in named]
        self._names = [(name, value) for name in sorted(named) for value in searched[name]]
        launch = space.family.config_type.names("launch")
        self._is_launch = [name in launch for name in self._numbers] + [False] * len(self._names)
        self._kernel = self._covariance()
        self._described: dict[Candidate, Floats] = {}

    def choose(
        self,
        observed: Sequence[Observations],
        options: Sequence[Candidate],
        prices: Sequence[float],
        best_us: float | None,
        count: int,
        rng: random.Random,
    ) -> Iterator[tuple[float, Candidate]]:
        """Yield options, the best first, each with its expected relative gain over `best_us`.

        The first of `observed` is the problem's own. `prices` are relative slowdowns that stand
        for the options' builds. Each choice counts as tried when the next is made, which lowers the
        gain of those like it, so that a round of `count` trials is varied.
        """
        own = observed[0]
        process, level = self._fit(observed)
        asked = self._features(options, own, 0)
        base = np.log([option.predicted_us for option in options]) + level + np.log1p(prices)
        base += JITTER * np.random.default_rng(rng.getrandbits(32)).random(len(base))
        with config_context(assume_finite=True, skip_parameter_validation=True):
            mean, deviation = process.predict(asked, return_std=True)
            mean += base
            best = math.log(best_us) if best_us else mean.min()
            hopes = _expected_gain(best - mean, deviation)
            short = np.argsort(-hopes)[: min(SHORTLIST, 32 + 8 * count)]
            covariance = process.predict(asked[short], return_cov=True)[1]
        mean, left = mean[short], np.ones(len(short), bool)
        for _ in short:
            deviation = np.sqrt(np.maximum(covariance.diagonal(), 0))
            gains = np.where(left, _expected_gain(best - mean, deviation), -1)
            chosen = int(gains.argmax())
            yield float(gains[chosen]), options[short[chosen]]
            shared = covariance[chosen]
            covariance = covariance - np.outer(shared, shared) / (shared[chosen] + NOISE**2)
            best, left[chosen] = min(best, mean[chosen]), False

    def _fit(self, observed: Sequence[Observations]) -> tuple[GaussianProcessRegressor, float]:
        """Return the fitted process, and the median error, which it leaves out."""
        rows, errors, noises, levels = [], [], [], []
        for number, observations in enumerate(observed):
            if trials := (observations.digest() if number else _fastest(observations)):
                tried = [candidate for candidate, _ in trials]
                scores = np.log([score_us for _, score_us in trials])
                error = scores - np.log([candidate.predicted_us for candidate in tried])
                rows.append(self._features(tried, observations, number))
                levels.append(float(np.median(error)))
                errors.append(error - levels[-1])
                behind = scores - scores.min()
                noises.append(NOISE**2 + (DOUBT * behind) ** 2)
        if not rows:
            return GaussianProcessRegressor(self._kernel), 0.0
        process = _Process(
            self._kernel, alpha=np.concatenate(noises), optimizer=None, copy_X_train=False
        )
        with config_context(assume_finite=True, skip_parameter_validation=True):
            return process.fit(np.concatenate(rows), np.concatenate(errors)), levels[0]

    def _features(
        self, candidates: Sequence[Candidate], observations: Observations, number: int
    ) -> Floats:
        if new := [candidate for candidate in candidates if candidate not in self._described]:
            self._described.update(zip(new, self._describe([c.config for c in new]), strict=True))
        features = np.empty((len(candidates), len(self._is_launch) + 7))
        features[:, :-6] = [self._described[candidate] for candidate in candidates]
        features[:, -6:] = (*observations.place, number > 0, number)
        return features

    def _describe(self, configs: Sequence[Config]) -> Floats:
        """Return coordinates in which a doubled number, or any other change, is about one unit."""
        numbers = [[*map(operator.attrgetter(name), configs)] for name in self._numbers]
        columns = list(np.log2(1 + np.nan_to_num(np.array(numbers, float))))
        columns += [np.array([getattr(c, n) == value for c in configs]) for n, value in self._names]
        keys = map(self._family.similarity_key, configs)
        columns.append(np.array([self._similar.setdefault(n, len(self._similar)) for n in keys]))
        return np.column_stack(columns).astype(float)

    def _covariance(self) -> Kernel:
        """Return the kernel over the columns of `_features`.

        Those are the axes, the group of similar kernels, the problem's coordinates, whether it is
        another problem, and its number.
        """
        error, unused = self._family.model_error, [IGNORED] * len(self._is_launch)
        problem = [1.0] * 4 + [1 / LEAST_DISTANCE, IGNORED]
        weights = [LAUNCH_WEIGHT if launch else 1 for launch in self._is_launch]
        launches = [LAUNCH[1] if launch else IGNORED for launch in self._is_launch]
        parts = (
            (NEAR[0], [*(NEAR[1] / weight for weight in weights), IGNORED, *problem]),
            (FAR[0], [*(FAR[1] / weight for weight in weights), IGNORED, *problem]),
            (LAUNCH[0], [*launches, IGNORED, *problem]),
            (SIMILAR, [*unused, EXACT, *problem]),
            (OFFSET, [*unused, *[IGNORED] * 6, EXACT]),
        )
        return _RbfSum(tuple(((share * error) ** 2, 1 / np.array(spans)) for share, spans in parts))


class _Process(GaussianProcessRegressor):  # type: ignore[misc]
    """Skips the likelihood, which takes half of a fit's time and has no use with fixed kernels."""

    def log_marginal_likelihood(self, *theta: Floats, **options: bool) -> float:
        return math.nan


class _RbfSum(Kernel):  # type: ignore[misc]
    """A sum of RBF kernels. scikit-learn's own sum spends most of a fit on inspecting its parts."""

    hyperparameters = ()

    def __init__(self, parts: tuple[tuple[float, Floats], ...]) -> None:
        self.parts = parts

    def __call__(self, x: Floats, y: Floats | None = None, eval_gradient: bool = False) -> Floats:
        y = x if y is None else y
        total = np.zeros((len(x), len(y)))
        for variance, scales in self.parts:
            # A product gives -|a - b|^2 / 2 many times faster than the differences would.
            a, b = _extended(x, scales, -1), _extended(y, scales, -2)
            bell = (a @ b.T).astype(np.float32)
            np.exp(np.maximum(bell, -30, out=bell), out=bell)
            total += np.multiply(bell, variance, out=bell)
        return total

    def diag(self, x: Floats) -> Floats:
        return np.full(len(x), sum(variance for variance, _ in self.parts))

    def is_stationary(self) -> bool:
        return True


def _extended(points: Floats, scales: Floats, square_at: int) -> Floats:
    """Scale the points, and add two columns: a one, and minus half of the squared length."""
    used = np.flatnonzero(scales)
    extended = np.ones((len(points), len(used) + 2))
    extended[:, :-2] = scaled = points[:, used] * scales[used]
    extended[:, square_at] = -0.5 * np.einsum("ij,ij->i", scaled, scaled)
    return extended


def _expected_gain(lead: Floats, deviation: Floats) -> Floats:
    z = lead / np.maximum(deviation, 1e-9)
    return np.asarray(lead * ndtr(z) + deviation * np.exp(-z * z / 2) / math.sqrt(2 * math.pi))


def _fastest(observations: Observations) -> list[tuple[Candidate, float]]:
    return sorted(observations.trials, key=lambda trial: trial[1])[:MOST_TRIALS]
