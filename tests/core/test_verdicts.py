import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hwbed.core.claims import claim_above, claim_between, median_interval, unless_by_chance
from hwbed.core.winners import winner_changes


def test_a_claim_holds_exactly_when_scipys_interval_clears_the_bound():
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(100):
        samples = rng.normal(rng.normal(0, 2), 1, 4)
        low, high = stats.ttest_1samp(samples, 0).confidence_interval()
        verdict = claim_above("", samples, 0.5).verdict
        assert verdict == ("holds" if low > 0.5 else "fails" if high <= 0.5 else "inconclusive")
        verdicts.add(verdict)
    assert len(verdicts) == 3


@pytest.mark.parametrize(("pairs", "verdict"), [(0, "inconclusive"), (5, "inconclusive"), (6, "holds")])
def test_agreeing_seeds_need_six_pairs_that_differ(pairs, verdict):
    """Six heads in a row are the first run with a two-sided chance under 5%."""
    assert unless_by_chance(claim_above("", [1, 1, 1], 0), [1] * pairs + [0] * 9).verdict == verdict


@pytest.mark.parametrize("count", [6, 9, 30, 101])
def test_the_medians_interval_is_scipys(count):
    samples = np.random.default_rng(0).lognormal(size=count)
    assert median_interval(samples)[1:] == tuple(stats.quantile_test(samples).confidence_interval())


def test_one_seed_or_a_tie_in_all_settles_nothing():
    assert claim_above("", [0, 0, 0], 0).verdict == "inconclusive"
    assert claim_above("", [100], 0).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("b", "higher", "log", "expected"),
    [
        ([5, 8, 12.5], True, False, [(10, "a", "b")]),
        ([5, 8, 12.5], True, True, [(8, "a", "b")]),
        ([5, 8, 12.5], False, False, [(10, "b", "a")]),
        ([8, 12.5, 8], True, False, [(2.5, "a", "b"), (10, "b", "a")]),
        ([9.95, 10.05, 9.95], True, False, []),
        ([11, 12, 13], True, False, []),
        ([10, 10, 20], True, False, [(4.18, "tie", "b")]),
    ],
)
def test_where_the_winner_changes(b, higher, log, expected):
    changes = winner_changes(pd.DataFrame({"a": [10] * 3, "b": b}, index=[1, 4, 16]), higher, log=log)
    assert [(round(at, 1), *names) for at, *names in changes] == [
        (round(at, 1), *names) for at, *names in expected
    ]


@pytest.mark.parametrize(
    ("least", "most", "verdict"),
    [(-0.5, 4.5, "holds"), (0, 4.5, "inconclusive"), (1, 3, "inconclusive"), (4.5, 9, "fails")],
)
def test_a_range_must_hold_the_whole_interval(least, most, verdict):
    """Student's t with two degrees of freedom puts the mean of 1, 2 and 3 between -0.484 and 4.484."""
    assert claim_between("", "", [1, 2, 3], least, most, ".1f").verdict == verdict
    assert claim_between("", "", [2], least, most, ".1f").verdict == "inconclusive"
