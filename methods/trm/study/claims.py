"""The paper's findings as claims, judged on the `trm` study's tables."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from hwbed.core.claims import Claim, Evidence, check, claim_above, judge, mean_of
from hwbed.methods.shared.experiment.comparison import Comparison, compare, paired
from hwbed.methods.trm.bounds import NAMES, error_bounds
from hwbed.methods.trm.study.cells import CONTROL
from hwbed.methods.trm.study.settings import Training

_PAPERS_ARMS = ("trm-max", "trm-mean", "trm-combined")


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
    statement = "MixFP4 rollouts have a lower mean token KL than NVFP4's"
    lower = Comparison(statement, "mean_kl", "mixfp4", "nvfp4", "lower", "+.4f", by="format", over="prompts")
    # Every format answers the same prompts in the same order, so a prompt stands in for a repeat.
    yield from compare(responses.assign(repeat=responses.groupby("format").cumcount()), [lower])


def of_training(runs: pd.DataFrame, training: Training) -> Iterator[Claim]:
    """`runs` has a row per repeat, kind of rollouts and arm. Differences are paired by repeat."""
    control = runs[runs["rollouts"] == CONTROL]
    learns = claim_above("The on-policy control learns: its success rises", control["gain"], 0)
    yield learns
    for judged in _of_arms(runs, training):  # Where nothing learns, the arms say nothing.
        yield judged if learns.verdict == "holds" else replace(judged, verdict="inconclusive")


def _of_arms(runs: pd.DataFrame, training: Training) -> Iterator[Claim]:
    clipped = next((arm.name for arm in training.arms if arm.loss == "ppo"), None)
    masked = [arm.name for arm in training.arms if arm.loss == "trm" and not arm.name.startswith("loose-")]
    for rollout in training.rollouts:
        own, under = runs[runs["rollouts"] == rollout.name], f"With {rollout.name} rollouts,"
        gain, gap = (paired(own, measure, *own["arm"].unique()) for measure in ("gain", "gap"))
        if clipped:
            yield claim_above(f"{under} PPO clipping is unstable: its success falls", -gain[clipped], 0)
        for name in masked:
            arm = name if name in _PAPERS_ARMS else f"{name} (not the paper's setting)"
            yield claim_above(f"{under} {arm} learns", gain[name], 0)
            if clipped:
                yield claim_above(f"{under} {arm} ends above PPO clipping", gain[name] - gain[clipped], 0)
        if "trm-max" in gain and "uncorrected" in gain:
            lead = gain["trm-max"] - gain["uncorrected"]
            yield claim_above(f"{under} trm-max ends above no correction", lead, 0)
        if clipped and "trm-max" in masked:
            statement = f"{under} trm-max keeps a smaller log-perplexity gap than PPO clipping"
            yield claim_above(statement, gap[clipped] - gap["trm-max"], 0, "+.4f")
        for half in ("loose-max", "loose-mean"):
            if half in gain and "trm-combined" in gain:
                lead = gain["trm-combined"] - gain[half]
                yield claim_above(f"{under} trm-combined ends above {half}", lead, 0)
