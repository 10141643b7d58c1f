"""What each shipped experiment shows: its tables, its claims and a sentence."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, all_of, claim_above, judge, mean_of, share_of
from hwbed.core.study import Summary
from hwbed.methods.shared.experiment.comparison import Comparison, compare, paired
from hwbed.methods.shared.experiment.outcomes import over_seeds

Tables = Mapping[str, pd.DataFrame]
_TOLERANCE = 0.1
_LEVEL = 0.05


def _under(statement: str, values: pd.Series) -> Claim:
    return judge(statement, mean_of(values.dropna()), ".3f", below=_TOLERANCE)


def gaussian(raw: Tables) -> Summary:
    runs, on = raw["gaussian"], "On the misspecified Gaussian,"
    sd, exact = (paired(runs, name, "vi", "log", "crps", "interval") for name in ("sd", "exact_sd"))
    misses = (_under(arm, (sd[arm] - exact[arm]).abs()) for arm in ("log", "crps", "interval"))
    spreads = all_of(
        f"{on} the log, CRPS and interval fits' spreads are √(variance − 1): their misses", *misses
    )
    beats = Comparison(f"{on} PVI's held-out log score beats VI's", "test_log", "log", "vi", style="+.3f")
    sentence = (
        f"On a Gaussian model that is too narrow, PVI's spread is {sd['log'].mean():.2f} (exactly "
        f"{exact['log'].mean():.2f}) and ordinary VI's is {sd['vi'].mean():.3f}."
    )
    return Summary(sentence, [spreads, *compare(runs, [beats])], tables={"gaussian": over_seeds(runs, "arm")})


def control(raw: Tables) -> Summary:
    table = over_seeds(raw["control"], "rows")
    table["exact_vi_sd"] = 1 / np.sqrt(table["rows"] + 1)
    means = raw["control"].groupby(["repeat", "rows"])["sd"].mean().reset_index()
    seeds = paired(means, "sd", *sorted(table["rows"]), by="rows")
    few, many = seeds.iloc[:, 0], seeds.iloc[:, -1]
    power = np.polyfit(np.log(table["rows"]), np.log(table["sd"]), 1)[0]
    fall = f"its fall from {few.name:,} to {many.name:,} rows"
    judged = claim_above(f"Under a correct model PVI's spread shrinks: {fall}", 1 - many / few, 0, ".0%")
    judged = replace(judged, measured=f"{judged.measured}; like n^{power:.2f}")
    sentence = (
        f"Under a correct model PVI's spread is {few.mean():.2f} on {few.name:,} rows, and "
        f"{many.mean():.2f} on {many.name:,}."
    )
    return Summary(sentence, [judged], tables={"control": table})


def bias(raw: Tables) -> Summary:
    table, one = over_seeds(raw["bias"], "draws"), raw["bias"].query("draws == 1")["sd"]
    claims = [_under("With one draw a step, the log score's spread collapses", one)] if len(one) else []
    spreads = ", ".join(f"{row['sd']:.2f} with {row['draws']:,}" for row in table.to_dict("records"))
    return Summary(f"By draws a step, the log score's spread is {spreads}.", claims, tables={"bias": table})


def golf(raw: Tables) -> Summary:
    putts = raw["putts"].assign(inside=lambda rows: rows["holed"].between(rows["low"], rows["high"]))
    table = putts.groupby(["model", "arm"], sort=False)[["in_sample", "held_out", "inside"]].sum()
    totals = table["held_out"].reindex([("logistic", "log"), ("logistic", "vi")]).tolist()
    sentence = (
        f"On golf's logistic model, the held-out log score is {totals[0]:.0f} for PVI "
        f"and {totals[1]:.0f} for VI."
    )
    tables = {
        "golf_scores": table.rename(columns={"inside": "inside_90_percent"}).reset_index(),
        "golf_parameters": raw["golf"][["model", "arm", "parameter", "mean", "sd"]],
    }
    return Summary(sentence, tables=tables)


def slopes(raw: Tables) -> Summary:
    largest = raw["slopes"].query("arm == 'log' and rows == rows.max()")
    spreads = paired(largest, "sd", *raw["slopes"]["slope"].unique(), by="slope")
    excess = spreads["x1"] - 2 * spreads.drop(columns="x1").max(axis=1)
    tests = raw["diagnoses"].set_index(["repeat", "data_set"])
    controls, varying = tests[~tests["varying"]], tests[tests["varying"]]
    events = {
        "nothing varies, and the diagnosis flags something": controls["heterogeneous"],
        "x1's slope varies, and it is flagged": varying.query("parameter == 'x1'")["heterogeneous"],
        "x1's slope varies, and another is flagged": varying.query("parameter != 'x1'")["heterogeneous"],
    }
    happened = {event: flags.groupby(level=[0, 1]).any() for event, flags in events.items()}
    shares = {event: share_of(flags, "data sets") for event, flags in happened.items()}
    rows = [(name, happened[name].sum(), each.samples, each.low, each.high) for name, each in shares.items()]
    rates = pd.DataFrame(rows, columns=["event", "times", "data_sets", "low", "high"])
    alarm_share, found_share, *_ = shares.values()
    alarms, found = rates.iloc[0], rates.iloc[1]
    stays_wide = "Only the varying slope stays wide: its spread less twice the next slope's, on the most rows"
    claims = [
        claim_above(stays_wide, excess, 0, "+.2f"),
        judge("Our diagnosis seldom flags anything under a correct model", alarm_share, ".1%", below=_LEVEL),
        judge("Our diagnosis usually finds the varying slope", found_share, ".1%", above=0.5),
    ]
    sentence = (
        f"The diagnosis found a varying slope in {found['times']} of {found['data_sets']} data sets, and "
        f"raised a false alarm in {alarms['times']} of {alarms['data_sets']}."
    )
    tables = {"diagnosis": rates, "slopes": over_seeds(raw["slopes"], "rows", "arm", "slope")}
    return Summary(sentence, claims, tables=tables)


def simulator(raw: Tables) -> Summary:
    runs = raw["simulator"]
    flow, diagonal = (runs.loc[runs["family"] == name, "wasserstein_rad"] for name in ("flow", "diagonal"))
    statement = "The flow is nearer the true angles than a Gaussian, in radians"
    nearer = Comparison(statement, "wasserstein_rad", "flow", "diagonal", "lower", "+.3f", by="family")
    recovers = _under("With no likelihood, a flow recovers the angles: its Wasserstein distance", flow)
    claims = [recovers, *compare(runs, [nearer])]
    sentence = (
        f"With no likelihood, a flow comes within {flow.mean():.2f} radians of a two-peaked population, and "
        f"a Gaussian within {diagonal.mean():.2f}."
    )
    return Summary(sentence, claims, tables={"simulator": over_seeds(runs, "family")})
