"""The `pearl` study's figures."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.pearl.study.arms import LEAK_ARMS, NO_CONTEXT, NON_PRIVATE, PEARL, REFILL_ARMS
from hwbed.methods.pearl.templates import DETAILS

_SCORES = {
    "fact_accuracy": "Has the fact",
    "unique_leakage": "Leaks a unique identifier",
    "repeated_leakage": "Leaks a repeated identifier",
    "unsupported_words": "Unsupported words an answer",
}
_LINES = (("refill_below", "refill below", ":"), ("redact_above", "redact above", "--"))
_COLOURS = {NO_CONTEXT: "#bbbbbb", NON_PRIVATE: "#bbbbbb", PEARL: plotting.COLOURS[4]}


def _dots(axes: Axes, place: int, values: "pd.Series[float]", colour: str, size: float) -> None:
    offsets = np.linspace(-0.28, 0.28, len(values) + 2)[1:-1]
    axes.plot(values, place + offsets, "o", color=colour, markersize=size, clip_on=False, in_layout=False)


def budgets(means: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 1, width=6.2, height=3.1)
    axes = grid[0, 0]
    for arm, own in means.groupby("arm", sort=False):
        style = plotting.line_style(REFILL_ARMS.index(str(arm)))
        axes.plot(own["answer_epsilon"], own["facts"], label=arm, clip_on=False, **style)
        axes.fill_between(
            own["answer_epsilon"], own["low"], own["high"], color=style["color"], alpha=0.1, lw=0
        )
    axes.set(xlabel="ε of one answer", ylabel="Facts in the answer", ylim=(0, 1))
    axes.set_xticks(means["answer_epsilon"].unique())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    plotting.legend_above(figure, 3)
    return Chart("budgets", "Each use of the same budget, with 95% intervals over the questions.", figure)


def arms(scores: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, len(_SCORES), width=2.6, height=2.6, sharey=True)
    for axes, (score, title) in zip(grid.flat, _SCORES.items(), strict=True):
        share = score != "unsupported_words"
        for place, arm in enumerate(LEAK_ARMS):
            values = scores[score].xs(arm, level="arm")
            axes.barh(place, values.mean(), 0.7, color=_COLOURS.get(arm, plotting.COLOURS[5]))
            _dots(axes, place, values, "#333333", 2)
            label = f"{values.mean():{'.0%' if share else '.1f'}}"
            axes.text(1.04, place, label, transform=axes.get_yaxis_transform(), va="center", fontsize=8)
        axes.set(title=title, xlim=(0, 1 if share else None))
        axes.grid(visible=False, axis="y")
        if share:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    grid[0, 0].set_yticks(range(len(LEAK_ARMS)), LEAK_ARMS)
    grid[0, 0].invert_yaxis()
    caption = "Each way of answering. Bars are means, and dots are seeds. Grey arms add no noise."
    return Chart("arms", caption, figure)


def gaps(public: pd.DataFrame, sentences: pd.DataFrame, rows: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 2, width=4.4, height=2.4, sharex=True)
    drafted = {"identifier": "has the identifier", "fact": "has the fact", "neither": "has neither"}
    sides = (
        ("Public examples: exact gaps", public, "gap", {kind: kind for kind in DETAILS}),
        ("Private drafts: released gaps", sentences, "noisy_gap", drafted),
    )
    for axes, (title, table, column, kinds) in zip(grid.flat, sides, strict=True):
        for place, kind in enumerate(() if table.empty else kinds):
            _dots(axes, place, table[column][table["kind"] == kind], plotting.COLOURS[(1, 2, 0, 5)[place]], 3)
        for name, label, dashes in _LINES:
            axes.axvline(rows[name].mean(), color="#555555", linewidth=1, linestyle=dashes, label=label)
        axes.set_yticks(range(len(kinds)), list(kinds.values()))
        axes.set(title=title, xlabel="Confidence gap (nats)", ylim=(len(kinds) - 0.5, -0.5))
    plotting.legend_above(figure)
    return Chart("gaps", "The confidence gap of each sentence. Lines are the seeds' mean thresholds.", figure)
