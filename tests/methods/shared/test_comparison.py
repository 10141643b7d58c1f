import pandas as pd
import pytest

from hwbed.methods.shared.experiment.comparison import Comparison, compare


def runs(**arms):
    rows = [(seed, arm, value) for arm, values in arms.items() for seed, value in enumerate(values)]
    return pd.DataFrame(rows, columns=["repeat", "arm", "loss"]).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("better", "verdict", "mean"), [("lower", "holds", "+1.1"), ("higher", "fails", "-1.1")]
)
def test_arms_are_paired_by_seed_and_a_seed_with_one_arm_is_left_out(better, verdict, mean):
    table = runs(ours=[10, 50, 90, 0], theirs=[11, 51.1, 91.2])
    (claim,) = compare(table, [Comparison("Ours is better", "loss", "ours", "theirs", better, "+.1f")])
    assert claim.verdict == verdict
    assert claim.measured.startswith(mean) and claim.measured.endswith("3 seeds)")


def test_an_arm_that_never_ran_gives_no_claim_and_two_seeds_give_no_verdict():
    comparisons = [Comparison(rival, "loss", "ours", rival) for rival in ("absent", "theirs")]
    (claim,) = compare(runs(ours=[5, 6], theirs=[1, 2]), comparisons)
    assert (claim.statement, claim.verdict) == ("theirs", "inconclusive")


@pytest.mark.parametrize(("seeds", "verdict"), [(4, "inconclusive"), (6, "holds")])
def test_small_counts_need_a_sign_test_too(seeds, verdict):
    table = runs(ours=[2] * seeds, theirs=[1] * seeds)
    (claim,) = compare(table, [Comparison("More", "loss", "ours", "theirs", is_count=True)])
    assert claim.verdict == verdict
