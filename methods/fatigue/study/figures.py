"""The `fatigue-index` study's figures."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from hwbed.core.bootstrap import Estimate
from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.fatigue.study.detection import (
    AUROC_THAT_MATTERS,
    EARLY,
    INDEX,
    RIVAL,
    Measures,
    main_label,
)
from hwbed.methods.fatigue.study.point import HUMAN, Point
from hwbed.methods.fatigue.study.stress import Contrast

_GREY = "#555555"


def charts(point: Point, found: Measures, contrasts: Sequence[Contrast]) -> Iterator[Chart]:
    if any(statistic == main_label(point) for _, statistic in found):
        yield _detection(found, main_label(point))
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


def _detection(found: Measures, statistic: str) -> Chart:
    groups = {group: each for (group, own), each in found.items() if own == statistic}
    figure, grid = plotting.panels(1, 2, width=4, height=1.2 + 0.45 * len(groups), sharey=True)
    areas, gains = grid.flat
    for place, score in enumerate((INDEX, RIVAL)):
        style = {"color": plotting.COLOURS[place], "marker": "os"[place], "label": score}
        _intervals(areas, [each[score] for each in groups.values()], 0.25 * (place - 0.5), **style)
    leads = (("index over entropy", INDEX, RIVAL), ("control: whole reply over two thirds", RIVAL, EARLY))
    for place, (label, *scores) in enumerate(leads):
        style = {"color": ("#000000", "#999999")[place], "marker": "D^"[place], "label": label}
        _intervals(gains, [each.gain(*scores) for each in groups.values()], 0.25 * (place - 0.5), **style)
    gains.axvline(0, color=_GREY, linewidth=0.8)
    gains.axvline(AUROC_THAT_MATTERS, color=_GREY, linewidth=1, linestyle=":", label="a gain that matters")
    gains.set_xlabel("Paired gain in AUROC")
    areas.set(xlabel=statistic, ylim=(len(groups) - 0.5, -0.5))
    areas.set_yticks(range(len(groups)), list(groups))
    plotting.legend_above(figure, 3)
    caption = (
        "The index against entropy alone, with 95% intervals. A decoding needs five replies of each kind."
    )
    return Chart("detection", caption, figure)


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
