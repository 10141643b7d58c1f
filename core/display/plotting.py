"""One look for every figure. Import this only on paths that draw."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from hwbed.core.display.spread import spread as spread

# Okabe and Ito's palette, which survives colour blindness. Markers and dashes survive greyscale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_MARKERS = "os^DvPX"
_DASHES = ("-", "-", "--", ":", "-.")
_UNLABELLED = re.compile(r"_nolegend_|_(child|container|line|collection|image)\d+")

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "savefig.dpi": 160,
    "svg.hashsalt": "hwbed",
    "text.parse_math": False,  # A "$" in a user's name is a dollar.
    "text.usetex": False,  # Whatever the user's matplotlibrc says. TeX would run their names as commands.
    "axes.formatter.use_mathtext": False,
}


def style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def line_style(index: int, *, markers: bool = True) -> dict[str, Any]:
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "linewidth": (2.2, 1.7, 1.3)[min(index, 2)],  # Earlier lines show from under later ones.
        "markersize": (6, 4.5, 3.5)[min(index, 2)],
        "marker": _MARKERS[index % len(_MARKERS)] if markers else None,
    }


def panels(
    rows: int, columns: int, *, width: float = 3.5, height: float = 2.7, **sharing: Any
) -> tuple[Figure, NDArray[Any]]:
    """Return a figure and its [rows, columns] axes, each about `width` by `height` inches."""
    figure = Figure(figsize=(max(width * columns, 5.2), height * rows + 0.5), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def wrapped_panels(count: int, **options: Any) -> tuple[Figure, list[Axes]]:
    """Return `count` panels, in rows of at most three."""
    columns = 2 if count == 4 else min(count, 3)
    figure, grid = panels(-(-count // columns), columns, **options)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


def titled_rows(titles: Sequence[str], columns: int, *, width: float) -> tuple[Figure, dict[str, list[Axes]]]:
    """Return a figure with a row of panels under each title."""
    figure, grid = panels(len(titles), columns, width=width, height=2.35)
    for title, row in zip(titles, grid, strict=True):
        row[0].set_title(title, loc="left", pad=9).set_in_layout(False)  # It may run over the next panels.
        row[0].set_title(" ", pad=9)  # This keeps its height free.
    return figure, {title: list(row) for title, row in zip(titles, grid, strict=True)}


def _entries(axes: Axes) -> Iterator[tuple[str, Any]]:
    artists: list[Any] = [*axes.lines, *axes.patches, *axes.collections, *axes.containers]
    for artist in artists:
        # matplotlib leaves out a label that starts with an underscore, as a user's name may.
        if (label := str(artist.get_label())).startswith("_") and not _UNLABELLED.fullmatch(label):
            artist.set_label(f" {label}")
    handles, labels = axes.get_legend_handles_labels()
    return zip(labels, handles, strict=True)


def legend(axes: Axes, **options: Any) -> None:
    """Add the axes' own legend. Use this where a label may be a user's text."""
    axes.legend(handles=[handle for _, handle in _entries(axes)], **options)


def legend_above(figure: Figure, columns: int = 5) -> None:
    entries = dict(entry for axes in figure.axes for entry in _entries(axes))
    if entries:
        figure.legend(handles=list(entries.values()), loc="outside upper center", ncols=columns)


def plain_ticks(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))


def log_scale(axes: Axes, which: str, ticks: Sequence[float] = ()) -> None:
    """Make an axis logarithmic with plain numbers. Call it after plotting."""
    axis = getattr(axes, f"{which}axis")
    getattr(axes, f"set_{which}scale")("log")
    low, high = axis.get_view_interval()
    if 0 < len(ticks) <= 12:
        axis.set_ticks(ticks[:: -(-len(ticks) // 6)])
    elif high / low < 3:
        axis.set_ticks([tick for tick in MaxNLocator(3).tick_values(low, high) if low <= tick <= high])
    elif which == "x" and high / low > 1e4:  # Plain numbers are wide, so label every second decade.
        axis.set_major_locator(LogLocator(base=100))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if np.log10(high / low) < 1.8 else (1,)))
    plain_ticks(axis)
    axis.set_minor_locator(NullLocator())


def ratio_scale(axes: Axes, ratios: NDArray[np.float64]) -> None:
    """Make the y axis show ratios evenly on either side of 1, wide enough for these."""
    reach = max(float(np.nanmax(np.abs(np.log(ratios)))) * 1.1, np.log(1.12))
    tick = max(step for step in (1.1, 1.25, 1.5, 2, 4, 10) if np.log(step) < reach)
    axes.set(yscale="log", ylim=np.exp([-reach, reach]))
    axes.set_yticks([1 / tick, 1, tick], [f"÷{tick:g}", "1", f"×{tick:g}"])
    axes.yaxis.set_minor_locator(NullLocator())
    axes.axhline(1, color="#555555", linewidth=0.8)


def mark_overloaded(axes: Axes, lines: pd.DataFrame, overloaded: pd.DataFrame) -> None:
    """Ring the points of overloaded runs. Both tables have a row for each x, and a column for each line."""
    rows, columns = overloaded.to_numpy(bool).nonzero()
    if len(rows):
        x, y = lines.index[rows], lines.to_numpy()[rows, columns]
        axes.scatter(x, y, s=75, facecolors="none", edgecolors="#b00020", zorder=4, label="overloaded")


def mark_changes(axes: Axes, labels: Mapping[float, str]) -> None:
    """Mark where the winner changes. Labels sit above the data, on lines of their own.

    Call it once the scales and limits are set.
    """
    place = axes.get_xaxis_transform()
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # settles any pending autoscale
    for index, (x, label) in enumerate(labels.items()):
        height = 0.99 - 0.065 * (index % 4)
        axes.axvline(x, ymax=height, color="#555555", linewidth=0.8, linestyle=":")
        across = axes.transAxes.inverted().transform(place.transform((x, 0)))[0]
        side = "left" if across < 0.5 else "right"
        axes.text(x, height, f" {label} ", transform=place, ha=side, va="top", fontsize=7)
    if labels:
        top = 1 / (0.97 - 0.065 * min(len(labels), 4))
        axes.set_ylim(top=axes.transData.inverted().transform(axes.transAxes.transform((0, top)))[1])


def stamp(figure: Figure, basis: str) -> None:
    """Say on the figure itself whether it is simulated, emulated or measured."""
    figure.text(0.996, 0.004, basis, ha="right", va="bottom", fontsize=7, color="#777777", style="italic")
    if isinstance(engine := figure.get_layout_engine(), ConstrainedLayoutEngine):
        margin = 0.1 / figure.get_figheight()
        engine.set(rect=(0, margin, 1, 1 - margin))


def settle(figure: Figure) -> None:
    """Lay the figure out for good. Otherwise each `savefig` would first draw it to do that again."""
    if engine := figure.get_layout_engine():
        own = figure.dpi
        figure.set_dpi(_STYLE["savefig.dpi"])
        engine.execute(figure)
        figure.set_dpi(own)
        with matplotlib.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
            figure.set_layout_engine(None)
