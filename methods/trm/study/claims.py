"""The paper's findings as claims, judged on the `trm` study's tables."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from hwbed.core.claims import Claim, Evidence, check, claim_above, judge, mean_of
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide
from hwbed.methods.trm.bounds import NAMES, error_bounds
from hwbed.methods.trm.study.cells import ON_POLICY
from hwbed.methods.trm.study.settings import Training


def of_bounds(bounds: pd.DataFrame) -> Iterator[Claim]:
    for row in bounds.to_dict("records"):
        yield check(
            f"The {row['bound']} bound holds under the worst rewards",
            "no violation",
            f"{row['violations']:,} in {row['pairs']:,} pairs; at most {row['closest_share']:.1%} of it",
            holds=not row["violations"],
        )


def _tightest_bound(row: Mapping[Any, Any], responses: pd.DataFrame) -> Evidence:
    """The interval has no upper end, since the true δ may be far above a sample's largest KL."""
    total = mean_of(responses["mean_kl"] * responses["tokens"], "responses")
    low = math.nan
    if math.isfinite(total.low):
        low = error_bounds(row["length"], row["max_kl"], sequence_kl=max(total.low, 0)).tightest
    return total._replace(value=min(row[name] for name in NAMES), low=low, high=math.inf)


def of_mismatch(longest: pd.DataFrame, responses: pd.DataFrame) -> Iterator[Claim]:
    for row in longest.to_dict("records"):
        yield judge(
            f"With {row['format']} rollouts of {row['length']:,} tokens, the tightest bound is not vacuous",
            _tightest_bound(row, responses[responses["format"] == row["format"]]),
            ",.2f",
            below=1,
            expected="below 1, the range of the rewards",
        )


def _beats(statement: str, arm: str, rival: str) -> Comparison:
    return Comparison(f"{statement} in late success", "late_success", arm, rival)


def of_training(runs: pd.DataFrame, training: Training) -> Iterator[Claim]:
    """`runs` has a row per repeat, kind of rollouts and arm. The stalest rollouts are judged."""
    own = runs[runs["rollouts"].isin([training.stalest.name, ON_POLICY])]
    under = f"With {training.stalest.name} rollouts,"
    masked, clipped, uncorrected = map(training.first_arm, ("trm", "ppo", "uncorrected"))
    if masked and clipped:
        headline = _beats(f"{under} {masked.name} beats PPO clipping", masked.name, clipped.name)
        control = _beats("Fresh rollouts beat PPO clipping on those", ON_POLICY, clipped.name)
        yield from decide(own, headline, control, matters=training.matters)
    if masked:
        others = [arm.name for arm in training.arms if arm not in (masked, clipped)]
        yield from compare(
            own, [_beats(f"{under} {masked.name} beats {arm}", masked.name, arm) for arm in others]
        )
    for arm in (uncorrected, clipped):
        if arm and len(falls := own.loc[own["arm"] == arm.name, "fall"]):
            yield claim_above(f"{under} {arm.name} degrades: it ends below its first half's best", falls, 0)
