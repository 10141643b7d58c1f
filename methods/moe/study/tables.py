"""The `moe-top-k` study's tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.claims import t_interval
from hwbed.methods.moe.fit import choose_rates, noise_ratio
from hwbed.methods.moe.study.choice import NEAR, Choice, Offer
from hwbed.methods.moe.study.training import MAIN


def span(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(f"{end:.3g}" if end < 1000 else f"{end:,.0f}" for end in (low, high)))


def likely(offer: Offer, column: str) -> str:
    """Return the range that the step's error band gives. The constants' error is not in it."""
    value, band = offer.best[column], offer.best["band"]
    return span(*(float(f"{end:.2g}") for end in (value / band, value * band)))


def _answer(choice: Choice, offer: Offer) -> dict[str, Any]:
    own, best, row = choice.settings.model.experts_per_token, offer.best, dict[str, Any]()
    if bound := choice.constants.bound:
        row |= {"K* by FLOPs": choice.flops_k(bound), "K* by time": offer.k, "K* range": span(*offer.k_range)}
    if not best:
        return {"Layout": f"does not fit at K = {own}"}
    row |= {"Layout": best["layout"], "Hours": best["hours"], "Likely hours": likely(offer, "hours")}
    row[f"Hours at K = {own}"] = offer.by_k["hours"].get(own, np.nan)
    price, example = offer.cluster.price, "" if offer.cluster.hourly_price else " (example)"
    return row | {"Dollars": best["dollars"], "Dollars a GPU-hour": price and f"{price:.2f}{example}"}


def _best_k(choice: Choice) -> pd.DataFrame:
    answers = {offer.cluster.name: _answer(choice, offer) for offer in choice.offers}
    columns = ["Cluster", *max(answers.values(), key=len, default={"Layout": ""})]
    rows = [{"Cluster": name} | answers.get(name, {"Layout": "does not fit"}) for name in choice.steps]
    table = pd.DataFrame(rows, columns=columns)
    return table.astype({name: "Int64" for name in ("K* by FLOPs", "K* by time") if name in columns})


def _being_wrong(choice: Choice) -> Iterator[dict[str, Any]]:
    own = choice.settings.model.experts_per_token
    for offer in choice.offers:
        for name, bound in choice.constants.readings.items():
            extra = 100 * offer.regrets[name]
            yield {
                "Cluster": offer.cluster.name,
                "Case": name,
                "b/a": noise_ratio(bound),
                "K* is": offer.k_for(bound),
                "Advised K": offer.k,
                "Its extra hours (%)": extra.loc[offer.k],
                "Safest K": offer.safest_k,
                "Extra hours at that (%)": extra.loc[offer.safest_k],
                f"At K = {own} (%)": extra.get(own, np.nan),
            }


def _layouts(choice: Choice) -> Iterator[dict[str, Any]]:
    for offer in choice.offers:
        ks = {choice.settings.model.experts_per_token: "the model's own"}
        if choice.constants.bound:
            ks |= {offer.safest_k: "safest", offer.k: f"K* ({span(*offer.near)} within {NEAR:.0%})"}
        for k, row in offer.by_k[offer.by_k.index.isin(ks)].to_dict("index").items():
            yield {
                "Cluster": offer.cluster.name,
                "K": k,
                "Which": ks[k],  # type: ignore[index]  # pandas says only that a label is hashable
                "Layout": row["layout"],
                "Micro-batch": row["micro_batch"],
                "Recomputes": row["recomputed"],
                "Adam's state": row["optimiser_precision"],
                "Overlap": row["overlapped"],
                "Memory (GB)": row["memory_gb"],
                "Step (s)": row["step_s"],
                "Hours": row["hours"],
            }


def _constants(choice: Choice) -> Iterator[dict[str, Any]]:
    used = choice.evidence.fit if choice.constants.source in ("logs", "language model") else None
    for (rates, quantity), fit in choice.evidence.fits.items():
        yield {
            "Rates": rates,
            "Fitted to": quantity,
            "Passes": not fit.failure,
            "Used": used is not None and (rates, quantity) == (choice.settings.fit_rates, used.quantity),
            "a": fit.bound.a,
            "b": fit.bound.b,
            "r": fit.bound.routing,
            "(b + r)/a": noise_ratio(fit.bound),
            "95% interval": fit.ratio_interval and span(*fit.ratio_interval),
            "Held-out K error (%)": 100 * fit.held_out_error,
            "Ignoring K (%)": 100 * fit.blind_error,
        }


def training_table(choice: Choice) -> pd.DataFrame:
    """Return the means over seeds, for each way to choose rates, arm, budget and K."""
    everything, rows = choice.evidence.runs, []
    others = [
        ("tuned", choose_rates(runs, "tuned")) for arm, runs in everything.groupby("arm") if arm != MAIN
    ]
    for rates, chosen in (*choice.evidence.chosen_runs.items(), *others):
        for (arm, budget, k), runs in chosen.groupby(["arm", "budget", "k"], sort=False):
            losses = runs["loss"]
            mean, low, _ = t_interval(losses) if len(runs) > 1 else (losses.mean(), np.nan, np.nan)
            rows.append(
                {
                    "Rates": rates,
                    "Equal": budget,
                    "K": k,
                    "Arm": arm,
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
    found = {
        "best_k": _best_k(choice),
        "layouts": pd.DataFrame(_layouts(choice)),
        "being_wrong": pd.DataFrame(_being_wrong(choice)),
        "constants": pd.DataFrame(_constants(choice) if len(choice.evidence.main) else ()),
        "training": training_table(choice) if choice.evidence.is_trained else pd.DataFrame(),
        "expert_layer_error": choice.kernel_errors,
    }
    return ((name, table) for name, table in found.items() if len(table))
