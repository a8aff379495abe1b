"""95% confidence intervals for a mean score."""

import math
import statistics
from collections.abc import Sequence

import mpmath

_TAILS = 0.05
_Z = statistics.NormalDist().inv_cdf(1 - _TAILS / 2)


def interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """Wilson's where every score is 0 or 1, and otherwise Student's, which needs two scores."""
    count = len(scores)
    if count and set(scores) <= {0, 1}:
        return _wilson(statistics.fmean(scores), count)
    if count < 2:
        return None
    mean, margin = statistics.fmean(scores), _t(count - 1) * statistics.stdev(scores) / math.sqrt(count)
    return mean - margin, mean + margin


def _wilson(share: float, count: int) -> tuple[float, float]:
    pull = _Z**2 / count
    middle = (share + pull / 2) / (1 + pull)
    margin = _Z * math.sqrt((share * (1 - share) + pull / 4) / count) / (1 + pull)
    # The ends are exact at a share of 0 or 1, where rounding could leave the share outside them.
    return middle - margin if share > 0 else 0.0, middle + margin if share < 1 else 1.0


def _t(freedom: int) -> float:
    """The value beyond which Student's distribution has `_TAILS` of its mass, on both sides together."""

    def excess(t: float) -> float:
        return 1 - mpmath.betainc(0.5, freedom / 2, 0, t * t / (t * t + freedom), regularized=True) - _TAILS

    return float(mpmath.findroot(excess, (_Z, 13), solver="bisect", tol=1e-12))
