"""The `mmfld` study's claims, judged from its tables."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hwbed.core.claims import Claim, claim_above, claim_between, judge, mean_of, undecided
from hwbed.methods.mmfld.names import NEAR, TRAPPED_SHARE
from hwbed.methods.mmfld.study.exact import Law
from hwbed.methods.shared.experiment.comparison import Comparison, compare

MEAN_TOLERANCE = 0.003
STABLE = "the stable step (ours)"


def _within(statement: str, samples: ArrayLike, exact: float, share: float, style: str) -> Claim:
    """Judge "the mean is within `share` of `exact`" by a 95% t interval over seeds."""
    reach = abs(exact) * share
    expected = f"{exact:{style}}, within {share:.0%}"
    if not np.isfinite(samples).all():
        return undecided(statement, expected, "too few points to fit")
    return claim_between(statement, expected, samples, exact - reach, exact + reach, style)


def of_simplex(runs: pd.DataFrame, law: Law) -> Iterator[Claim]:
    for scheme, own in runs[runs["scheme"] != "projected"].groupby("scheme", sort=False):
        who = f"With the {str(scheme).replace('euler', 'Euler')} step, {own['particles'].max():,} particles"
        statement = f"{who} reach the exact mean"
        expected = f"within {MEAN_TOLERANCE} in every coordinate"
        yield judge(statement, mean_of(own["mean_error"]), ".4f", below=MEAN_TOLERANCE, expected=expected)
        if scheme == "stable":
            statement = f"{who} have the exact mass within {NEAR} of the boundary"
            yield _within(statement, own["near_boundary"], law.near_boundary, 0.2, ".3%")


def of_rates(runs: pd.DataFrame, exact: float) -> Iterator[Claim]:
    yield _within("With F = 0, the mean relaxes at the exact rate λd", runs["free_rate"], exact, 0.1, ".3f")
    if runs["interacting_rate"].notna().all():
        statement = "With the paper's F, the mean relaxes faster than λd"
        yield claim_above(statement, runs["interacting_rate"], exact, ".3f")


def slopes(runs: pd.DataFrame, x: str, y: str) -> list[float]:
    """Return each seed's slope on logarithmic axes."""
    return [
        np.polyfit(np.log(own[x]), np.log(own[y]), 1)[0] if len(own) > 1 else math.nan
        for _, own in runs.groupby("repeat")
    ]


def of_scaling(runs: pd.DataFrame) -> Iterator[Claim]:
    finest = runs[runs["step_size"] == runs["step_size"].min()]
    at = f"At η = {runs['step_size'].min():g}, the mean's"
    for name, words in (("squared_error", "squared error"), ("variance", "variance, without the bias,")):
        yield _within(f"{at} {words} falls as 1/N", slopes(finest, "particles", name), -1, 0.25, ".2f")
    biases = slopes(runs[runs["particles"] == runs["particles"].max()], "step_size", "bias")
    if np.isfinite(biases).all():
        yield claim_above("The mean's bias grows with η: its slope on logarithmic axes", biases, 0, ".2f")


def _beats_projection(statement: str, runs: pd.DataFrame, scheme: str, measure: str) -> Iterator[Claim]:
    style = "+.4f" if measure == "value" else "+.3f"
    return compare(runs, [Comparison(statement, measure, scheme, "projected", "lower", style, by="scheme")])


def of_comparison(runs: pd.DataFrame, best: pd.DataFrame, lowest: pd.DataFrame) -> Iterator[Claim]:
    """`best` has each arm at the step size that gives its least distance, and `lowest` its least F."""
    for problem, own in best.groupby("problem", sort=False):
        on = f"On the {problem},"
        for scheme, name in (("stable", STABLE), ("euler", "the Euler step")):
            statement = f"{on} {name} ends nearer the exact law than projection, each at its best η"
            yield from _beats_projection(statement, own, scheme, "distance")
        by_value = lowest[lowest["problem"] == problem]
        if problem in ("simplex", "spectraplex"):
            statement = f"{on} the Euler step ends at a lower F than projection, each at its best η for F"
            yield from _beats_projection(statement, by_value, "euler", "value")
        projected = by_value[by_value["scheme"] == "projected"]
        if problem == "spectraplex" and len(projected):
            first, exact = projected["first_value"], projected["exact_value"]
            left = (projected["value"] - exact) / (first - exact)
            statement = f"{on} projection makes almost no progress: the share of F − F* that it leaves"
            yield claim_above(statement, left, 0.5, ".0%")
        euler = runs[(runs["problem"] == problem) & (runs["scheme"] == "euler")]
        if len(euler):
            worst = euler.groupby("step_size")["on_boundary"].mean().idxmax()
            trapped = mean_of(euler.loc[euler["step_size"] == worst, "on_boundary"])
            statement = f"{on} the Euler step traps no particles on the boundary, at any η tried"
            judged = judge(statement, trapped, ".1%", below=TRAPPED_SHARE)
            yield replace(judged, measured=f"{judged.measured} at η = {worst:g}") if trapped.value else judged


def of_network(best: pd.DataFrame) -> Iterator[Claim]:
    for scheme, name in (("stable", "The stable step (ours)"), ("euler", "The Euler step")):
        statement = f"{name} lowers the network's mean training loss below projection's, at their best η"
        yield from _beats_projection(statement, best, scheme, "mean_loss")


def own_limits(runs: pd.DataFrame) -> dict[str, float]:
    """Return what each figure of a sound run stays under."""
    chance = runs["chance_distance"].max()
    return {"tight_cloud_distance": chance, "half_step_distance": chance, "on_boundary": TRAPPED_SHARE}


def of_own(runs: pd.DataFrame) -> Iterator[Claim]:
    statements = (
        ("A run from a tight cloud ends at the same law: their distance", ".3f"),
        ("A run at half the step size ends at the same law: their distance", ".3f"),
        ("No mass is left on the boundary", ".1%"),
    )
    for (statement, style), (name, limit) in zip(statements, own_limits(runs).items(), strict=True):
        yield judge(statement, mean_of(runs[name]), style, below=limit)
