"""Learning where the cost model is wrong, from a problem's trials and those of similar ones."""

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
from tiletune.studies.samplers.transfer import Lesson

Floats = NDArray[np.float64]

SHORTLIST = 160  # the most candidates whose covariances are worked out
IGNORED, EXACT = math.inf, 0.1  # length scales


# Of the logarithm of a score over its estimate: the share of the model's error that each part
# has, and the distance over which it is shared. A few dozen trials could not fit these.
NEAR, FAR = (0.6, 0.9), (0.65, 3.0)
LAUNCH = (0.35, 1.5)  # what a launch does to any kernel
NICHE = 0.4  # of all the kernels in one niche
OFFSET = 3.0  # of a whole problem
LAUNCH_WEIGHT = 0.2  # a launch axis moves the time less than a compiled one
OTHERNESS = 0.4  # the least distance between two problems
NOISE = 0.004
DOUBT = 0.2  # a far slower trial says that its region is bad, and little more
JITTER = 0.002  # the seed's part: it orders rows that the models cannot tell apart
MOST_TRIALS = 256  # the process's work grows with the cube of their number


class Surrogate:
    """A Gaussian process over one space's axes and the problems' sizes."""

    def __init__(self, space: Space) -> None:
        self._family = space.family
        self._niches: dict[Hashable, int] = {}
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
        lessons: Sequence[Lesson],
        options: Sequence[Candidate],
        prices: Sequence[float],
        best_us: float | None,
        count: int,
        rng: random.Random,
    ) -> Iterator[tuple[float, Candidate]]:
        """Options in order, each with the gain over `best_us` to expect, if it pays its price.

        The first lesson is the problem's own. Each choice is taken as tried, which leaves less
        to hope for in its like, so that a batch of `count` is not one bet.
        """
        own = lessons[0]
        process, level = self._fit(lessons)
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

    def _fit(self, lessons: Sequence[Lesson]) -> tuple[GaussianProcessRegressor, float]:
        """The process, and the usual error that it leaves out."""
        rows, errors, noises, levels = [], [], [], []
        for number, lesson in enumerate(lessons):
            if trials := (lesson.digest() if number else _fastest(lesson)):
                tried = [candidate for candidate, _ in trials]
                scores = np.log([score_us for _, score_us in trials])
                error = scores - np.log([candidate.predicted_us for candidate in tried])
                rows.append(self._features(tried, lesson, number))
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

    def _features(self, candidates: Sequence[Candidate], lesson: Lesson, number: int) -> Floats:
        if new := [candidate for candidate in candidates if candidate not in self._described]:
            self._described.update(zip(new, self._describe([c.config for c in new]), strict=True))
        features = np.empty((len(candidates), len(self._is_launch) + 7))
        features[:, :-6] = [self._described[candidate] for candidate in candidates]
        features[:, -6:] = (*lesson.place, number > 0, number)
        return features

    def _describe(self, configs: Sequence[Config]) -> Floats:
        """A doubling of a number, a flipped flag and another name are each about one unit."""
        numbers = [[*map(operator.attrgetter(name), configs)] for name in self._numbers]
        columns = list(np.log2(1 + np.nan_to_num(np.array(numbers, float))))
        columns += [np.array([getattr(c, n) == value for c in configs]) for n, value in self._names]
        niches = map(self._family.niche, configs)
        columns.append(np.array([self._niches.setdefault(n, len(self._niches)) for n in niches]))
        return np.column_stack(columns).astype(float)

    def _covariance(self) -> Kernel:
        """Its columns are the axes, the niche, and the problem's position, otherness and number."""
        error, unused = self._family.model_error, [IGNORED] * len(self._is_launch)
        problem = [1.0] * 4 + [1 / OTHERNESS, IGNORED]
        weights = [LAUNCH_WEIGHT if launch else 1 for launch in self._is_launch]
        launches = [LAUNCH[1] if launch else IGNORED for launch in self._is_launch]
        parts = (
            (NEAR[0], [*(NEAR[1] / weight for weight in weights), IGNORED, *problem]),
            (FAR[0], [*(FAR[1] / weight for weight in weights), IGNORED, *problem]),
            (LAUNCH[0], [*launches, IGNORED, *problem]),
            (NICHE, [*unused, EXACT, *problem]),
            (OFFSET, [*unused, *[IGNORED] * 6, EXACT]),
        )
        return _Bells(tuple(((share * error) ** 2, 1 / np.array(spans)) for share, spans in parts))


class _Process(GaussianProcessRegressor):  # type: ignore[misc]
    """Its covariance is fixed, so the likelihood, which is half of a fit, has no use."""

    def log_marginal_likelihood(self, *theta: Floats, **options: bool) -> float:
        return math.nan


class _Bells(Kernel):  # type: ignore[misc]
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
    """Scaled, and with two more columns: a one, and minus half of the squared length."""
    used = np.flatnonzero(scales)
    extended = np.ones((len(points), len(used) + 2))
    extended[:, :-2] = scaled = points[:, used] * scales[used]
    extended[:, square_at] = -0.5 * np.einsum("ij,ij->i", scaled, scaled)
    return extended


def _expected_gain(lead: Floats, deviation: Floats) -> Floats:
    z = lead / np.maximum(deviation, 1e-9)
    return np.asarray(lead * ndtr(z) + deviation * np.exp(-z * z / 2) / math.sqrt(2 * math.pi))


def _fastest(lesson: Lesson) -> list[tuple[Candidate, float]]:
    return sorted(lesson.trials, key=lambda trial: trial[1])[:MOST_TRIALS]
