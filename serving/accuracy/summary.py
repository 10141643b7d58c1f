"""The conclusion, tables and claims of an accuracy run."""

from collections.abc import Iterator, Sequence
from importlib import resources

import pandas as pd

from hwbed.core.claims import Claim, claim
from hwbed.core.io.documents import yaml_text
from hwbed.core.study import Outcome, Summary
from hwbed.methods.batching.study.paper.slopes import first_dearer_share
from hwbed.methods.shared.experiment.outcomes import stacked
from hwbed.serving.accuracy.bands import LEVEL, band_table, error, held_out_bands, miss, winners
from hwbed.serving.accuracy.scoring import METRICS, SHIPPED

STORED = ("by_set", "bands", "by_family", "kernels_left_out")
_MEANS = {"throughput": "throughput", "mean_tpot": "TPOT", "mean_ttft": "TTFT"}
_CLEAR_GAP = 0.05
_ASSUMPTIONS = (
    "The shipped profiles are fitted to kernel tables, a step grid and six step traces, and to no whole "
    "run. The six runs that those traces come from count as fitted.",
    f"A band is the error that {LEVEL:.0%} of held-out runs stay within, with each family of one GPU and "
    "model weighted alike. For the other bases, every run is replayed with its GPU's steps, or all its "
    "measurements, withheld.",
    "e2e_vllm_dense does not record its token budget, KV type or spread of lengths, so its TTFT sets no "
    "band. Its throughput is derived from its latencies. A family with a run faster than the roofline sets "
    "no band either.",
)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.serving.accuracy import figures

    firsts = [outcome for outcome in outcomes if not outcome.repeat]
    if outcomes[0].settings.runs:
        runs = pd.concat([o.result.tables["runs"].assign(**o.swept) for o in firsts], ignore_index=True)
        return Summary(
            _own_conclusion(runs),
            charts=[figures.predicted(runs.assign(set="your runs"))],
            tables={"your_runs": _own_table(runs, list(outcomes[0].swept))},
        )
    if outcomes[0].cell.work is None:
        tables = {name: _stored(name) for name in STORED}
        return Summary(
            "Stored reference figures, since HWBED_DATA is not set and nothing was replayed: "
            f"{_headline(tables['by_set'])}",
            charts=[figures.by_family(tables["by_family"])],
            tables=tables,
            warnings=[
                "To replay the real runs, set HWBED_DATA as docs/accuracy.md describes. To score your own, "
                "set `runs` and `gpu`."
            ],
            assumptions=_ASSUMPTIONS,
        )
    runs, slopes, kernels = (stacked(firsts, name) for name in ("runs", "slopes", "kernels"))
    shipped, gains = runs[runs["profile"] == SHIPPED], winners(runs)
    kernels = kernels.set_index(["gpu", "kind"]).mul(100).round(1).add_suffix(" %")
    tables = {
        "by_set": _errors(shipped, ["set"]),
        "bands": band_table(runs),
        "by_family": _errors(runs, ["profile", "set", "family"]),
        "kernels_left_out": kernels.reset_index(),
    }
    bands = yaml_text(held_out_bands(runs).model_dump(exclude_defaults=True, mode="json"))
    header = "# Written by `python3 run.py reference accuracy`. docs/accuracy.md gives the method.\n"
    return Summary(
        f"Replayed: {_headline(tables['by_set'])}",
        claims=list(_claims(shipped, gains, slopes)),
        charts=[
            figures.predicted(shipped),
            figures.gains(gains),
            figures.by_family(tables["by_family"]),
            figures.slopes(slopes),
        ],
        tables=tables,
        files={"bands.yaml": (header + bands).encode()},
        assumptions=_ASSUMPTIONS,
    )


def _stored(name: str) -> pd.DataFrame:
    with (resources.files("hwbed.serving.accuracy") / f"{name}.csv").open(encoding="utf-8") as file:
        return pd.read_csv(file)


def _errors(runs: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    groups = [runs[key] for key in keys]
    table = runs.groupby(groups, sort=False).agg(
        **{"runs": ("run", "size"), "fitted": ("fitted", "sum"), "past roofline": ("past_roofline", "sum")}
    )
    for metric, label in _MEANS.items():
        errors = (100 * error(runs, metric)).abs().groupby(groups, sort=False)
        table[f"{label} mean %"], table[f"{label} worst %"] = errors.mean().round(1), errors.max().round(1)
    return table.reset_index()


def _headline(by_set: pd.DataFrame) -> str:
    grid, dense = (by_set[by_set["set"] == name].iloc[0] for name in ("e2e_grid", "e2e_vllm_dense"))
    return (
        f"on {grid['runs']} runs of calibrated GPUs, throughput is off by {grid['throughput mean %']}% on "
        f"average and {grid['throughput worst %']}% at worst. "
        f"On {dense['runs']} loosely described runs of other GPUs, models and precisions, it is off by "
        f"{dense['throughput mean %']}% on average."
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


def _own_conclusion(runs: pd.DataFrame) -> str:
    means = {label: error(runs, metric).abs().mean() for metric, label in _MEANS.items()}
    errors = ", ".join(f"{label} {value:.1%}" for label, value in means.items() if pd.notna(value))
    inside = _inside(runs, "throughput").sum()
    text = f"Mean errors on your {len(runs)} run(s): {errors}. Throughput is inside its band in {inside}."
    if fitted := runs["fitted"].sum():
        text += f" The profile was fitted to {fitted} of them, whose errors are not held out."
    return text
