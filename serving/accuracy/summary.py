"""The conclusion, tables and claims of an accuracy run."""

from collections.abc import Iterator, Sequence

import pandas as pd

from hwbed.core.claims import Claim, claim
from hwbed.core.io.documents import yaml_text
from hwbed.core.study import Outcome, Summary
from hwbed.methods.batching.study.paper.slopes import first_dearer_share
from hwbed.methods.shared.experiment.outcomes import stacked
from hwbed.serving.accuracy.bands import band_table, calibrated_bands_of, error, miss, winners
from hwbed.serving.accuracy.held_out import LEVEL
from hwbed.serving.accuracy.public_tables import MEANS, error_table, public_claims, rival_table, stored
from hwbed.serving.accuracy.scoring import METRICS

STORED = ("by_set", "calibrated_bands", "kernels_left_out")
_CLEAR_GAP = 0.05
_ASSUMPTIONS = (
    "Each family of public runs (a model's shape, a GPU and an engine) was replayed with factors and bands "
    "that were fitted without it. That takes minutes, so those errors are stored ones.",
    "A public run's error is the larger of simulated and measured over the smaller, less 1. "
    f"A band should hold {LEVEL:.0%} of runs.",
    "The two calibrated profiles are fitted to kernel tables, a step grid and six step traces, and to no "
    "whole run. The six runs that those traces come from count as fitted.",
)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.serving.accuracy import figures

    firsts = [outcome for outcome in outcomes if not outcome.repeat]
    if outcomes[0].settings.runs:
        runs = pd.concat([o.result.tables["runs"].assign(**o.swept) for o in firsts], ignore_index=True)
        return Summary(
            _own_conclusion(runs),
            headline=_own_headline(runs),
            charts=[figures.predicted(runs.assign(set="your runs"))],
            tables={"your_runs": _own_table(runs, list(outcomes[0].swept))},
        )
    public = {"public_runs": error_table(), "beside_aiconfigurator": rival_table(), "pairs": stored("pairs")}
    charts = [figures.public(stored("held_out"))]
    typical = public["public_runs"].iloc[0]["throughput error %"]
    headline = (
        f"On public runs left out of its fit, the simulator's throughput is typically {typical:.0f}% off."
    )
    if outcomes[0].cell.work is None:
        tables = public | {name: stored(name) for name in STORED}
        return Summary(
            "Stored reference figures, since HWBED_DATA is not set and nothing was replayed: "
            + _headline(tables),
            headline=headline,
            charts=charts,
            tables=tables,
            warnings=[
                "To replay the real runs, set HWBED_DATA as docs/accuracy.md describes. To score your own, "
                "set `runs` and `gpu`."
            ],
            assumptions=_ASSUMPTIONS,
        )
    runs, slopes, kernels = (stacked(firsts, name) for name in ("runs", "slopes", "kernels"))
    gains, kernels = winners(runs), kernels.set_index(["gpu", "kind"]).mul(100).round(1).add_suffix(" %")
    tables = public | dict(zip(STORED, (_errors(runs), band_table(runs), kernels.reset_index()), strict=True))
    bands = yaml_text(calibrated_bands_of(runs).model_dump(mode="json"))
    header = "# Written by `python3 run.py reference accuracy`. docs/accuracy.md gives the method.\n"
    return Summary(
        f"Replayed: {_headline(tables)}",
        headline=headline,
        claims=[*public_claims(), *_claims(runs, gains, slopes)],
        charts=[*charts, figures.predicted(runs), figures.gains(gains), figures.slopes(slopes)],
        tables=tables,
        files={"bands.yaml": (header + bands).encode()},
        assumptions=_ASSUMPTIONS,
    )


def _errors(runs: pd.DataFrame) -> pd.DataFrame:
    table = runs.groupby("set", sort=False).agg(runs=("run", "size"), fitted=("fitted", "sum"))
    for metric, label in MEANS.items():
        errors = (100 * error(runs, metric)).abs().groupby(runs["set"], sort=False)
        table[f"{label} mean %"], table[f"{label} worst %"] = errors.mean().round(1), errors.max().round(1)
    return table.reset_index()


