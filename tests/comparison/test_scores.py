import numpy as np
import pytest
from scipy import stats

from lm_lightning.comparison.scores import findings, paired_gap


@pytest.mark.parametrize("seeds", [2, 3, 12, 200])
def test_the_margin_is_that_of_scipys_paired_t_test(seeds):
    ours, theirs = np.random.default_rng(seeds).normal(2, 0.1, (2, seeds))
    gap = paired_gap(dict(enumerate(ours.tolist())), dict(enumerate(theirs.tolist())))
    low, high = stats.ttest_rel(ours, theirs).confidence_interval(0.95)
    assert (gap.size, gap.margin) == pytest.approx(((low + high) / 2, (high - low) / 2))


def test_a_gap_within_the_noise_is_told_from_one_beyond_it(ranked):
    standings = ranked({"far": [2.50, 2.61, 2.70], "near": [2.05, 2.08, 2.23], "top": [2.0, 2.1, 2.2]})
    assert [standing.name for standing in standings] == ["top", "near", "far"]
    assert (standings[0].bpb, standings[0].spread) == pytest.approx((2.1, 0.1))
    ahead, unsure = findings(standings)
    assert "top is ahead of far by" in ahead
    assert "top to near is within the noise" in unsure


def test_one_seed_cannot_tell_however_wide_the_gap(ranked):
    standings = ranked({"a": [1.0], "b": [5.0]})
    assert standings[0].spread is None and standings[1].gap.margin is None
    assert findings(standings)[0].startswith("One seed cannot tell")


def test_only_the_seeds_that_both_finished_are_paired(ranked):
    standings = ranked({"a": [1.0, 2.0, 3.0], "b": [None, 2.5, 3.5], "never": [None]})
    assert [standing.name for standing in standings] == ["a", "b"]
    assert (standings[1].gap.size, standings[1].gap.margin) == (0.5, 0)
    assert findings(standings)[-1].startswith("b's mean leaves out its failed runs")


def test_a_validation_between_two_speed_rows_gets_its_time_and_flops(ranked):
    (curve,) = ranked({"a": [2.0]})[0].curves("val/bpb")
    assert {key: values.tolist() for key, values in curve.items()} == {
        "val/bpb": [3.0, 2.0],
        "train/tokens": [200, 400],
        "perf/flops": [2e6, 4e6],
        "perf/train_seconds": [3.0, 7.0],
    }
