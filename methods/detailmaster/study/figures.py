"""The `detailmaster` study's figures."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart

_SHARE = (-0.03, 1.03)


def _errors(rows: pd.DataFrame, value: str, prefix: str = "") -> Any:
    return np.abs(rows[[f"{prefix}low", f"{prefix}high"]].to_numpy(float).T - rows[value].to_numpy(float))


def _dots(axes: Any, rows: pd.DataFrame, value: str, prefix: str, index: int, of: int, label: str) -> None:
    """Draw one series of shares with their intervals, a row of the table to a line."""
    style = plotting.line_style(index) | {"linestyle": "", "linewidth": 1.3, "markersize": 5}
    places = np.arange(len(rows)) + 0.6 * ((index + 0.5) / of - 0.5)
    axes.errorbar(rows[value], places, xerr=_errors(rows, value, prefix), label=label, **style)
    axes.set(xlim=_SHARE, ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def accuracy(judge: pd.DataFrame, evaluator: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 2, width=4.4, height=3)
    tables = {"The judge alone": judge, "The whole evaluator": evaluator}
    for axes, (title, rows) in zip(grid[0], tables.items(), strict=True):
        for index, value in enumerate(("sensitivity", "specificity")):
            _dots(axes, rows, value, f"{value}_", index, 2, value)
        label = "{dimension}\n{true_items} true, {false_items} false"
        names = [label.format_map(row) for _, row in rows.iterrows()]
        axes.set_yticks(range(len(rows)), names, fontsize=8)
        axes.set_title(title)
    plotting.legend_above(figure)
    caption = (
        "The shares of true statements passed and of false ones failed, with 95% intervals over pictures. "
        "At chance, the two add up to 100%."
    )
    return Chart("evaluator", caption, figure)


def nine_scores(table: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 1, width=6, height=3.2)
    sets = table.groupby("pictures", sort=False)
    for index, (name, rows) in enumerate(sets):
        _dots(grid[0, 0], rows, "score", "", index, sets.ngroups, str(name))
        grid[0, 0].set_yticks(range(len(rows)), rows["kind"])
    plotting.legend_above(figure, 3)
    return Chart("scores", "The share of scored items that pass, with 95% intervals over pictures.", figure)


def by_length(table: pd.DataFrame, caption: str) -> Chart:
    dimensions = table.groupby("dimension", sort=False)
    figure, panels = plotting.wrapped_panels(dimensions.ngroups, width=2.9, height=2.3, sharey=True)
    for axes, (dimension, own) in zip(panels, dimensions, strict=True):
        for index, (name, rows) in enumerate(own.groupby("pictures", sort=False)):
            style: dict[str, Any] = plotting.line_style(index) | {"label": str(name), "elinewidth": 0.9}
            axes.errorbar(rows["mean_tokens"], rows["score"], yerr=_errors(rows, "score"), **style)
        axes.set(title=str(dimension).capitalize(), xlabel="Mean tokens in the prompt", ylim=_SHARE)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    plotting.legend_above(figure, 3)
    return Chart("by_length", caption, figure)


def windows(table: pd.DataFrame, short: int) -> Chart:
    figure, grid = plotting.panels(1, 1, width=6, height=3.2)
    axes = grid[0, 0]
    for index, (dimension, rows) in enumerate(table.groupby("dimension", sort=False)):
        style: dict[str, Any] = plotting.line_style(index) | {"label": str(dimension), "elinewidth": 0.9}
        axes.errorbar(rows["tokens"], rows["score"], yerr=_errors(rows, "score"), **style)
    axes.axvline(short, color="#555555", linestyle=":", lw=1)
    axes.set(xlabel="Tokens that the generator reads", ylabel="Items passed", ylim=_SHARE, xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    plotting.legend_above(figure, 5)
    caption = (
        "A faultless generator's scores, with 95% intervals over pictures. The last point reads everything."
    )
    return Chart("windows", caption, figure)


def truncation(table: pd.DataFrame, tokens: "pd.Series[int]") -> Chart:
    figure, grid = plotting.panels(1, 2, width=4, height=3.1)
    lengths, shares = grid[0]
    lengths.hist(tokens, bins=20, color="#c4c4c4")
    windows = table.groupby("window", sort=False)
    for index, (window, rows) in enumerate(windows):
        style = plotting.line_style(index) | {"linestyle": "", "label": f"{window} tokens"}
        lengths.axvline(window, color=style["color"])
        shares.plot(rows["share"], rows["kind"], **style)
    lengths.set(xlabel="Tokens in the prompt", ylabel="Prompts", xlim=(0, None))
    shares.set(xlabel="Share inside the window", xlim=_SHARE)
    shares.yaxis.set_inverted(True)
    shares.xaxis.set_major_formatter(PercentFormatter(1))
    plotting.legend_above(figure)
    caption = "What each window keeps. Annotations count only where the prompt has them word for word."
    return Chart("truncation", caption, figure)
