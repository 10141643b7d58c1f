"""The `moe-top-k` study's tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.claims import t_interval
from hwbed.methods.moe.fit import noise_ratio
from hwbed.methods.moe.study.choice import NEAR, Choice


def span(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(f"{end:.3g}" if end < 1000 else f"{end:,.0f}" for end in (low, high)))


def _best_k(choice: Choice) -> Iterator[dict[str, Any]]:
    own = choice.settings.model.experts_per_token
    for offer in choice.offers:
        price, example = offer.cluster.price, "" if offer.cluster.hourly_price else " (example)"
        yield {
            "Cluster": offer.cluster.name,
            "K* by FLOPs": choice.flops_k(choice.bound),
            "K* by time": offer.k,
            "K* by cost": offer.by_k["dollars"].idxmin() if price else None,
            f"K within {NEAR:.0%}": span(*offer.near),
            "Step (s)": offer.best["step_s"],
            "Hours": offer.best["hours"],
            f"Hours at K = {own}": offer.by_k["hours"].get(own),
            "Dollars": offer.best["dollars"],
            "Dollars a GPU-hour": price and f"{price:.2f}{example}",
        }


def _constants(choice: Choice) -> Iterator[dict[str, Any]]:
    assert choice.fit
    for (rates, quantity), fit in choice.fits.items():
        carried = choice.carried(fit)
        yield {
            "Rates": rates,
            "Fitted to": quantity,
            "Used": (rates, quantity) == (choice.settings.fit_rates, choice.fit.quantity),
            "a": fit.bound.a,
            "b": fit.bound.b,
            "b/a": noise_ratio(fit.bound.a, fit.bound.b),
            "95% interval": fit.ratio_interval and span(*fit.ratio_interval),
            "Held-out K error (%)": 100 * fit.held_out_error,
            "With b = 0 (%)": 100 * fit.blind_error,
            "K* by FLOPs": choice.flops_k(carried),
            f"K* on {choice.fastest.cluster.name}": choice.fastest.k_for(carried),
        }


def training_table(choice: Choice) -> pd.DataFrame:
    """Return the means over seeds, for each way to choose rates, budget and K."""
    rows = []
    for rates, chosen in choice.chosen_runs.items():
        for (budget, k), runs in chosen.groupby(["budget", "k"], sort=False):
            losses = runs["loss"]
            mean, low, _ = t_interval(losses) if len(runs) > 1 else (losses.mean(), np.nan, np.nan)
            rows.append(
                {
                    "Rates": rates,
                    "Equal": budget,
                    "K": k,
                    "Steps": round(runs["steps"].mean()),
                    "η₀": runs["rate"].iloc[0],
                    "Validation loss": mean,
                    "± (95%)": mean - low,
                    "Mean squared gradient": runs["gradient"].mean(),
                    "Step (ms)": runs["step_ms"].median(),
                    "Busiest expert over mean": runs["busiest_load"].mean(),
                }
            )
    order = ["steps", *choice.settings.training.budgets]
    return pd.DataFrame(sorted(rows, key=lambda row: (row["Rates"], order.index(row["Equal"]), row["K"])))


def tables(choice: Choice) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "best_k", pd.DataFrame(_best_k(choice)).astype({"K* by cost": "Int64"})
    if choice.fit:
        yield "constants", pd.DataFrame(_constants(choice))
    if choice.tables("runs"):
        yield "training", training_table(choice)
    if len(choice.kernel_errors):
        yield "expert_layer_error", choice.kernel_errors
