"""Scores each family of public runs under factors that were fitted without it, and fits the bands to that."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit

from hwbed.core.arrays import Floats
from hwbed.serving.accuracy.corpus import (
    METRICS,
    MOST_OF_A_FAMILY,
    PublicRun,
    accepted,
    evenly_spaced,
    read_corpus,
)
from hwbed.sim.calibration.evidence import power_of_two
from hwbed.sim.cost.factors import Effect
from hwbed.sim.results.widths import Traits, Widths, kinds_of, log_width

LEVEL = 0.9
CLEAR_GAP = 0.2
_WORKLOAD = ["source", "config", "engine", "input_tokens", "output_tokens", "concurrency", "speculative"]
_CHOICES = ["gpu", "tp", "pp", "dp", "ep", "weights"]
_SMOOTHING, _RIDGE = 0.1, 0.5
_LEAST_WEIGHTS = {"rarest": 0.3}
"""Few held-out runs are of an unseen kind, so the data alone would not widen the bands of those enough."""


def _kind(run: PublicRun) -> str:
    model = run.deployment.model
    if any(group.layer.recurrence for group in model.groups):
        return "recurrent"
    if any(each.kind != "grouped" for _, each in model.attentions()):
        return "latent attention"
    return "experts" if model.expert_count else "dense"


def _serving(run: PublicRun) -> str:
    if run.fleet.prefill_replicas:
        return "disaggregated"
    if run.deployment.limits.speculation.drafts:
        return "speculative"
    return "pipelined" if run.deployment.placement.stages > 1 else "plain"


def _rows(data: Path) -> pd.DataFrame:
    """Return the scored runs, and those others whose only difference is speculation or two known pools."""
    rows = read_corpus(data)
    rows["sampled"] = rows.index.isin(evenly_spaced(rows.query("scored == 1"), MOST_OF_A_FAMILY).index)
    has_pools = rows["prefill_layout"].str.contains("workers", na=False) & (rows["disaggregated"] == 1)
    is_sound = rows["caution"].isna() & rows["config"].notna() & rows["stack"].notna()
    is_sound &= rows["concurrency"].notna() | rows["requests"].notna()
    others = rows[
        (rows["scored"] == 0) & is_sound & (has_pools | rows["speculative"].str.contains(":", na=False))
    ]
    return pd.concat([rows.query("scored == 1"), evenly_spaced(others, MOST_OF_A_FAMILY)])


def held_out_runs(
    data: Path, without: Callable[[str], tuple[Effect, ...]]
) -> tuple[pd.DataFrame, Counter[str]]:
    """Return each run's simulated over measured in each metric, and how many families have each kind."""
    runs = list(accepted(_rows(data), data))
    kinds: dict[str, set[str]] = {}
    for row, run in runs:
        kinds.setdefault(run.family, set()).update(kinds_of(run.deployment) if row.sampled else ())
    families = Counter(kind for own in kinds.values() for kind in own)
    blind, scored = {family: without(family) for family in kinds}, []
    for row, run in runs:
        replayed = run.replay(blind[run.family])
        simulated, extent = run.simulated(replayed), replayed.extent()
        labels = {name: getattr(row, name) for name in ("family", "scored", "sampled", *_WORKLOAD, *_CHOICES)}
        labels |= {"vendor": run.deployment.gpu.arch.vendor, "kind": _kind(run), "serving": _serving(run)}
        traits = replayed.traits(replayed.deployment, families - Counter(kinds[run.family]))
        ratios = {name: simulated[name] / run.measured[name] for name in METRICS}
        measured = {f"measured_{name}": run.measured[name] for name in METRICS}
        sizes = {f"reach_{name}": value for name, value in asdict(extent).items()}
        scored.append({"run": run.name, **labels, **ratios, **measured, **traits._asdict(), **sizes})
    return pd.DataFrame(scored), families


def _width_weights(runs: pd.DataFrame, metric: str) -> list[float]:
    """Fit the 90th percentile of the errors' logarithms. No trait may narrow a band."""
    runs = runs[runs["sampled"] | (runs["pools"] > 0)].dropna(subset=metric)
    errors = np.log(np.abs(np.log(runs[metric].to_numpy())) + 1e-3)
    terms = Traits._make(runs[name].to_numpy() for name in Traits._fields).terms()
    design = np.column_stack([np.ones(len(runs)), *terms])

    def loss(weights: Floats) -> tuple[float, Floats]:
        gaps, slopes = (errors - design @ weights) / _SMOOTHING, np.append(0, weights[1:])
        pinball = _SMOOTHING * (LEVEL * gaps + np.logaddexp(0, -gaps)).sum()
        return pinball + _RIDGE * slopes @ slopes / 2, design.T @ (expit(-gaps) - LEVEL) + _RIDGE * slopes

    bounds = [(None, None), *((_LEAST_WEIGHTS.get(name, 0), None) for name in Traits._fields)]
    found = minimize(loss, np.zeros(design.shape[1]), jac=True, bounds=bounds, method="L-BFGS-B")
    return [round(float(weight), 3) for weight in found.x]


