"""What each shipped experiment shows: its tables, its claims and a sentence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, claim_above, judge, mean_of, share_of

Tables = Mapping[str, pd.DataFrame]
_TOLERANCE = 0.1
_NARROW = 0.03
_LEVEL = 0.05
_BARE_RATIO = 3


@dataclass(frozen=True)
class Finding:
    sentence: str
    tables: Tables
    claims: Sequence[Claim]


def _means(table: pd.DataFrame, *keys: str) -> pd.DataFrame:
    return table.drop(columns=["repeat", "set"]).groupby(list(keys), sort=False).mean().reset_index()


def _under(statement: str, values: pd.Series, limit: float) -> Claim:
    return judge(statement, mean_of(values), ".3f", below=limit)


def gaussian(raw: Tables) -> Finding:
    runs = raw["gaussian"].set_index(["arm", "repeat"])
    misses, sd, scores = (runs["sd"] - runs["exact_sd"]).abs(), runs["sd"], runs["test_log"]
    claims = [
        _under(
            f"On the misspecified Gaussian, the {arm} score's spread is √(variance − 1): its miss",
            misses[arm],
            _TOLERANCE,
        )
        for arm in ("log", "crps", "interval")
    ]
    claims += [
        _under("On the misspecified Gaussian, ordinary VI's spread stays narrow", sd["vi"], _NARROW),
        claim_above(
            "On the misspecified Gaussian, PVI's held-out log score beats VI's",
            scores["log"] - scores["vi"],
            0,
            "+.3f",
        ),
    ]
    sentence = (
        f"On a Gaussian model that is too narrow, PVI's spread is {sd['log'].mean():.2f} (exactly "
        f"{runs['exact_sd']['log'].mean():.2f}) and ordinary VI's is {sd['vi'].mean():.3f}."
    )
    return Finding(sentence, {"gaussian": _means(raw["gaussian"], "arm")}, claims)


def control(raw: Tables) -> Finding:
    table = _means(raw["control"], "rows")
    table["exact_vi_sd"] = 1 / np.sqrt(table["rows"] + 1)
    seeds = raw["control"].pivot_table("sd", "repeat", "rows")
    few, many = seeds.iloc[:, 0], seeds.iloc[:, -1]
    power = np.polyfit(np.log(table["rows"]), np.log(table["sd"]), 1)[0]
    judged = claim_above(
        f"Under a correct model PVI's spread shrinks: its fall from {few.name:,} to {many.name:,} rows",
        1 - many / few,
        0,
        ".0%",
    )
    sentence = (
        f"Under a correct model PVI's spread is {few.mean():.2f} on {few.name:,} rows, and "
        f"{many.mean():.2f} on {many.name:,}."
    )
    return Finding(
        sentence, {"control": table}, [replace(judged, measured=f"{judged.measured}; like n^{power:.2f}")]
    )


def bias(raw: Tables) -> Finding:
    table, one = _means(raw["bias"], "draws"), raw["bias"].query("draws == 1")["sd"]
    claims = (
        [_under("With one draw a step, the log score's spread collapses", one, _TOLERANCE)]
        if len(one)
        else []
    )
    spreads = ", ".join(
        f"{sd:.2f} with {draws:,}" for draws, sd in zip(table["draws"], table["sd"], strict=True)
    )
    return Finding(f"By draws a step, the log score's spread is {spreads}.", {"bias": table}, claims)


def golf(raw: Tables) -> Finding:
    putts = raw["putts"].assign(inside=lambda rows: rows["holed"].between(rows["low"], rows["high"]))
    table = putts.groupby(["model", "arm"], sort=False)[["in_sample", "held_out", "inside"]].sum()
    rows, totals = putts.set_index(["model", "arm", "feet"]).sort_index()["held_out"], table["held_out"]
    claims = [
        claim_above(
            f"On golf's {model} model, PVI's held-out log score beats VI's",
            rows[model]["log"] - rows[model]["vi"],
            0,
            "+.2f",
            over="distances",
        )
        for model in putts["model"].unique()
    ]
    sentence = (
        f"On golf's logistic model, the held-out log score is {totals['logistic']['log']:.0f} for PVI and "
        f"{totals['logistic']['vi']:.0f} for VI."
    )
    tables = {
        "golf_scores": table.rename(columns={"inside": "inside_90_percent"}).reset_index(),
        "golf_parameters": raw["golf"][["model", "arm", "parameter", "mean", "sd"]],
    }
    return Finding(sentence, tables, claims)


def _rate(event: str, happened: pd.Series) -> dict[str, object]:
    share = share_of(happened)
    return {
        "event": event,
        "times": int(happened.sum()),
        "data_sets": len(happened),
        "low": share.low,
        "high": share.high,
    }


def slopes(raw: Tables) -> Finding:
    widest = raw["slopes"].query("arm == 'log' and rows == rows.max()").pivot_table("sd", "repeat", "slope")
    tests = raw["diagnoses"].set_index(["repeat", "data_set"])
    controls, varying = tests[~tests["varying"]], tests[tests["varying"]]
    events = {
        "nothing varies, and the diagnosis flags something": controls["heterogeneous"],
        "x1's slope varies, and it is flagged": varying.query("parameter == 'x1'")["heterogeneous"],
        "x1's slope varies, and another is flagged": varying.query("parameter != 'x1'")["heterogeneous"],
        f"nothing varies, and a spread is over {_BARE_RATIO} times VI's": controls["ratio"] > _BARE_RATIO,
    }
    happened = {event: flags.groupby(level=[0, 1]).any() for event, flags in events.items()}
    rates = pd.DataFrame(_rate(event, flags) for event, flags in happened.items())
    alarm_share, found_share, *_ = (share_of(flags, "data sets") for flags in happened.values())
    alarms, found = rates.iloc[0], rates.iloc[1]
    claims = [
        claim_above(
            "Only the varying slope stays wide: its spread less twice the next slope's, on the most rows",
            widest["x1"] - 2 * widest.drop(columns="x1").max(axis=1),
            0,
            "+.2f",
        ),
        judge("Our diagnosis seldom flags anything under a correct model", alarm_share, ".1%", below=_LEVEL),
        judge("Our diagnosis usually finds the varying slope", found_share, ".1%", above=0.5),
    ]
    sentence = (
        f"The diagnosis found a varying slope in {found['times']} of {found['data_sets']} data sets, and "
        f"raised a false alarm in {alarms['times']} of {alarms['data_sets']}."
    )
    return Finding(
        sentence, {"diagnosis": rates, "slopes": _means(raw["slopes"], "rows", "arm", "slope")}, claims
    )


def simulator(raw: Tables) -> Finding:
    distances = raw["simulator"].set_index(["family", "repeat"])["wasserstein_rad"]
    flow, diagonal = distances["flow"], distances["diagonal"]
    claims = [
        _under("With no likelihood, a flow recovers the angles: its Wasserstein distance", flow, _TOLERANCE),
        claim_above(
            "The flow is nearer the true angles than a Gaussian, in radians", diagonal - flow, 0, "+.3f"
        ),
    ]
    sentence = (
        f"With no likelihood, a flow comes within {flow.mean():.2f} radians of a two-peaked population, and "
        f"a Gaussian within {diagonal.mean():.2f}."
    )
    return Finding(sentence, {"simulator": _means(raw["simulator"], "family")}, claims)
