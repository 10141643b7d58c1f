"""What the regressions show: whether PVI predicts better than VI, and which parameters vary."""

from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, check, control_claim, headline_claim, judge, mean_of
from hwbed.core.study import Summary
from hwbed.methods.pvi.plan import WORST_SCORE
from hwbed.methods.pvi.study.claims import Tables

MATTERS = 0.02
"""The smallest gain in log score that matters, in nats a row: each outcome is 2% more likely."""
_NAMED = 4


def _parameters(raw: pd.DataFrame) -> pd.DataFrame:
    groups = raw.astype({"heterogeneous": float}).groupby(["set", "parameter"], sort=False)
    table = groups[[name for name in ("mean", "sd", "vi_mean", "vi_sd", "gain") if name in raw]].mean()
    table["flagged_in"], table["splits"] = groups["heterogeneous"].sum().astype(int), groups.size()
    return table.assign(heterogeneous=2 * table["flagged_in"] > table["splits"]).reset_index()


def _of_one(row: dict[Any, Any], parameters: pd.DataFrame) -> str:
    score = row["arm"]
    if set(row["regulariser"].split(", ")) == {"ordinary VI"}:
        first = (
            f"For {row['set']}, PVI predicted no better than ordinary VI, so it kept ordinary VI's fit. "
            f"Its held-out {score} score is {row[f'test_{score}']:.3g} a row."
        )
    elif "gain" in row:
        verb = {"holds": "beats", "fails": "loses to"}.get(row["verdict"], "is not clearly apart from")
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
    ]
    if len(flagged) > _NAMED:
        names.append(f"{len(flagged) - _NAMED} more")
    if not names:
        return f"{first} No parameter is shown to vary between rows."
    return f"{first} These vary between rows, or else the model lacks a curve or a tail: {', '.join(names)}."


def _headline(scores: pd.DataFrame) -> list[Claim]:
    name, values = scores["set"].iloc[0], scores.assign(value=scores["value"].clip(lower=WORST_SCORE))
    by_row = values.pivot_table("value", "row", "arm").reindex(columns=["log", "vi", "control"])
    gain, known = (
        mean_of(each.dropna(), "rows")
        for each in (by_row["log"] - by_row["vi"], by_row["vi"] - by_row["control"])
    )
    control = control_claim(
        f"For {name}, ordinary VI predicts better with all training rows than with few", known, "+.3f"
    )
    statement = f"For {name}, PVI's held-out log score beats VI's"
    return [headline_claim(statement, gain, "+.3f", matters=MATTERS, control=control), control]


def regressions(raw: Tables) -> Summary:
    """Repeats test different rows, so intervals are over the rows. A row tested twice counts once."""
    if "candidates" not in raw:
        return Summary("No predictive fit finished: see the warnings.")
    chosen = raw["candidates"].query("chosen")
    values = raw["test_scores"].assign(value=lambda table: table["value"].clip(lower=WORST_SCORE))
    rows, claims, differing = [], [], []
    for name, own in values.groupby("set", sort=False):
        by_row = own.pivot_table("value", "row", ["arm", "score"], sort=False)
        for arm in own["arm"].unique():
            picks = chosen[(chosen["set"] == name) & (chosen["arm"] == arm)].to_dict("records")
            labels = (f"{pick['regulariser']} {pick['weight']:.3g}".removesuffix(" 0") for pick in picks)
            row = {"set": name, "arm": arm, "regulariser": ", ".join(labels)}
            row |= {f"test_{score}": mean for score, mean in by_row[arm].mean().items()}
            if arm != "vi" and "vi" in by_row:
                gains = (by_row[arm, arm] - by_row["vi", arm]).dropna()
                evidence = mean_of(gains, "rows")
                statement = f"For {name}, PVI's held-out {arm} score beats VI's"
                claims.append(judge(statement, evidence, "+.3g", above=0))
                row |= {"gain": evidence.value, "gain_low": evidence.low, "gain_high": evidence.high}
                row["verdict"] = claims[-1].verdict
                if gains.any():  # Otherwise the default kept ordinary VI, and there is nothing to judge.
                    differing.append(claims[-1])
            rows.append(row)
    table = pd.DataFrame(rows).drop(columns="verdict", errors="ignore")
    parameters = _parameters(raw["parameters"])
    table = table[sorted(table, key=lambda column: str(column).startswith("gain"))]
    wins, losses = (sum(each.verdict == verdict for each in claims) for verdict in ("holds", "fails"))
    if table["set"].nunique() == 1:
        sentence = _of_one(next(row for row in rows if row["arm"] != "vi"), parameters)
    else:
        sentence = (
            f"On {table['set'].nunique()} regressions, PVI beats ordinary VI in {wins} of {len(claims)} "
            f"held-out comparisons, and loses {losses}."
        )
    judged = _headline(raw["headline_scores"]) if "headline_scores" in raw else []
    decided = [each.statement for each in judged]
    judged += [each for each in differing if each.statement not in decided]
    if claims and "validation" not in chosen:  # The paper's protocol may lose, and that is a finding.
        statement = "The default fit never clearly loses to ordinary VI"
        judged.append(check(statement, "0", f"{losses} of {len(claims)} comparisons", holds=not losses))
    return Summary(sentence, judged, tables={"regressions": table, "regression_parameters": parameters})
