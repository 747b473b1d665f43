"""How far from the reference a right kernel may be."""

import math
from dataclasses import dataclass, replace

from tiletune.space.problem import Problem

MARGIN = 2.0  # times the error of the vendor's routine, or of rounding alone if that is larger
QUANTIZED_MARGIN = 1.5
TYPICAL_ROUNDING = 0.425  # the root mean square of a rounding, as a share of the largest
SPLIT_F32_ERROR = 2.0**-21  # three tf32 products leave out the fourth, and the last two bits
FAST_ACCUM_DRIFT = 2.0**-21  # for each k: fp8 sums are cut to about 14 bits, always towards zero
LARGEST = {"f16": 65504.0, "bf16": 3.39e38, "f32": 3.4e38, "f64": 1.79e308}
NEAR_OVERFLOW = 0.98


@dataclass(frozen=True)
class Tolerance:
    """Limits on the error: `overall` on its norm, and `absolute + relative * |x|` on each x.

    Attributes:
        magnitude: The size of a typical output, given operands of unit variance.
        overflow: From this size on, an output may be infinite.
    """

    overall: float
    absolute: float
    relative: float
    magnitude: float
    overflow: float = math.inf

    def allows(self, error_squares: float, reference_squares: float, outputs: int) -> bool:
        """A few outputs make a noisy norm, and may cancel to nothing, so they get more room."""
        squares = max(reference_squares, min(outputs, 16) * self.magnitude**2)
        return error_squares <= squares * (self.overall * (1 + 4 / math.sqrt(outputs))) ** 2

    def for_special_values(self, problem: Problem) -> "Tolerance":
        """The limits where an output is one huge term, whose error no other terms average out."""
        numerics = problem.numerics
        if numerics.multiply.is_integer:
            return self
        in_sums = LARGEST[numerics.accumulator.real] * min(1, abs(problem.alpha) or 1)
        overflow = NEAR_OVERFLOW * min(in_sums, LARGEST[numerics.output.real])
        return replace(self, relative=4 * self.relative, overflow=overflow)


def rounding_error(problem: Problem) -> float:
    """The overall error that a kernel of the problem's precision cannot avoid."""
    numerics, dtype = problem.numerics, problem.numerics.multiply
    additions = problem.k * dtype.parts
    terms = [
        TYPICAL_ROUNDING * numerics.output.roundoff,
        TYPICAL_ROUNDING * numerics.accumulator.roundoff * math.sqrt(additions / 2),
    ]
    if dtype.name != dtype.storage:  # both factors are rounded on the way in
        terms.append(TYPICAL_ROUNDING * dtype.roundoff * math.sqrt(2))
    if numerics.b.packed and numerics.b.packed.codes != "e2m1":  # a code times its scale is rounded
        terms.append(TYPICAL_ROUNDING * dtype.roundoff)
    if dtype.real == "f32":
        terms.append(SPLIT_F32_ERROR)
    if numerics.fast_accum:
        terms.append(FAST_ACCUM_DRIFT * problem.k)
    return math.hypot(*terms)


def tolerance(problem: Problem, vendor_error: float = 0.0) -> Tolerance:
    """Integers have no error of rounding, so their limits are all 0."""
    numerics, dtype = problem.numerics, problem.numerics.multiply
    overall = MARGIN * max(vendor_error, rounding_error(problem))
    magnitude = math.sqrt(
        problem.alpha**2 * problem.k * dtype.parts + problem.beta**2 + problem.bias
    )
    if numerics.a.scaling:  # each of the two is up to 1.5
        magnitude *= 2.25
    relative = 2 * numerics.output.roundoff + overall
    return Tolerance(overall, 8 * overall * magnitude, relative, magnitude)


def layer_tolerance(problem: Problem, unfused_error: float, magnitude: float) -> Tolerance:
    """For a whole layer. Quantizing gives much the same error in every right kernel."""
    overall = unfused_error * (QUANTIZED_MARGIN if problem.scales else MARGIN)
    relative = 2 * problem.numerics.output.roundoff + overall
    return Tolerance(overall, 8 * overall * magnitude, relative, magnitude)