def with_bands(runs: pd.DataFrame) -> pd.DataFrame:
    """Give each run the bands that the other families give."""
    parts = []
    for family, own in runs.groupby("family"):
        others, traits = runs[runs["family"] != family], own[list(Traits._fields)].to_numpy()
        for metric in METRICS:
            weights = _width_weights(others, metric)
            own[f"{metric}_band"] = np.expm1([log_width(weights, Traits._make(each)) for each in traits])
        parts.append(own)
    return pd.concat(parts).sort_index()


def pairs_of(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the pairs of runs that differ only in their GPU, their parallelism or their precision.

    A pair is judged by its throughput, or where that was not measured by its TPOT.
    """
    runs = runs[runs["scored"] == 1].drop_duplicates([*_WORKLOAD, *_CHOICES])
    pairs = runs.merge(runs, on=_WORKLOAD, suffixes=("", "_other"))
    pairs = pairs[pairs["run"] < pairs["run_other"]]
    differs = {name: pairs[name] != pairs[f"{name}_other"] for name in _CHOICES}
    ways = pd.DataFrame({"GPU": differs["gpu"], "precision": differs["weights"]})
    ways["parallelism"] = differs["tp"] | differs["pp"] | differs["dp"] | differs["ep"]
    table = pd.DataFrame({"differs in": ways.idxmax(axis=1), "family": pairs["family"]})
    for metric in METRICS:
        table[f"measured_{metric}"] = np.log(pairs[f"measured_{metric}"] / pairs[f"measured_{metric}_other"])
        table[metric] = np.log(pairs[metric] / pairs[f"{metric}_other"])
        table[f"{metric}_width"] = np.log1p(
            np.maximum(pairs[f"{metric}_band"], pairs[f"{metric}_band_other"])
        )
    table["gap"] = table["measured_throughput"].fillna(table["measured_mean_tpot"])
    table["simulated_gap"] = table["gap"] + table["throughput"].fillna(table["mean_tpot"])
    return table[ways.sum(axis=1) == 1]


def _difference_share(pairs: pd.DataFrame, metric: str) -> float:
    """Give each family the same weight. Two GPUs or two precisions share too little of their errors."""
    pairs = pairs[pairs["differs in"] == "parallelism"].dropna(subset=metric)
    shares, weights = (
        pairs[metric].abs() / pairs[f"{metric}_width"],
        1 / pairs.groupby("family")[metric].transform("size"),
    )
    return round(float(np.quantile(shares, LEVEL, weights=weights, method="inverted_cdf")), 3)


def pair_table(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return how often the faster of a clear pair is named, and how often a difference is inside its band."""

    def rows() -> Iterator[dict[str, Any]]:
        blind = {name: pairs[pairs["family"] != name] for name in pairs["family"].unique()}
        shares = pairs["family"].map(
            {name: _difference_share(its, "mean_tpot") for name, its in blind.items()}
        )
        shares = shares.where(pairs["differs in"] == "parallelism", 1.0)
        inside = (pairs["mean_tpot"].abs() <= shares * pairs["mean_tpot_width"])[pairs["mean_tpot"].notna()]
        for way, own in (*pairs.groupby("differs in"), ("any", pairs)):
            clear = own[own["gap"].abs() > np.log1p(CLEAR_GAP)]
            right = (clear["gap"] * clear["simulated_gap"] > 0).mean()
            held = inside.reindex(own.index).dropna().mean()
            yield {
                "differs in": way,
                "clear pairs": len(clear),
                "faster named %": 100 * right,
                "TPOT inside %": 100 * held,
            }

    return pd.DataFrame(rows()).round(1)


def widths_of(runs: pd.DataFrame, families: Counter[str], pairs: pd.DataFrame) -> Widths:
    sampled = runs[runs["sampled"]]
    sizes = sampled["reach_active_parameters_b"].round(1)
    reach = {
        "active_parameters_b": (sizes.min(), sizes.max()),
        "context_tokens": power_of_two(int(sampled["reach_context_tokens"].max())),
        "decodes": power_of_two(int(sampled["reach_decodes"].max())),
        "gpus": int(sampled["reach_gpus"].max()),
        "features": sorted(set().union(*sampled["reach_features"])),
    }
    return Widths(
        families=dict(sorted(families.items())),
        weights={metric: _width_weights(runs, metric) for metric in METRICS},
        difference={metric: min(_difference_share(pairs, metric), 1.0) for metric in METRICS},
        gpus=sorted(sampled["gpu"].unique()),
        reach=reach,
    )


def stored_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the errors and bands of the sampled runs, and of those that are reported apart."""
    kept = runs[runs["sampled"] | (runs["scored"] == 0) | (runs["serving"] == "pipelined")]
    labels = ["run", "family", "sampled", "engine", "vendor", "kind", "serving"]
    return kept[[*labels, *METRICS, *(f"{metric}_band" for metric in METRICS)]].round(3)
