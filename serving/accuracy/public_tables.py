"""The errors on the public runs, each family left out of the fit, as the last refit stored them."""

from collections.abc import Iterator
from importlib import resources

import pandas as pd

from hwbed.core.claims import Claim, claim
from hwbed.serving.accuracy.bands import as_miss

MEANS = {"throughput": "throughput", "mean_tpot": "TPOT", "mean_ttft": "TTFT"}
_MOST_ERROR = {"throughput": 0.12, "mean_tpot": 0.12, "mean_ttft": 0.3}


def stored(name: str) -> pd.DataFrame:
    with (resources.files("hwbed.serving.accuracy") / f"{name}.csv").open(encoding="utf-8") as file:
        return pd.read_csv(file)


def _groups(runs: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    sampled = runs[runs["sampled"]]
    yield "all", sampled
    for key in ("engine", "vendor", "kind"):
        yield from ((str(name), own) for name, own in sampled.groupby(key))
    yield from ((str(name), own) for name, own in runs[runs["serving"] != "plain"].groupby("serving"))


def _inside(runs: pd.DataFrame, metric: str) -> float:
    known = runs.dropna(subset=metric)
    return float((as_miss(known[metric]) <= known[f"{metric}_band"]).mean())


def error_table() -> pd.DataFrame:
    """Return the median error, the share inside the band and the median band, for each group of runs."""
    rows = []
    for name, own in _groups(stored("held_out")):
        row = {"runs of": name, "runs": len(own), "families": own["family"].nunique()}
        for metric, label in MEANS.items():
            row[f"{label} error %"] = 100 * as_miss(own[metric].dropna()).median()
            row[f"{label} inside %"] = 100 * _inside(own, metric)
            row[f"{label} band %"] = 100 * own.dropna(subset=metric)[f"{metric}_band"].median()
        rows.append(row)
    return pd.DataFrame(rows).round(1)


def rival_table() -> pd.DataFrame:
    """Return our median errors beside AIConfigurator's, on the runs that both express."""
    both, rows = stored("held_out").merge(stored("aiconfigurator"), on="run", suffixes=("", " theirs")), []
    for name, own in _groups(both):
        row = {"runs of": name, "runs": len(own)}
        for metric, label in MEANS.items():
            known = own.dropna(subset=[metric, f"{metric} theirs"])
            row[f"{label} %"] = 100 * as_miss(known[metric]).median()
            row[f"AIConfigurator {label} %"] = 100 * as_miss(known[f"{metric} theirs"]).median()
        rows.append(row)
    return pd.DataFrame(rows).round(1)


def public_claims() -> Iterator[Claim]:
    table, pairs = error_table().set_index("runs of"), stored("pairs").set_index("differs in")
    overall = table.iloc[0].to_dict()
    for metric, label in MEANS.items():
        error, inside, band = (overall[f"{label} {name} %"] for name in ("error", "inside", "band"))
        most = 100 * _MOST_ERROR[metric]
        yield claim(
            f"Public runs: median {label} error", f"at most {most:.0f}%", f"{error}%", holds=error <= most
        )
        yield claim(
            f"Public runs: {label} inside its band", "85% to 95%", f"{inside}%", holds=85 <= inside <= 95
        )
        least = table[f"{label} inside %"].loc[["vllm", "sglang", "trtllm", "nvidia", "amd"]].min()
        statement = f"Public runs: {label} inside its band, for the worst engine or vendor"
        yield claim(statement, "at least 75%", f"{least}%", holds=least >= 75)
        if metric != "mean_ttft":
            yield claim(f"Public runs: median {label} band", "at most 45%", f"{band}%", holds=band <= 45)
    named = pairs["faster named %"]["any"]
    statement = "Public runs: the faster of two that differ by over 20% is named"
    yield claim(statement, "at least 95%", f"{named}%", holds=named >= 95)
