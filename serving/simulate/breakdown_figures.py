"""Where the steps' time goes and what fills a GPU's memory, as stacked bars."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.serving.simulate.breakdown import MOST_CELLS, SHARE, STEPS
from hwbed.sim.cost.step import PART_TITLES
from hwbed.sim.server.sizing import MEMORY_TITLES

# A part keeps its colour from report to report, and those that both figures have share theirs.
_BLUE, _RED, _GREEN, _PINK, _ORANGE, _SKY, _, _GREY = plotting.COLOURS
_PURPLE, _YELLOW, _DARK, _PALE = "#5D3A9B", "#F0E442", "#444444", "#E4E4E4"
_COLOURS = {
    **dict(zip(MEMORY_TITLES, (_BLUE, _RED, _SKY, _PURPLE, _ORANGE, _GREY, _GREEN, _PALE), strict=True)),
    **dict(
        zip(
            PART_TITLES,
            (_BLUE, _RED, _GREEN, _PINK, _ORANGE, _YELLOW, _DARK, _SKY, _PURPLE, _GREY),
            strict=True,
        )
    ),
}
_NARROWEST_LABELLED = 0.045
_NAME_WIDTH = 64


def charts(step_time: pd.DataFrame, gpu_memory: pd.DataFrame, cells: int) -> list[Chart]:
    some = " tables/ has every cell." if cells > MOST_CELLS else ""
    caption = "What fills one GPU's memory. In a pipeline, a GPU of the stage with the least room for KV."
    names = [textwrap.fill(name, _NAME_WIDTH) for name in gpu_memory["server"]]
    memory = Chart("memory", caption + some, _bars(names, gpu_memory.drop(columns="server"), "GiB", "{:.3g}"))
    if step_time.empty:
        return [memory]
    caption = (
        "Where the time of a step goes, in steps that only decode and in steps with a prefill. In brackets "
        "is each kind's share of all step time."
    )
    return [Chart("step_parts", caption + some, _step_bars(step_time)), memory]


def _step_bars(table: pd.DataFrame) -> Figure:
    """In a sweep, the bars of one kind stand together under its name, since cells compare within a kind."""
    is_sweep, names, rows = any(table.get("cell", ())), list[str](), list[int]()
    for kind in STEPS.values():
        own = table[table["steps"] == kind]
        if is_sweep and len(own):
            names.append(kind.capitalize())
            rows.append(-1)
        titles = list(own["cell"]) if is_sweep else [kind.capitalize()] * len(own)
        for name, share in zip(titles, own[SHARE], strict=True):
            names.append(textwrap.fill(f"{name} ({share:.0f}%)", _NAME_WIDTH))
        rows += list(own.index)
    parts = table.drop(columns=["cell", "steps", SHARE], errors="ignore").reindex(rows, fill_value=0.0)
    return _bars(names, parts, "Share of the step's time (%)", "{:.0f}%")


def _bars(names: Sequence[str], parts: pd.DataFrame, label: str, number: str) -> Figure:
    """A row of zeros is a heading."""
    lines = max(name.count("\n") for name in names) + 1
    figure, (axes,) = plotting.wrapped_panels(1, width=10.8, height=0.6 + len(names) * (0.16 + 0.14 * lines))
    places = np.arange(len(names), dtype=float)
    sizes = parts.to_numpy(float)
    ends, longest = sizes.cumsum(axis=1), sizes.sum(axis=1).max()
    for part, widths, rights in zip(parts.columns, sizes.T, ends.T, strict=True):
        colour, boxes = _COLOURS[part], []
        ink = "black" if np.dot(to_rgb(colour), (0.3, 0.59, 0.11)) > 0.55 else "white"
        for y, width, right in zip(places, widths, rights, strict=True):
            boxes.append(
                [(right - width, y - 0.4), (right, y - 0.4), (right, y + 0.4), (right - width, y + 0.4)]
            )
            if width >= _NARROWEST_LABELLED * longest:
                style = {"ha": "center", "va": "center_baseline", "fontsize": 8, "color": ink}
                axes.text(right - width / 2, y, number.format(width), style, in_layout=False)
        bars = PolyCollection(boxes, facecolor=colour, edgecolor="white", linewidth=0.4, label=part)
        axes.add_collection(bars, autolim=False)
    axes.set(xlabel=label, xlim=(0, longest), ylim=(places[-1] + 0.6, -0.6))
    axes.set_yticks(places, names, fontsize=8.5)
    for text, total in zip(axes.get_yticklabels(), ends[:, -1], strict=True):
        text.set_fontweight("normal" if total else "bold")
    axes.tick_params(axis="y", length=0)
    axes.grid(False)
    plotting.legend_above(figure, len(parts.columns) if len(parts.columns) <= 7 else 5)
    return figure
