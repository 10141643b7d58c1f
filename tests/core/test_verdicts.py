import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hwbed.core.claims import (
    Evidence,
    claim_above,
    claim_between,
    control_claim,
    headline_claim,
    median_interval,
    unless_by_chance,
)
from hwbed.core.display.headlines import Finding
from hwbed.core.winners import winner_changes
from hwbed.methods.shared.experiment.comparison import Comparison, decide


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


@pytest.mark.parametrize(
    ("low", "high", "control_low", "verdict", "sentence"),
    [
        (1, 9, 1, "holds", "A beats B."),
        (-9, 4, 1, "fails", "A does not beat B."),
        (1, 4, 1, "fails", "A beats B, but by too little to matter."),
        (-1, 9, 1, "inconclusive", "This run cannot tell whether A beats B."),
        (0, 0, 1, "inconclusive", "This run cannot tell whether A beats B."),
        (np.nan, np.nan, 1, "inconclusive", "This run cannot tell whether A beats B."),
        (1, 9, -1, "inconclusive", "This run cannot tell whether A beats B."),
        (-9, 4, -1, "inconclusive", "This run cannot tell whether A beats B."),
    ],
)
def test_a_headline_needs_its_control_and_alone_opens_the_report(low, high, control_low, verdict, sentence):
    control = control_claim("known", Evidence(5, control_low, 9, 8), "g")
    main = headline_claim("main", Evidence((low + high) / 2, low, high, 8), "g", matters=5, control=control)
    assert (main.verdict, main.role, control.role) == (verdict, "headline", "control")
    details = [claim_above("", [1, 1, 1], 0), claim_above("", [1, 1, 1], 2)]
    assert Finding("A", "beat", "B").headline([*details, control, main]) == sentence


def test_arms_decide_a_headline_only_beside_the_controls_arm():
    scores = {"old": [0, 10, 20], "new": [2, 12.1, 21.9], "told": [3, 13.1, 22.9]}
    runs = pd.DataFrame(scores).rename_axis("repeat").reset_index().melt("repeat", var_name="arm")
    pair = Comparison("", "value", "new", "old"), Comparison("", "value", "told", "old")

    def verdicts(table, matters):
        return [each.verdict for each in decide(table, *pair, matters=matters)]

    assert verdicts(runs, 1) == ["holds", "holds"]
    assert verdicts(runs, 3) == ["fails", "holds"]
    assert verdicts(runs[runs["arm"] != "told"], 1) == ["inconclusive", "inconclusive"]
    assert verdicts(runs[runs["arm"] != "new"], 1) == []


def test_an_open_headline_says_how_large_a_run_would_decide_it():
    control = control_claim("known", Evidence(3, 2, 4, 10), "+.1f")
    judged = headline_claim("main", Evidence(0.5, -1.5, 2.5, 10), "+.1f", matters=1, control=control)
    assert judged.verdict == "inconclusive"
    assert judged.measured.endswith("about 160 seeds would decide it")  # Four times narrower.