def _headline(tables: dict[str, pd.DataFrame]) -> str:
    grid, public = tables["by_set"].iloc[0], tables["public_runs"].iloc[0]
    return (
        f"on {grid['runs']} runs of calibrated GPUs, throughput is off by {grid['throughput mean %']}% on "
        f"average. On {public['runs']} public runs of other set-ups, each held out, the median error is "
        f"{public['throughput error %']:.0f}% in throughput and {public['TPOT error %']:.0f}% in TPOT."
    )


def _claims(runs: pd.DataFrame, gains: pd.DataFrame, slopes: pd.DataFrame) -> Iterator[Claim]:
    grid, loads = (runs[runs["set"] == name] for name in ("e2e_grid", "e2e_concurrency"))
    llama = runs[(runs["set"] == "request_logs") & (runs["run"] == "llama-3.1-8b")]
    for statement, errors, how, bound in (
        ("e2e_grid: mean throughput error", error(grid, "throughput"), "mean", 0.03),
        ("e2e_grid: worst throughput error", error(grid, "throughput"), "max", 0.08),
        ("e2e_grid: mean error of the mean TPOT", error(grid, "mean_tpot"), "mean", 0.08),
        ("e2e_concurrency: worst throughput error", error(loads, "throughput"), "max", 0.08),
        ("Llama-3.1-8B log: error of the mean TPOT", error(llama, "mean_tpot"), "max", 0.03),
        ("Llama-3.1-8B log: error of the mean TTFT", error(llama, "mean_ttft"), "max", 0.08),
        ("Llama-3.1-8B log: error of the p99 TTFT", error(llama, "p99_ttft"), "max", 0.08),
    ):
        value = errors.abs().agg(how)
        yield claim(statement, f"at most {bound:.0%}", f"{value:.1%}", holds=value <= bound)
    clear = gains[gains["measured"].abs() > _CLEAR_GAP]
    right = int((clear["measured"] * clear["simulated"] > 0).sum())
    statement = f"The winner is right wherever the measured gap exceeds {_CLEAR_GAP:.0%}"
    yield claim(statement, f"{len(clear)} pairs", f"{right} pairs", holds=right == len(clear))
    for gpu, table in slopes.set_index("share").groupby("gpu"):
        measured, simulated = map(first_dearer_share, (table["measured_us"], table["simulated_us"]))
        statement = (
            f"{gpu}: the step grid's slope passes pure decode's at the measured decode share (a fit, not "
            "held out)"
        )
        yield claim(statement, f"{measured:.0%}", f"{simulated:.0%}", holds=measured == simulated)


def _inside(runs: pd.DataFrame, metric: str) -> "pd.Series[bool]":
    return miss(runs, metric) <= runs[f"{metric}_band"]


def _own_table(runs: pd.DataFrame, swept: list[str]) -> pd.DataFrame:
    table = runs[[*swept, "run", "basis", "fitted"]].copy()
    for metric in METRICS:
        if runs[f"measured_{metric}"].notna().any():
            table[f"{metric.replace('_', ' ')} error %"] = (100 * error(runs, metric)).round(1)
    return table.assign(**{"throughput in band": _inside(runs, "throughput")})


def _own_headline(runs: pd.DataFrame) -> str:
    worst = error(runs, "throughput").abs().max()
    if pd.isna(worst):
        return "The simulator's throughput could not be compared with your runs."
    fitted = ", but it was fitted to some of that data" if runs["fitted"].any() else ""
    return f"On your runs, the simulator's throughput is at worst {worst:.1%} off{fitted}."


def _own_conclusion(runs: pd.DataFrame) -> str:
    means = {label: error(runs, metric).abs().mean() for metric, label in MEANS.items()}
    errors = ", ".join(f"{label} {value:.1%}" for label, value in means.items() if pd.notna(value))
    inside = _inside(runs, "throughput").sum()
    text = f"Mean errors on your {len(runs)} run(s): {errors}. Throughput is inside its band in {inside}."
    if fitted := runs["fitted"].sum():
        text += f" The profile was fitted to {fitted} of them, whose errors are not held out."
    return text
