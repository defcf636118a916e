"""Scaling curves: a power law for each arm, and the compute that it needs to match the baseline."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import stats


@dataclass
class PowerLaw:
    """A least-squares line through (log cost, log BPB), with a point for each run.

    A few sizes cannot show the floor that BPB approaches, so the line is used only over the costs that were run.
    """

    costs: NDArray
    centre: tuple[float, float]  # the means of both logarithms
    slope: float
    spread: float  # the sum of the squared distances of log cost from its mean
    variance: float  # of a run's log BPB around the line; NaN if there are too few runs to tell
    t: float  # the standard errors in a margin
    slope_margin: float

    @classmethod
    def fit(cls, costs: ArrayLike, bpbs: ArrayLike, sizes: ArrayLike, level: float) -> Self | None:
        """Each argument has an entry for each run. Return None if the sizes do not differ in cost."""
        costs, bpbs, count = np.asarray(costs), np.asarray(bpbs), len(np.unique(sizes))
        if count < 2 or min(costs.min(), bpbs.min()) <= 0 or costs.max() < 1.2 * costs.min():
            return None
        x, y = np.log(costs), np.log(bpbs)
        line = stats.linregress(x, y)
        errors = pd.Series(y - line.intercept - line.slope * x)
        bends = errors.groupby(np.asarray(sizes)).transform("mean")
        # More seeds average away their noise, but not a bend in the curve. So the larger of the two counts.
        parts = ((errors - bends, len(x) - count), (bends, count - 2))
        variance = max((np.square(each).sum() / freedom for each, freedom in parts if freedom), default=math.nan)
        t, spread = stats.t.isf(level / 2, len(x) - 2), len(x) * x.var()
        return cls(costs, (x.mean(), y.mean()), line.slope, spread, variance, t, t * math.sqrt(variance / spread))

    def at(self, costs: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """The fitted BPB, and the ends of its confidence interval."""
        offset = np.log(costs) - self.centre[0]
        margin = np.nan_to_num(self.t * np.sqrt(self.variance * (1 / len(self.costs) + offset**2 / self.spread)))
        line = self.centre[1] + self.slope * offset
        return np.exp(line), np.exp(line - margin), np.exp(line + margin)

    def log_cost_of(self, bpb: float) -> tuple[float, float]:
        """The log of the cost at which the line reaches `bpb`, and its margin, from Fieller's theorem."""
        offset = (math.log(bpb) - self.centre[1]) / self.slope
        doubt = (self.slope_margin / self.slope) ** 2  # below 1 if the line falls
        width = math.sqrt(self.variance * ((1 - doubt) / len(self.costs) + offset**2 / self.spread))
        return self.centre[0] + offset, (self.t * width / -self.slope + abs(offset) * doubt) / (1 - doubt)


@dataclass
class Match:
    """The cost of an arm as a multiple of the baseline's, at equal BPB. Without a ratio, `verdict` says why."""

    verdict: str
    bpb: float | None = None
    ratio: float | None = None
    low: float | None = None
    high: float | None = None


def match(ours: PowerLaw | None, baseline: PowerLaw | None) -> Match:
    """Compare the costs in the middle of the range of BPB that both were seen to reach."""
    if ours is None or baseline is None or math.isnan(ours.variance + baseline.variance):
        return Match("cannot tell: too few sizes or seeds")
    if any(law.slope + law.slope_margin >= 0 for law in (ours, baseline)):
        return Match("cannot tell: no clear slope")
    lows, highs = zip(
        *(law.at(np.array([law.costs.max(), law.costs.min()]))[0] for law in (ours, baseline)), strict=True
    )
    best, worst = max(lows), min(highs)
    if best > worst:
        return Match("cannot tell without extrapolating: its range of BPB does not meet the baseline's")
    bpb = math.sqrt(best * worst)
    (cost, margin), (base_cost, base_margin) = ours.log_cost_of(bpb), baseline.log_cost_of(bpb)
    gap, margin = cost - base_cost, min(math.hypot(margin, base_margin), 50)
    verdict = "within noise" if abs(gap) <= margin else "needs more" if gap > 0 else "needs less"
    return Match(verdict, bpb, math.exp(gap), math.exp(gap - margin), math.exp(gap + margin))
