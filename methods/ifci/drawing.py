"""Draws a partial ancestral graph, with its nodes on a circle."""

import textwrap
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Polygon

from hwbed.core.display import plotting
from hwbed.methods.ifci.pag import CIRCLE, HEAD
from hwbed.methods.ifci.stages import STAGE_COLOURS, STAGES

_TARGET = "#f5e6a8"


class End(NamedTuple):
    """The half of an edge that lies at `node`."""

    other: int
    node: int
    mark: int
    stage: str


def _draw_end(axes: Axes, end: End, places: Any, radius: float) -> None:
    here, there = places[end.node], places[end.other]  # complex numbers
    away = (there - here) / abs(there - here)
    is_new, colour = end.stage != "ifci", STAGE_COLOURS[end.stage]
    tip, size = here + away * radius, radius * (0.55 if is_new else 0.42)
    line = np.array([(here + there) / 2, tip + away * size * 0.8 * (end.mark in (HEAD, CIRCLE))])
    axes.plot(line.real, line.imag, color=colour, linewidth=2.6 if is_new else 1, solid_capstyle="butt")
    if end.mark == HEAD:
        corners = tip + away * size * np.array([0, 1 + 0.38j, 1 - 0.38j])
        axes.add_patch(Polygon(np.column_stack([corners.real, corners.imag]), color=colour, zorder=3))
    if end.mark == CIRCLE:
        centre = tip + away * size * 0.45
        axes.add_patch(Circle((centre.real, centre.imag), size * 0.4, fc="white", ec=colour, zorder=3))


def draw(names: Sequence[str], targets: Collection[str], ends: Sequence[End], axes: Axes | None) -> Figure:
    with plotting.style():
        if axes is None:
            side = min(3.2 + 0.22 * len(names), 14)
            axes = plotting.panels(1, 1, width=side, height=side)[1][0, 0]
        places = 1j * np.exp(-2j * np.pi * np.arange(len(names)) / len(names))
        radius = min(0.15, 1.2 / len(names))
        for end in ends:
            _draw_end(axes, end, places, radius)
        for name, place in zip(names, places, strict=True):
            fill = _TARGET if name in targets else "white"
            axes.add_patch(Circle((place.real, place.imag), radius, fc=fill, ec="#444444", zorder=4))
            at, align = place, "center"
            if max(map(len, names)) > 4:  # Long names go outside.
                at = place * (1.08 + radius)
                align = "left" if place.real > 0.1 else "right" if place.real < -0.1 else "center"
            axes.text(at.real, at.imag, textwrap.fill(name, 18), ha=align, va="center", zorder=5)
        handles = [
            Line2D([], [], color=STAGE_COLOURS[stage], linewidth=1 if stage == "ifci" else 2.6, label=label)
            for stage, label in STAGES.items()
            if any(end.stage == stage for end in ends)
        ]
        if targets:
            dot: dict[str, Any] = {"marker": "o", "markersize": 9, "mfc": _TARGET, "mec": "#444444"}
            handles.append(Line2D([], [], linestyle="", label="target", **dot))
        if handles:
            axes.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4)
        axes.set(xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), aspect="equal")
        axes.set_axis_off()
    figure = axes.figure.figure  # A subfigure gives its whole figure.
    assert isinstance(figure, Figure)
    return figure
