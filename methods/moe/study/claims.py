"""The paper's three claims, tried on this run's training and constants, and the closed form's check."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, check, claim, claim_above, judge
from hwbed.methods.moe.fit import Fit
from hwbed.methods.moe.study.choice import Choice

_RATES = {"shared": "one shared rate", "tuned": "a rate tuned for each K"}
_BUDGETS = {"flops": "FLOPs", "time": "measured time"}


def _gain(statement: str, values: pd.DataFrame, better: int, worse: int) -> Claim:
    """Judge on log ratios, seed by seed."""
    ratios = np.log(values[worse] / values[better]).dropna()
    return claim_above(f"{statement} (log of K = {worse} over K = {better})", ratios, 0, "+.3f")


def _trained(choice: Choice) -> Iterator[Claim]:
    for rates, chosen in choice.chosen_runs.items():
        for budget, runs in chosen.groupby("budget", sort=False):
            losses, gradients = (
                runs.pivot(index="seed", columns="k", values=v) for v in ("loss", "gradient")
            )
            if losses.shape[1] < 3:
                continue
            least, *inner, most = map(int, losses.columns)
            if budget == "steps":
                for name, values in (("mean squared gradient", gradients), ("validation loss", losses)):
                    statement = f"At equal steps and {_RATES[rates]}, a larger K lowers the {name}"
                    yield _gain(statement, values, most, least)
            else:
                means = losses.mean()
                statement = f"At equal {_BUDGETS[str(budget)]} and {_RATES[rates]}, a K in between has the"
                best_inner, best_end = (min(ks, key=lambda k: means[k]) for ks in (inner, [least, most]))
                yield _gain(f"{statement} lowest validation loss", losses, best_inner, best_end)


def _held_out(fit: Fit) -> Claim:
    statement = f"The bound's form predicts the {fit.quantity} at a held-out K better than one without K"
    expected = f"an error below {fit.blind_error:.1%}"
    judged = judge(statement, fit.advantage, "+.1%", above=1e-9, expected=expected)
    return replace(judged, measured=f"{fit.held_out_error:.1%}, an advantage of {judged.measured}")


def claims(choice: Choice) -> Iterator[Claim]:
    bound, fixed_cost = choice.bound, choice.offers[0].job.fixed_cost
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
        f"3bM/a of {bound.experts} or more",
        f"{bound.convex_up_to:.3g}",
        holds=bound.convex_up_to >= bound.experts,
    )
    if choice.fit:
        yield _held_out(choice.fit)
    if choice.tables("runs"):
        yield from _trained(choice)
