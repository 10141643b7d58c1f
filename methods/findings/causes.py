"""The `crossover-causes` study: is EB's gain due to memory bandwidth, or to the attention kernel?

The paper compares GPUs that differ in both. Here each is varied alone. This study is ours.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pydantic import Field

from hwbed.core.claims import claim_above
from hwbed.core.contest import is_tie
from hwbed.core.gpu import Gpu, Rate
from hwbed.core.settings import NonNegative
from hwbed.core.study import Cell, Outcome, Study, Summary, by_point, first_point_note, metrics_table
from hwbed.methods.crossover.settings import Clients, Comparison
from hwbed.methods.crossover.study import Simulation, require_servable, run_simulation
from hwbed.methods.findings.attribution import FACTORS, SWAPS, shapley, swapped
from hwbed.methods.serving.assumptions import assumptions, trust_sentence


class Causes(Comparison):
    """Vary bandwidth and attention interference apart, and split EB's gain between them."""

    gpus: tuple[Gpu, ...] = Field(min_length=2, max_length=2)
    """The two GPUs whose difference is to be explained."""
    concurrency: Clients = 2048
    """Clients."""
    memory_bandwidths_gb_s: tuple[Rate, ...] = Field(default=(800, 1600, 2400, 4800, 8000), min_length=2)
    """The columns of the map."""
    interference: tuple[NonNegative, ...] = Field(default=(0, 0.25, 0.5, 1, 2), min_length=2)
    """Its rows: what mixing adds to attention, as a multiple of the kernel's own."""


def _name(swap: Sequence[str]) -> str:
    return " + ".join(swap) or "nothing"


def cells(settings: Causes) -> list[Cell]:
    require_servable(settings)
    first, second = settings.gpus
    variants: list[tuple[dict[str, Any], Gpu]] = [
        ({"gpu": first.name, "swapped": _name(swap)}, swapped(first, second, swap, settings.stack))
        for swap in SWAPS
    ]
    for gpu, bandwidth, scale in itertools.product(
        settings.gpus, settings.memory_bandwidths_gb_s, settings.interference
    ):
        changes = {"memory_bandwidth_gb_s": bandwidth, "interference": scale}
        variants.append(({"gpu": gpu.name, **changes}, gpu.changed(**changes)))
    return [
        Cell(
            Simulation(
                settings.deployment(gpu),
                settings.workload,
                settings.scheduler,
                scheduler,
                settings.concurrency,
            ),
            dict.fromkeys(["gpu", "swapped", "memory_bandwidth_gb_s", "interference"])
            | labels
            | {"scheduler": scheduler},
        )
        for labels, gpu in variants
        for scheduler in ("mb", "eb")
    ]


def _gains(rows: pd.DataFrame, *keys: str) -> "pd.Series[float]":
    rates = rows.pivot_table("total_token_throughput", list(keys), "scheduler")
    return rates["eb"] / rates["mb"] - 1


@dataclass(frozen=True)
class Split:
    settings: Causes
    rows: pd.DataFrame
    gains: pd.DataFrame
    """EB's gain: a row per repeat, a column per swap."""

    @property
    def effects(self) -> pd.DataFrame:
        return pd.DataFrame(
            [shapley({swap: row[_name(swap)] for swap in SWAPS}) for _, row in self.gains.iterrows()]
        )

    def table(self) -> pd.DataFrame:
        """Return each factor's effect on EB's gain: in the mean order, swapped first and swapped last."""
        gains, none, every = self.gains.mean(), _name(()), _name(FACTORS)
        columns = {
            "effect": self.effects.mean(),
            "swapped first": {factor: gains[factor] - gains[none] for factor in FACTORS},
            "swapped last": {
                factor: gains[every] - gains[_name([f for f in FACTORS if f != factor])] for factor in FACTORS
            },
        }
        return pd.DataFrame(columns).rename_axis("factor")

    def conclusion(self) -> str:
        (first, second), effects = self.settings.gpus, self.effects.mean()
        before, after = self.gains.mean()[[_name(()), _name(FACTORS)]]
        parts = ", ".join(
            f"{factor} {100 * effects[factor]:+.0f}"
            for factor in effects.abs().sort_values(ascending=False).index
        )
        ends = self.rows[self.rows["swapped"].isin([_name(()), _name(FACTORS)])]
        close = is_tie((1 + after) / (1 + before) - 1, ends["throughput_band"].max())
        return (
            f"At {self.settings.concurrency:,} clients, EB's gain over MB goes from {before:+.0%} on "
            f"{first.name} to {after:+.0%} on {second.name}"
            f"{', which is within the error band' if close else ''}. In points, the change is due to: "
            f"{parts}."
        )


def _splits(outcomes: Sequence[Outcome]) -> Iterator[tuple[str, Split]]:
    for name, group in by_point(outcomes).items():
        rows = metrics_table(group)
        yield (
            name,
            Split(
                group[0].settings, rows, pd.DataFrame(_gains(rows, "repeat", "swapped").unstack("swapped"))
            ),
        )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.findings import figures

    splits, claims, tables = dict(_splits(outcomes)), [], []
    for name, split in splits.items():
        effects, where = split.effects, f" ({name})" if name else ""
        effects *= 1 if effects.sum(axis=1).mean() >= 0 else -1
        lead = effects["bandwidth"] - effects.drop(columns="bandwidth").max(axis=1)
        claims.append(
            claim_above(
                f"Memory bandwidth explains more of the difference than any other factor{where}", lead, 0
            )
        )
        swept = {key: split.rows[key].iloc[0] for key in outcomes[0].swept}
        tables.append(split.table().mul(100).round(1).add_suffix(", points").reset_index().assign(**swept))
    first = next(iter(splits.values()))
    scope = first_point_note(splits)
    gpus = first.settings.gpus
    maps = _gains(first.rows, "gpu", "interference", "memory_bandwidth_gb_s")
    return Summary(
        conclusion=f"{first.conclusion()}{scope} {trust_sentence(first.rows, {'throughput': 'throughput'})}",
        claims=claims,
        charts=[
            figures.waterfall(
                first.gains[_name(())].mean(), first.table()["effect"], [gpu.name for gpu in gpus]
            ),
            figures.cause_maps({gpu.name: maps.unstack().loc[[gpu.name]].droplevel(0) for gpu in gpus}),
        ],
        tables={"causes": pd.concat(tables, ignore_index=True)},
        assumptions=[
            "The first GPU takes the second's parts in all 16 combinations. A factor's effect is its "
            "Shapley value: the mean "
            "over every order of swapping. Factors interact, so the effects when swapped first and last "
            "differ.",
            "No measured GPU has one's bandwidth with the other's kernel, so the split rests on the form "
            "of the step cost. The "
            "kernel's term was fitted to measured steps; its cause, FlashAttention 2's handling of grouped "
            "heads, is our reading.",
            *assumptions(first.settings.deployment(gpu) for gpu in gpus),
        ],
        plotted=(),
    )


STUDY = Study(settings=Causes, cells=cells, run=run_simulation, summarize=summarize, basis="simulated")
