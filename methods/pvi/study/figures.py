"""The `pvi` study's figures."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.pvi.study.claims import Tables

_RULE: dict[str, Any] = {"color": "#555555", "linewidth": 0.8, "linestyle": ":"}
_PVI, _VI = plotting.COLOURS[:2]
_MOST_PARAMETERS = 20


def _gaussian(axes: Axes, runs: pd.DataFrame) -> None:
    axes.scatter(runs["arm"], runs["sd"], s=14, color=np.where(runs["arm"] == "vi", _VI, _PVI))
    axes.scatter(runs["arm"], runs["exact_sd"], s=250, marker="_", color="k", linewidth=0.6, label="exact")
    axes.set(title="A model that is too narrow", xlabel="Objective", ylabel="Fitted sd")
    axes.margins(x=0.15)


def _control(axes: Axes, runs: pd.DataFrame) -> None:
    means = runs.groupby("rows")[["sd", "exact_sd"]].mean()
    axes.plot(means["sd"], "o-", color=_PVI, label="PVI")
    axes.plot(means["exact_sd"].where(means["exact_sd"] > 0), label="PVI's exact optimum", **_RULE)
    axes.plot(means.index, 1 / np.sqrt(means.index + 1), "s-", color=_VI, label="the posterior")
    axes.set(title="A correct model", xlabel="Rows", ylabel="Mean fitted sd")
    plotting.log_scale(axes, "x", list(means.index))
    plotting.log_scale(axes, "y")


def _bias(axes: Axes, runs: pd.DataFrame) -> None:
    axes.plot(runs["draws"], runs["sd"], "o", color=_PVI)
    axes.plot(runs.groupby("draws")["sd"].mean(), color=_PVI)
    axes.axhline(runs["exact_sd"].mean(), label="exact optimum", **_RULE)
    axes.set(title="The log score with few draws", xlabel="Draws a step", ylabel="Fitted sd")
    plotting.log_scale(axes, "x", sorted(set(runs["draws"])))


def _slopes(axes: Axes, runs: pd.DataFrame) -> None:
    columns = pd.MultiIndex.from_product([["log", "vi"], runs["slope"].unique()])
    means = runs.pivot_table("sd", "rows", ["arm", "slope"]).reindex(columns=columns)
    axes.plot(means["log", "x1"], "o-", color=_PVI, label="PVI, varying")
    for arm, marks, colour, label in (("log", "o--", _PVI, "PVI, fixed"), ("vi", "s-", _VI, "VI, all")):
        own = means.xs(arm, axis=1).drop(columns=["x1"] if arm == "log" else [])
        lines = axes.plot(own, marks, color=colour, fillstyle="none", lw=1)
        lines[0].set_label(label)
    axes.set(title="Three slopes, of which one varies", xlabel="Rows", ylabel="Mean fitted sd")
    axes.set_ylim(means.min().min() / 3, means.max().max() * 1.3)  # Room for the legend
    plotting.log_scale(axes, "x", list(means.index))
    plotting.log_scale(axes, "y")


_SPREADS = {"gaussian": _gaussian, "control": _control, "bias": _bias, "slopes": _slopes}


def _spreads(raw: Tables, names: list[str]) -> Chart:
    figure, grid = plotting.wrapped_panels(len(names))
    for axes, name in zip(grid, names, strict=True):
        _SPREADS[name](axes, raw[name])
        plotting.legend(axes, loc={"gaussian": "center", "bias": "lower right"}.get(name, "lower left"))
    return Chart("spreads", "The fitted spread of a mean, and of a regression's slopes, over seeds.", figure)


def _golf(putts: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, putts["model"].nunique(), sharey=True)
    for axes, (model, own) in zip(grid[0], putts.groupby("model", sort=False), strict=True):
        for arm, colour, label in (("log", _PVI, "PVI"), ("vi", _VI, "ordinary VI")):
            band = own[own["arm"] == arm]
            style: dict[str, Any] = {"color": colour, "alpha": 0.35, "lw": 0, "label": label}
            axes.fill_between(band["feet"], band["low"], band["high"], **style)
        axes.plot(own["feet"], own["holed"], "k.", label="observed")
        axes.set(title=f"The {model} model", xlabel="Distance (feet)", xticks=[2, 5, 10, 15, 20])
    grid[0, 0].set_ylabel("Putts holed")
    grid[0, 0].yaxis.set_major_formatter(PercentFormatter(1))
    plotting.legend_above(figure)
    return Chart("golf", "90% predictive bands, fitted to all 19 distances. Data from Berry (1996).", figure)


def _angles(angles: pd.DataFrame) -> Chart:
    first = angles[angles["repeat"] == angles["repeat"].min()]
    figure, grid = plotting.panels(1, 1)
    axes = grid[0, 0]
    axes.fill_between(first["angle"], first["truth"], step="mid", color="#cccccc", label="true angles")
    for index, (family, label) in enumerate({"flow": "flow", "diagonal": "Gaussian (of the logit)"}.items()):
        if family in first:
            axes.plot(first["angle"], first[family], label=label, **plotting.line_style(index, markers=False))
    axes.set(xlabel="Opening angle (radians)", ylabel="Density")
    plotting.legend_above(figure)
    caption = "The population that CRPS recovers from images alone, with the first seed."
    return Chart("angles", caption, figure)


def _regressions(scores: pd.DataFrame, parameters: pd.DataFrame) -> Chart:
    """Draw each score's gain over VI. For one table, draw each parameter's part in it too."""
    gains = scores.dropna(subset="gain") if "gain" in scores else scores[:0]
    one = scores["set"].nunique() == 1
    shown = parameters.dropna(subset="gain").nlargest(_MOST_PARAMETERS, "gain")
    count = gains["arm"].nunique() + one
    height = 1.2 + 0.2 * (len(shown) if one else scores["set"].nunique())
    figure, grid = plotting.wrapped_panels(count, width=3.3, height=height)
    for axes, (arm, own) in zip(grid, gains.groupby("arm", sort=False), strict=False):
        axes.errorbar(own["gain"], own["set"], xerr=own["gain_high"] - own["gain"], fmt="o", color=_PVI)
        axes.set(title=f"PVI by the {arm} score", xlabel="Gain over VI, a row")
        axes.margins(y=0.15)
    caption = "Held-out scores, with 95% intervals over rows."
    if one:
        caption += " Blue bars are heterogeneous."
        colours = np.where(shown["heterogeneous"], _PVI, "#bbbbbb")
        grid[-1].barh(shown["parameter"], shown["gain"], color=colours)
        grid[-1].set(title="Loss from holding it fixed", xlabel="Score, a row")
    for axes in grid:
        axes.axvline(0, **_RULE)
        axes.yaxis.set_inverted(True)
        axes.xaxis.set_major_locator(MaxNLocator(3))
    return Chart("regressions", caption, figure)


def charts(raw: Tables, tables: Tables) -> list[Chart]:
    made = []
    if "regressions" in tables:
        made.append(_regressions(tables["regressions"], tables["regression_parameters"]))
    if names := [name for name in _SPREADS if name in raw]:
        made.append(_spreads(raw, names))
    return made + [draw(raw[name]) for name, draw in (("putts", _golf), ("angles", _angles)) if name in raw]
