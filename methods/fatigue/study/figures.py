"""The `fatigue-index` study's figures."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from hwbed.core.bootstrap import Estimate
from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.fatigue.study.detection import POOLED, SPEARMAN, Measures, main_label
from hwbed.methods.fatigue.study.point import HUMAN, Point
from hwbed.methods.fatigue.study.stress import Contrast

_GREY = "#555555"


def charts(point: Point, found: Measures, contrasts: Sequence[Contrast]) -> Iterator[Chart]:
    if statistics := [each for each in (main_label(point), SPEARMAN) if any(each in key for key in found)]:
        yield _detection(found, statistics)
    if point.traces:
        yield _traces(point)
    if contrasts:
        yield _stress(point, contrasts)


def _colour(names: Sequence[str], name: str) -> str:
    return plotting.COLOURS[names.index(name) % 6] if name in names else "#000000"


def _intervals(axes: Axes, estimates: Sequence[Estimate], offset: float, **style: Any) -> None:
    value, low, high = np.transpose(estimates)
    places = np.arange(len(estimates)) + offset
    axes.hlines(places, low, high, color=style["color"], linewidth=1.2)
    axes.plot(value, places, linestyle="none", **style)


def _detection(found: Measures, statistics: Sequence[str]) -> Chart:
    figure, grid = plotting.panels(1, len(statistics), width=4.2, height=3.6, sharey=True)
    groups, scores = list(dict.fromkeys(group for group, _ in found)), list(next(iter(found.values())).scores)
    for axes, statistic in zip(grid.flat, statistics, strict=True):
        for index, group in enumerate(groups):
            if each := found.get((group, statistic)):
                offset = 0.7 * (index - (len(groups) - 1) / 2) / len(groups)
                colour = _colour([name for name in groups if name != POOLED], group)
                marker = plotting.line_style(index)["marker"]
                estimates = [each[score] for score in scores]
                _intervals(axes, estimates, offset, color=colour, marker=marker, label=group)
        axes.axvline(0 if statistic == SPEARMAN else 0.5, color=_GREY, linewidth=0.8)
        axes.set_xlabel(statistic)
    grid[0, 0].set_yticks(range(len(scores)), scores)
    grid[0, 0].invert_yaxis()
    drawn = {line.get_label(): line for axes in grid.flat for line in axes.lines}
    handles = [drawn[each] for each in groups if each in drawn]
    figure.legend(handles=handles, loc="outside upper center", ncols=4)
    caption = "Each score against repetition, with 95% intervals: over all decodings, and within each."
    return Chart("detection", f"{caption} The grey line is chance.", figure)


def _traces(point: Point) -> Chart:
    figure, grid = plotting.panels(1, len(point.presets), width=4, height=2.9, sharey=True)
    decodings = [decoding.name for decoding in point.settings.decodings]
    panels = dict(zip(point.presets, grid.flat, strict=True))
    for (name, source), probes in point.traces.items():
        if name not in panels:
            continue
        spread = probes.groupby("step")["smoothed"].quantile(np.array([0.25, 0.5, 0.75])).unstack()
        colour, dashes = _colour(decodings, source), "--" if source == HUMAN else "-"
        panels[name].plot(spread.index, spread[0.5], color=colour, linestyle=dashes, label=source)
        panels[name].fill_between(spread.index, spread[0.25], spread[0.75], color=colour, alpha=0.13, lw=0)
    for name, axes in panels.items():
        on, off = point.presets[name].thresholds
        for level, word, side in ((on, "on", "bottom"), (off, "off", "top")):
            axes.axhline(level, color=_GREY, linewidth=0.8, linestyle=":")
            axes.text(1, level, f" alert {word}", transform=axes.get_yaxis_transform(), va=side, fontsize=7.5)
        axes.set(title=f"{name.capitalize()} preset", xlabel="Tokens generated", ylim=(0, 1))
    grid[0, 0].set_ylabel("Smoothed index")
    plotting.legend_above(figure, 4)
    caption = "The median and quartiles of the smoothed index as text is generated."
    return Chart("index_over_time", caption, figure)


def _stress(point: Point, contrasts: Sequence[Contrast]) -> Chart:
    figure, grid = plotting.panels(1, 3, width=3.2, height=0.9 + 0.33 * len(contrasts), sharey=True)
    index, attention, entropy = grid.flat
    for place, preset in enumerate(point.presets):
        style = {"color": plotting.COLOURS[3 + place], "marker": "os"[place], "label": f"{preset} preset"}
        offset = 0.25 * (place - (len(point.presets) - 1) / 2)
        _intervals(index, [each.changes[preset] for each in contrasts], offset, **style)
    for axes, column in ((attention, "attention_sum"), (entropy, "entropy")):
        _intervals(axes, [each.changes[column] for each in contrasts], 0, color="#000000", marker="o")
    for axes, label in zip(grid.flat, ("the index", "summed attention", "entropy (nats)"), strict=True):
        axes.axvline(0, color=_GREY, linewidth=0.8)
        axes.set_xlabel(f"Change in {label}")
        axes.locator_params(axis="x", nbins=5)
    index.set_yticks(range(len(contrasts)), [each.name for each in contrasts])
    index.set_ylim(len(contrasts) - 0.5, -0.5)
    plotting.legend_above(figure)
    return Chart("stress", "Paired changes on the same questions, with 95% intervals.", figure)
