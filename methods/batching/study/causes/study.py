"""The `crossover-causes` study: is EB's gain due to memory bandwidth, or to the attention kernel?

The paper compares GPUs that differ in both. Here each is varied alone. This study is ours.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import pandas as pd
from pydantic import Field

from hwbed.core.claims import Claim, claim_above
from hwbed.core.display.headlines import over_sweep
from hwbed.core.hardware.gpu import Gpu, Rate
from hwbed.core.settings import NonNegative
from hwbed.core.study import Cell, Outcome, Study, Summary, by_point, first_point_note, metrics_table
from hwbed.core.winners import is_tie
from hwbed.methods.batching.study.causes.attribution import FACTORS, SWAPS, shapley, swapped
from hwbed.methods.batching.study.crossover.settings import EbAgainstMb
from hwbed.methods.batching.study.crossover.study import Simulation, require_servable, run_simulation
from hwbed.methods.shared.closed_loop import Clients
from hwbed.methods.shared.serving_notes import assumptions, trust_sentence


class Causes(EbAgainstMb):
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
    first, second = map(settings.deployment, settings.gpus)
    variants: list[tuple[dict[str, Any], Gpu]] = [
        ({"gpu": first.gpu.name, "swapped": _name(swap)}, swapped(first, second, swap)) for swap in SWAPS
    ]
    for gpu, bandwidth, scale in itertools.product(
        settings.gpus, settings.memory_bandwidths_gb_s, settings.interference
    ):
        changes = {"memory_bandwidth_gb_s": bandwidth, "interference": scale}
        variants.append(({"gpu": gpu.name, **changes}, gpu.changed(**changes)))
    made, blank = [], dict.fromkeys(["gpu", "swapped", "memory_bandwidth_gb_s", "interference"])
    for (labels, gpu), scheduler in itertools.product(variants, ("mb", "eb")):
        server = settings.deployment(gpu)
        work = Simulation(server, settings.workload, settings.scheduler, scheduler, settings.concurrency)
        made.append(Cell(work, blank | labels | {"scheduler": scheduler}))
    return made


def _gains(rows: pd.DataFrame, *keys: str) -> "pd.Series[float]":
    rates = rows.pivot_table("total_token_throughput", list(keys), "scheduler")
    return rates["eb"] / rates["mb"] - 1


class Split:
    """The outcomes of one point of a sweep, with EB's gain split among the factors."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.settings: Causes = outcomes[0].settings
        self.rows = metrics_table(outcomes)
        self.gains = _gains(self.rows, "repeat", "swapped").unstack("swapped")  # [repeats, swaps]
        by_repeat = ({swap: row[_name(swap)] for swap in SWAPS} for _, row in self.gains.iterrows())
        self.effects = pd.DataFrame(map(shapley, by_repeat))  # [repeats, factors]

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

    def is_close(self) -> bool:
        """Return whether EB's gains on the two GPUs are within the error band of each other."""
        before, after = self.gains.mean()[[_name(()), _name(FACTORS)]]
        ends = self.rows[self.rows["swapped"].isin([_name(()), _name(FACTORS)])]
        return bool(is_tie((1 + after) / (1 + before) - 1, ends["throughput_band"].max()))

    def headline(self, judged: Claim) -> str:
        if self.is_close():
            return "Exclusive batching pays about as well on one of these GPUs as on the other."
        reason = "the main reason why exclusive batching suits one GPU better"
        return {
            "holds": f"Memory bandwidth is {reason}.",
            "fails": f"Memory bandwidth is not {reason}.",
            "inconclusive": f"This run cannot tell whether memory bandwidth is {reason}.",
        }[judged.verdict]

    def conclusion(self) -> str:
        (first, second), effects = self.settings.gpus, self.effects.mean()
        before, after = self.gains.mean()[[_name(()), _name(FACTORS)]]
        largest_first = effects.abs().sort_values(ascending=False).index
        parts = ", ".join(f"{factor} {100 * effects[factor]:+.0f}" for factor in largest_first)
        return (
            f"At {self.settings.concurrency:,} clients, EB's gain over MB goes from {before:+.0%} on "
            f"{first.name} to {after:+.0%} on {second.name}"
            f"{', which is within the error band' if self.is_close() else ''}. In points, the change is due "
            f"to: {parts}."
        )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.batching.study.causes import figures

    splits = {name: Split(group) for name, group in by_point(outcomes).items()}
    claims, tables, headlines = [], [], {}
    for name, split in splits.items():
        effects = split.effects if split.effects.sum(axis=1).mean() >= 0 else -split.effects
        lead = effects["bandwidth"] - effects.drop(columns="bandwidth").max(axis=1)
        statement = "Memory bandwidth explains more of the difference than any other factor"
        claims.append(claim_above(f"{statement} ({name})" if name else statement, lead, 0))
        headlines[name] = split.headline(claims[-1])
        swept = {key: split.rows[key].iloc[0] for key in outcomes[0].swept}
        tables.append(split.table().mul(100).round(1).add_suffix(", points").reset_index().assign(**swept))
    first = next(iter(splits.values()))
    scope = first_point_note(splits)
    gpus = [gpu.name for gpu in first.settings.gpus]
    maps = _gains(first.rows, "gpu", "interference", "memory_bandwidth_gb_s")
    return Summary(
        headline=over_sweep(headlines),
        conclusion=f"{first.conclusion()}{scope} {trust_sentence(first.rows, {'throughput': 'throughput'})}",
        claims=claims,
        charts=[
            figures.waterfall(first.gains[_name(())].mean(), first.table()["effect"], gpus),
            figures.cause_maps({gpu: maps.unstack().loc[[gpu]].droplevel(0) for gpu in gpus}),
        ],
        tables={"causes": pd.concat(tables, ignore_index=True)},
        assumptions=[
            "The first GPU takes the second's parts in all 16 combinations. A factor's effect is its "
            "Shapley value: the mean over every order of swapping. Factors interact, so the effects when "
            "swapped first and last differ.",
            "No measured GPU has one's bandwidth with the other's kernel, so the split rests on the form "
            "of the step cost. The kernel's term was fitted to measured steps; its cause, FlashAttention 2's "
            "handling of grouped heads, is our reading.",
            *assumptions(map(first.settings.deployment, first.settings.gpus)),
        ],
        plotted=(),
    )


STUDY = Study(settings=Causes, cells=cells, run=run_simulation, summarize=summarize, basis="simulated")
