"""The paper's claims, tried on this run's training and constants, and the closed form's check."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, check, claim, claim_above, control_claim, headline_claim, judge, mean_of
from hwbed.methods.moe.bound import Bound
from hwbed.methods.moe.fit import Fit
from hwbed.methods.moe.study.choice import Choice
from hwbed.methods.moe.study.settings import Training
from hwbed.methods.moe.study.training import LONGER, LONGER_BY, MAIN

MATTERS = 0.05
"""The least fall in loss that would matter. On the toy, a quarter more steps buys about as much."""
_BUDGETS = {"flops": "FLOPs", "time": "measured time"}


def tuned_losses(runs: pd.DataFrame) -> "pd.Series[float]":
    """Return each seed's log loss with the arm, K and rate that is best on the other seeds.

    So no seed chooses its own winner. What diverged or failed on any seed is not chosen.
    """
    table = runs.pivot(index="seed", columns=["arm", "k", "rate"], values="loss")
    losses = np.log(table.to_numpy(float))
    losses = losses[:, np.isfinite(losses).all(axis=0)]
    if not losses.size:
        return pd.Series(dtype=float)
    others = losses.sum(axis=0) - losses if len(losses) > 1 else losses
    return pd.Series(losses[np.arange(len(losses)), others.argmin(axis=1)], table.index)


def _gains(better: pd.DataFrame, worse: pd.DataFrame) -> "pd.Series[float]":
    return (tuned_losses(worse) - tuned_losses(better)).dropna()


def _trained(runs: pd.DataFrame, training: Training) -> Iterator[Claim]:
    least, second, *_, most = training.trained_ks
    for budget in sorted(training.budgets, key=lambda each: each != training.judged_budget):
        own = runs[runs["budget"] == budget]
        main, ends = own[own["arm"] == MAIN], own[own["k"].isin([least, most])]
        inner = main[~main["k"].isin([least, most])]
        statement = (
            f"At equal {_BUDGETS[budget]}, a K in between reaches a lower validation loss than both "
            f"K = {least} and K = {most}, each with its best rate"
        )
        gate = ", and K = 1 with its best gate" if (ends["arm"] != MAIN).any() else ""
        fairest = f"{statement}{gate} (log ratio)"
        if budget == training.judged_budget:
            known = _gains(own[own["arm"] == LONGER], main[main["k"] == second])
            longer = f"{LONGER_BY:.0%} more steps lower the validation loss at K = {second} (log ratio)"
            control = control_claim(longer, mean_of(known), "+.1%")
            yield headline_claim(
                fairest, mean_of(_gains(inner, ends)), "+.1%", matters=MATTERS, control=control
            )
            yield control
        else:
            yield claim_above(fairest, _gains(inner, ends), 0)
    equal = runs[runs["budget"] == "steps"]
    for small in (least, second):
        gains = _gains(equal[equal["k"] == most], equal[equal["k"] == small])
        yield claim_above(
            f"At equal steps, K = {most} reaches a lower loss than K = {small} (log ratio)", gains, 0
        )


def _held_out(fit: Fit) -> Claim:
    statement = f"The bound's form predicts the {fit.quantity} at a held-out K better than one without K"
    expected = f"an error below {fit.blind_error:.1%}"
    judged = judge(statement, fit.advantage, "+.1%", above=1e-9, expected=expected)
    return replace(judged, measured=f"{fit.held_out_error:.1%}, an advantage of {judged.measured}")


def _of_the_bound(bound: Bound, fixed_cost: float) -> Iterator[Claim]:
    values = bound.at_flops(np.arange(1, bound.experts + 1), 1, fixed_cost)
    closed = bound.integer_k(fixed_cost)
    yield check(
        "The closed-form K* by FLOPs is the best of every K from 1 to M",
        f"K = {values.argmin() + 1}",
        f"K = {closed}",
        holds=bool(values[closed - 1] <= values.min() * (1 + 1e-12)),
    )
    yield claim(
        "At equal FLOPs and no fixed cost, the bound is convex in K from 1 to M",
        f"convex up to K = {bound.experts}",
        f"up to {bound.convex_up_to:.3g}",
        holds=bound.convex_up_to >= bound.experts,
    )


def claims(choice: Choice) -> Iterator[Claim]:
    if choice.evidence.is_trained:
        yield from _trained(choice.evidence.runs, choice.settings.training)
    if choice.evidence.fit:
        yield _held_out(choice.evidence.fit)
    if choice.constants.bound and choice.steps:
        yield from _of_the_bound(choice.constants.bound, choice.job.fixed_cost)
