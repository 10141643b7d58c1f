"""What the regressions show: whether PVI predicts better than VI, and which parameters vary."""

from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.claims import claim_above, t_interval
from hwbed.methods.pvi.findings import Finding, Tables

_NAMED = 4
_WORST = -1e100  # An impossible row counts as a large loss, not as NaN.


def _parameters(raw: pd.DataFrame) -> pd.DataFrame:
    groups = raw.astype({"heterogeneous": float}).groupby(["set", "parameter"], sort=False)
    table = groups[[name for name in ("mean", "sd", "vi_mean", "vi_sd", "gain") if name in raw]].mean()
    table["flagged_in"], table["splits"] = groups["heterogeneous"].sum().astype(int), groups.size()
    return table.assign(heterogeneous=2 * table["flagged_in"] > table["splits"]).reset_index()


def _of_one(row: dict[Any, Any], parameters: pd.DataFrame) -> str:
    score = row["arm"]
    if "gain" in row:
        verb = "beats" if row["gain_low"] > 0 else "loses to" if row["gain_high"] < 0 else "ties with"
        first = (
            f"For {row['set']}, PVI {verb} ordinary VI in held-out {score} score: {row['gain']:+.2g} a row "
            f"(95% interval {row['gain_low']:+.2g} to {row['gain_high']:+.2g})."
        )
    else:
        first = f"For {row['set']}, PVI's held-out {score} score is {row[f'test_{score}']:.3g} a row."
    flagged = parameters[parameters["heterogeneous"]].sort_values("gain", ascending=False)
    names = [
        each["parameter"] + ("" if np.isnan(each["sd"]) else f" (sd {each['sd']:.2g})")
        for each in flagged.head(_NAMED).to_dict("records")
    ] + [f"{len(flagged) - _NAMED} more"] * (len(flagged) > _NAMED)
    if not names:
        return f"{first} No parameter is shown to vary between rows."
    return f"{first} These vary between rows, or else the model lacks a curve or a tail: {', '.join(names)}."


def regressions(raw: Tables) -> Finding:
    """Repeats test different rows, so intervals are over the rows. One tested twice counts once."""
    chosen = raw["candidates"].query("chosen")
    values = raw["test_scores"].assign(value=lambda table: table["value"].clip(lower=_WORST))
    rows, claims = [], []
    for name, own in values.groupby("set", sort=False):
        by_row = own.pivot_table("value", "row", ["arm", "score"], sort=False)
        for arm in own["arm"].unique():
            picks = chosen[(chosen["set"] == name) & (chosen["arm"] == arm)].to_dict("records")
            labels = (f"{pick['regulariser']} {pick['weight']:g}".removesuffix(" 0") for pick in picks)
            row = {"set": name, "arm": arm, "regulariser": ", ".join(labels)}
            row |= {f"test_{score}": mean for score, mean in by_row[arm].mean().items()}
            if arm != "vi" and "vi" in by_row:
                gains = by_row[arm, arm] - by_row["vi", arm]
                row |= zip(("gain", "gain_low", "gain_high"), t_interval(gains), strict=True)
                statement = f"For {name}, PVI's held-out {arm} score beats VI's"
                claims.append(claim_above(statement, gains, 0, "+.3g", over="rows"))
            rows.append(row)
    table, parameters = pd.DataFrame(rows), _parameters(raw["parameters"])
    table = table[sorted(table, key=lambda column: str(column).startswith("gain"))]
    if table["set"].nunique() == 1:
        sentence = _of_one(next(row for row in rows if row["arm"] != "vi"), parameters)
    else:
        wins, losses = (table["gain_low"] > 0).sum(), (table["gain_high"] < 0).sum()
        sentence = (
            f"On {table['set'].nunique()} regressions, PVI beats ordinary VI in {wins} of {len(claims)} "
            f"held-out comparisons, and loses {losses}."
        )
    return Finding(sentence, {"regressions": table, "regression_parameters": parameters}, claims)
