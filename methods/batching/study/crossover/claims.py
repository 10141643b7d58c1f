"""The results of one crossover scenario, arranged for its claims and figures."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from hwbed.core.study import Outcome, metrics_table
from hwbed.core.winners import Change, winner_changes
from hwbed.methods.batching.study.crossover.settings import Crossover
from hwbed.sim.stacks.stack import load_stack

_AXES = {
    "clients": ["concurrency"],
    "map": ["decode_share", "concurrency"],
    "bandwidth": ["memory_bandwidth_gb_s"],
    "model": ["model"],
    "shift": [],
}


class Findings:
    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.outcomes = outcomes
        self.settings: Crossover = outcomes[0].settings
        self.gpus = [gpu.name for gpu in self.settings.gpus]
        stack = load_stack(self.settings.stack)
        self.stack, self.own_scheduler = stack.name, "default" if stack.prefill_first else "mb"
        self.fewest, self.most = min(self.settings.concurrency), max(self.settings.concurrency)

    @cached_property
    def _rows(self) -> pd.DataFrame:
        rows = metrics_table(self.outcomes)
        return rows[rows["completed"] > 0]

    def throughput(self, panel: str, gpu: str) -> pd.DataFrame:
        """Return total tokens a second: a column per scheduler, a row per point and repeat."""
        rows = self.rows(panel, gpu)
        index = [*_AXES[panel], "repeat"]  # The model panel keeps the best of its slot counts.
        table = rows.pivot_table("total_token_throughput", index, "scheduler", aggfunc="max")
        return table[list(rows["scheduler"].unique())]

    def gains(self, panel: str, gpu: str) -> pd.DataFrame:
        """Return EB's gain over MB: a row per point, a column per repeat."""
        throughput = self.throughput(panel, gpu)
        return pd.DataFrame((throughput["eb"] / throughput["mb"] - 1).unstack("repeat"))

    def at_most_clients(self) -> list[Outcome]:
        labels = {"panel": "clients", "concurrency": self.most}
        return [outcome for outcome in self.outcomes if labels.items() <= outcome.cell.labels.items()]

    def by_clients(self, gpu: str) -> pd.DataFrame:
        return self.throughput("clients", gpu).groupby("concurrency").mean()

    def changes(self, gpu: str) -> list[Change]:
        rates = self.by_clients(gpu)[["mb", "eb"]]
        return winner_changes(rates, higher_is_better=True, log=True, tie=self.bands(gpu))

    def rows(self, panel: str, gpu: str) -> pd.DataFrame:
        return self._rows[(self._rows["panel"] == panel) & (self._rows["gpu"] == gpu)]

    def bands(self, gpu: str) -> "pd.Series[float]":
        """Return the throughput's error band at each number of clients."""
        return self.rows("clients", gpu).groupby("concurrency")["throughput_difference_band"].max()

    def tables(self, name: str, **labels: Any) -> list[pd.DataFrame]:
        """Return a table of the cell with these labels, from each repeat."""
        matching = (o for o in self.outcomes if labels.items() <= o.cell.labels.items())
        return [outcome.result.tables[name] for outcome in matching if name in outcome.result.tables]

    @cached_property
    def mean_lengths(self) -> tuple[float, float]:
        rows = self._rows[self._rows["panel"] == "clients"]
        count = rows["completed"].sum()
        return rows["total_input_tokens"].sum() / count, rows["total_output_tokens"].sum() / count
