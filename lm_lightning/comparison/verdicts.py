"""Tells a gap between two arms from the noise between seeds. Among equal arms, one table in twenty has a false verdict.

A seed gives every arm the same windows, so arms are compared seed by seed. The margin starts as that of Tukey's test,
which pools the noise of all arms and so has power with few seeds. Pooling misleads if some arms are noisier, so:

- The margin has a floor, from the noise of the two arms. It protects a noisy arm from a false verdict.
- It has a ceiling, from a strict paired t-test. So a noisy arm cannot hide the clear gaps between the others.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

LEVEL = 0.05
SIMULATED, SIMULATED_LEVEL = 10_000, 0.042  # below LEVEL, to allow for the simulation's own error
MOST_SEEDS = 100


@dataclass
class Gap:
    """A difference in BPB from the best arm, as `size` ± `margin`. One seed gives no margin."""

    size: float
    margin: float | None = None
    seeds_needed: int | None = None  # to find a true gap of this size four times in five; None if over MOST_SEEDS

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "cannot tell"
        return "worse" if self.size > self.margin else "within noise"


def gap_to_first(scores: NDArray, arm: int) -> Gap:
    """`scores` is (arms, seeds), with the best arm first and NaN for a missing run."""
    is_paired = np.isfinite(scores[0] + scores[arm])
    if is_paired.sum() == 1:
        return Gap(float(np.nansum(scores[arm] - scores[0])))
    if not is_paired.any():
        return Gap(float(np.nanmean(scores[arm]) - np.nanmean(scores[0])))
    table = np.vstack([scores[[0, arm]], np.delete(scores, [0, arm], 0)])[:, is_paired]
    table = table[np.isfinite(table).all(1)]
    arms, seeds = table.shape
    size, paired, own, pooled = (float(each[0, 1]) for each in _statistics(table[None], np.array([0])))
    tukey, floor = _multiples(arms, seeds)
    margin = min(max(tukey * pooled, floor * own), _ceiling(len(scores), seeds) * paired) / np.sqrt(seeds)

    more = np.arange(seeds + 1, MOST_SEEDS + 1)  # Bonferroni's margin stands in for the simulated one
    margins = np.minimum(_t(LEVEL / (arms - 1), more) * max(paired, pooled), _ceiling(arms, more) * paired)
    enough = more[margins + stats.norm.ppf(0.8) * paired < size * np.sqrt(more)]
    return Gap(size, float(margin), int(enough[0]) if len(enough) else None)


def _statistics(tables: NDArray, best: NDArray) -> tuple[NDArray, ...]:
    """For (tables, arms, seeds): each arm's gap to its table's `best`, and three standard deviations for that gap.

    They are that of the pair's differences, that of the noisier of the two arms, and that of all pairs together.
    """
    index, arms = np.arange(len(tables)), tables.shape[1]
    differences = tables - tables[index, best, None]
    spreads = (tables - tables.mean(1, keepdims=True)).std(2, ddof=1) * arms / (arms - 1)  # against the others' mean
    own = np.maximum(spreads, spreads[index, best, None])
    pooled = np.sqrt(2 * np.square(spreads).mean(1, keepdims=True) * (arms - 1) / arms)
    return differences.mean(2), differences.std(2, ddof=1), own, np.broadcast_to(pooled, own.shape)


def _t(level: float, seeds: ArrayLike) -> NDArray:
    """The standard errors in the margin of a paired t-test."""
    return stats.t.isf(level / 2, np.subtract(seeds, 1))


def _ceiling(arms: int, seeds: ArrayLike) -> NDArray:
    """Bonferroni's test of all pairs, with a fifth of the level."""
    return _t(LEVEL / 5 / (arms * (arms - 1) / 2), seeds)


@cache
def _multiples(arms: int, seeds: int) -> tuple[float, float]:
    """Tukey's multiple, and the floor's: the least that holds the level in simulations with some noisy arms."""
    if arms == 2:  # the paired t-test is exact
        return float(_t(LEVEL, seeds)), 0.0
    tukey = stats.studentized_range.isf(LEVEL, arms, (arms - 1) * (seeds - 1)) / np.sqrt(2)
    noise, floor = np.random.default_rng(0).normal(size=(SIMULATED, arms, seeds)), 0.0
    for noisy in np.unique(np.geomspace(1, arms, 6).round()):
        for quiet in (0.01, 0.2):
            tables = noise * np.where(np.arange(arms) < noisy, 1, quiet)[:, None]
            sizes, paired, own, pooled = _statistics(tables, tables.mean(2).argmin(1))
            sizes *= np.sqrt(seeds)
            needed = np.where(sizes > tukey * pooled, sizes / own, 0)  # the floor that would stop each false verdict
            needed[sizes > _ceiling(arms, seeds) * paired] = np.inf
            floor = max(floor, np.quantile(needed.max(1), 1 - SIMULATED_LEVEL, method="higher"))
    return float(tukey), float(floor)
