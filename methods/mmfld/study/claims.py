"""The `mmfld` study's claims, judged from its tables."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hwbed.core.claims import Claim, all_of, claim_above, claim_between, judge, mean_of, undecided
from hwbed.methods.mmfld.names import CONTROL, NEAR, TRAPPED_SHARE
from hwbed.methods.mmfld.study.exact import Law
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide

MEAN_TOLERANCE = 0.003
DISTANCE_THAT_MATTERS = 0.02
"""Two points of probability, in the worst of the statistics that are compared."""
LOSS_THAT_MATTERS = 0.05
"""As a share of projection's."""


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


def _lower(
    statement: str, measure: str, scheme: str, rival: str = "projected", style: str = "+.3f"
) -> Comparison:
    return Comparison(statement, measure, scheme, rival, "lower", style, by="scheme")


def nearer(problem: str) -> Comparison:
    statement = f"On the {problem}, the stable step (ours) ends nearer the exact law than projection"
    return _lower(f"{statement}, each at its best η", "distance", "stable")


def _of_euler(problem: str, best: pd.DataFrame, lowest: pd.DataFrame) -> Iterator[Claim]:
    statement = (
        f"On the {problem}, the Euler step ends at a lower F than projection, each at its best η for F"
    )
    yield from compare(lowest, [_lower(statement, "value", "euler", style="+.4f")])
    if len(euler := best[best["scheme"] == "euler"]):
        step_size = euler["step_size"].iloc[0]
        statement = f"On the {problem}, the Euler step traps no particles on the boundary, at its best η"
        judged = judge(statement, mean_of(euler["on_boundary"]), ".1%", below=TRAPPED_SHARE)
        yield replace(judged, measured=f"{judged.measured} at η = {step_size:g}")


def of_comparison(best: pd.DataFrame, lowest: pd.DataFrame, first: str, *, decides: bool) -> Iterator[Claim]:
    """`best` has each arm at the step size that gives its least distance, and `lowest` its least F."""
    own = best[best["problem"] == first]
    if decides:
        known = (
            f"On the {first}, the stable step ends nearer the exact law than with an eighth of its particles"
        )
        control = _lower(known, "distance", "stable", CONTROL)
        yield from decide(own, nearer(first), control, matters=DISTANCE_THAT_MATTERS)
    else:
        yield from compare(own, [nearer(first)])
    others = best[best["problem"] != first].groupby("problem", sort=False)
    if parts := [each for name, rows in others for each in compare(rows, [nearer(str(name))])]:
        names = "; ".join(str(name) for name, _ in others)
        yield all_of(
            f"The stable step also ends nearer than projection on the other problems ({names})", *parts
        )
    yield from _of_euler(first, own, lowest[lowest["problem"] == first])
    projected = lowest[(lowest["problem"] == "spectraplex") & (lowest["scheme"] == "projected")]
    if len(projected):
        exact = projected["exact_value"]
        left = (projected["value"] - exact) / (projected["first_value"] - exact)
        statement = (
            "On the spectraplex, projection makes almost no progress: the share of F − F* that it leaves"
        )
        yield claim_above(statement, left, 0.5, ".0%")


def of_network(best: pd.DataFrame, *, decides: bool) -> list[Claim]:
    unit = best.loc[best["scheme"] == "projected", "mean_loss"].mean()
    runs, lowers = best.assign(loss=best["mean_loss"] / unit), "lowers the network's mean training loss"
    stable, euler = (
        _lower(f"{name} {lowers} below projection's, at their best η", "loss", scheme, style="+.1%")
        for scheme, name in (("stable", "The stable step (ours)"), ("euler", "The Euler step"))
    )
    if not decides:
        return list(compare(runs, [stable, euler]))
    known = "The network's mean training loss is lower over the whole run than over a run 25% shorter"
    control = _lower(known, "loss", "stable", CONTROL, "+.1%")
    return [*decide(runs, stable, control, matters=LOSS_THAT_MATTERS), *compare(runs, [euler])]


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
