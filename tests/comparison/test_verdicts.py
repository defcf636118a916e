"""Verdicts, held against simulated scores. docs/compare.md quotes these rates."""

import numpy as np
import pytest
from scipy import stats

from lm_lightning.comparison.verdicts import gap_to_first


def simulated(noise, seeds, gap=0.0, trials=400):
    """For each trial, the gaps of the arms that did not come first. The last arm is truly worse by `gap`."""
    rng = np.random.default_rng(1)
    for _ in range(trials):
        scores = rng.normal(size=(len(noise), seeds)) * np.array(noise)[:, None] + rng.normal(size=seeds)
        scores[-1] += gap
        order = scores.mean(1).argsort()
        yield {arm: gap_to_first(scores[order], place) for place, arm in enumerate(order) if place}


def share_called_worse(trials, arm=None):
    return np.mean([any(gap.verdict == "worse" and arm in (None, n) for n, gap in gaps.items()) for gaps in trials])


@pytest.mark.parametrize("noise", [[1] * 6, [5] + [1] * 5, [100] + [1] * 5, [5, 5, 5, 1, 1, 1]])
def test_among_equal_arms_one_table_in_twenty_has_a_false_verdict(noise):
    wrong = round(1000 * share_called_worse(simulated(noise, 3, trials=1000)))
    assert stats.binomtest(wrong, 1000, 0.05, alternative="greater").pvalue > 0.05


def test_a_real_gap_is_found_even_beside_a_wild_arm():
    assert share_called_worse(simulated([1] * 6, 3, gap=4), arm=5) > 0.7
    assert share_called_worse(simulated([1000] + [1] * 5, 3, gap=100, trials=100), arm=5) > 0.4
    scores = np.array([[2.0, 2.011, 2.02], [2.5, 2.51, 2.521], [4.0, 9.0, 6.0]])
    assert gap_to_first(scores, 1).verdict == "worse"


@pytest.mark.parametrize("seeds", [2, 3, 12, 200])
def test_the_margin_of_two_arms_is_that_of_scipys_paired_t_test(seeds):
    scores = np.random.default_rng(seeds).normal(2, 0.1, (2, seeds))
    gap = gap_to_first(scores, 1)
    low, high = stats.ttest_rel(scores[1], scores[0]).confidence_interval(0.95)
    assert (gap.size, gap.margin) == pytest.approx(((low + high) / 2, (high - low) / 2))


def test_the_seeds_that_it_asks_for_find_the_gap_about_four_times_in_five():
    gap = gap_to_first(np.array([[0, 0, 0], [1 - 2**0.5, 1, 1 + 2**0.5]]), 1)  # as from two arms with noise 1
    assert gap.verdict == "within noise"
    assert 0.7 < share_called_worse(simulated([1, 1], gap.seeds_needed, gap=1), arm=1) < 0.9


def test_only_the_seeds_that_both_finished_are_paired_and_one_cannot_tell():
    scores = np.array([[1, 2, 3], [np.nan, 2.5, 3.5], [np.nan, np.nan, 50]])
    assert (gap_to_first(scores, 1).size, gap_to_first(scores, 1).margin) == pytest.approx((0.5, 0))
    assert gap_to_first(scores, 2).verdict == "cannot tell"


def test_with_one_shared_seed_the_gap_is_that_seeds():
    gap = gap_to_first(np.array([[1.0, 3.0], [np.nan, 3.5]]), 1)
    assert (gap.size, gap.verdict) == (0.5, "cannot tell")
