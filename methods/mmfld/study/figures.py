"""The `mmfld` study's figures."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.mmfld.names import NEAR, SCHEMES
from hwbed.methods.mmfld.study.exact import Law

_RULE: dict[str, Any] = {"color": "#555555", "linewidth": 0.9, "linestyle": ":"}
_TRIANGLE = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_MOST_HISTOGRAMS = 5


def _schemes(table: pd.DataFrame, *, markers: bool = True) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for index, (name, label) in enumerate(SCHEMES.items()):
        if len(rows := table[table["scheme"] == name]):
            yield rows, plotting.line_style(index, markers=markers) | {"label": label}


def simplex(trace: pd.DataFrame, particles: pd.DataFrame, law: Law) -> Chart:
    figure, grid = plotting.panels(2, 3, width=3.1, height=2.5)
    for axes in grid[0]:
        axes.set_axis_off()
    for axes, (rows, style) in zip(grid[0], _schemes(particles), strict=False):
        points = rows.filter(like="x_").to_numpy()
        near = points.min(1) < NEAR
        axes.scatter(*(points[~near] @ _TRIANGLE).T, s=2, lw=0, color=style["color"])
        axes.scatter(*(points[near] @ _TRIANGLE).T, s=7, lw=0, color="black")
        axes.set(title=f"{near.mean():.1%} near the boundary", aspect="equal")
    measures = {
        "value": ("F", law.value),
        "distance": ("Distance from the exact law", None),
        "near_boundary": ("Share near the boundary", law.near_boundary),
    }
    for axes, (name, (title, exact)) in zip(grid[1], measures.items(), strict=True):
        for rows, style in _schemes(trace, markers=False):
            axes.plot(rows["time"], rows[name], **style)
        if exact:
            axes.axhline(exact, label="exact", **_RULE)
        axes.set(title=title, xlabel="Time (steps × η)")
        plotting.log_scale(axes, "y")
    plotting.legend_above(figure)
    caption = (
        f"One seed at one step size. Above are up to 2,000 last particles, black within {NEAR} of a face. "
        "Those that the Euler step traps lie on top of each other, at the vertices."
    )
    return Chart("simplex", caption, figure)


def rate(curves: pd.DataFrame, exact: float, fitted: float) -> Chart:
    figure, grid = plotting.panels(1, 1)
    axes = grid[0, 0]
    labels = {"free": "F = 0", "interacting": f"the paper's F (fitted rate {fitted:.2f})"}
    for index, (case, label) in enumerate(labels.items()):
        rows = curves[curves["case"] == case]
        axes.plot(rows["time"], rows["gap"].abs(), label=label, **plotting.line_style(index, markers=False))
    free = curves[curves["case"] == "free"]
    decay = free["gap"].iloc[0] * np.exp(-exact * free["time"])
    axes.plot(free["time"], decay, label=f"exact for F = 0 ({exact:g})", **_RULE | {"color": "black"})
    axes.set(xlabel="Time (steps × η)", ylabel="Mean of x₁, less its limit")
    plotting.log_scale(axes, "y")
    plotting.legend_above(figure)
    return Chart("rate", "The stable step, from (0.8, 0.1, 0.1). Means over seeds.", figure)


def scaling(table: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 3, width=3.1)
    for index, (size, rows) in enumerate(table.groupby("step_size")):
        for axes, name in zip(grid[0], ("squared_error", "variance"), strict=False):
            axes.plot(rows["particles"], rows[name], label=f"η = {size:g}", **plotting.line_style(index))
    counts, first = np.unique(table["particles"]), table.iloc[0]
    for axes, title in zip(grid[0], ("Squared error of the mean", "Its variance alone"), strict=False):
        axes.plot(counts, first["variance"] * counts[0] / counts, label="1/N", **_RULE)
        axes.set(title=title, xlabel="Particles, N")
        plotting.log_scale(axes, "y")
        plotting.log_scale(axes, "x", counts.tolist())
    most, axes = table[table["particles"] == counts[-1]], grid[0, 2]
    axes.plot(most["step_size"], most["bias"], color="black", marker="o")
    axes.plot(most["step_size"], most["variance"] ** 0.5, **_RULE | {"linestyle": "--"}, label="spread")
    axes.set(title=f"Bias of the mean, at N = {counts[-1]:,}", xlabel="Step size, η")
    plotting.log_scale(axes, "x", most["step_size"].tolist())
    plotting.log_scale(axes, "y")
    plotting.legend_above(figure)
    caption = "The stable step. Only a smaller step cuts the bias. One far below the spread is mostly noise."
    return Chart("scaling", caption, figure)


def comparison(table: pd.DataFrame) -> Chart:
    figure, panels = plotting.wrapped_panels(table["problem"].nunique(), width=3.1, height=2.4)
    for axes, (problem, own) in zip(panels, table.groupby("problem", sort=False), strict=True):
        for rows, style in _schemes(own.sort_values("step_size")):
            axes.plot(rows["step_size"], rows["distance"], **style)
        axes.axhline(1.2 / own["particles"].max() ** 0.5, label="sampling noise, about", **_RULE)
        axes.set(title=str(problem), xlabel="Step size, η", ylabel="Distance from the exact law")
        plotting.log_scale(axes, "x", sorted(set(own["step_size"])))
        plotting.log_scale(axes, "y")
    plotting.legend_above(figure)
    caption = "After equally many steps: a small step has not arrived, and a large one is biased."
    return Chart("comparison", caption, figure)


def network(losses: pd.DataFrame, sizes: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 2)
    left, right = grid[0]
    for rows, style in _schemes(losses, markers=False):
        left.plot(rows["step"], rows["value"], **style)
    for rows, style in _schemes(sizes.sort_values("step_size")):
        right.plot(rows["step_size"], rows["mean_loss"], **style)
    left.set(title="Training loss, at each one's best η", xlabel="Step")
    right.set(title="Mean training loss over the run", xlabel="Step size, η")
    plotting.log_scale(right, "x", sorted(set(sizes["step_size"])))
    plotting.legend_above(figure)
    return Chart("network", "Cross-entropy of the constrained network. Means over seeds.", figure)


def own(trace: pd.DataFrame, particles: pd.DataFrame) -> Chart:
    shown = particles.columns[:_MOST_HISTOGRAMS]
    figure, panels = plotting.wrapped_panels(1 + len(shown), width=3.1, height=2.4)
    for index, (name, rows) in enumerate(trace.groupby("run", sort=False)):
        style = plotting.line_style(index, markers=False)
        panels[0].plot(rows["time"], rows["value"], label=str(name).replace("_", " "), **style)
    panels[0].set(title="F", xlabel="Time (steps × η)")
    for axes, name in zip(panels[1:], shown, strict=True):
        axes.hist(particles[name], bins=40, density=True, color=plotting.COLOURS[0])
        axes.set(title=f"Density of {name}")
    plotting.legend_above(figure)
    return Chart("own", "F in one seed's runs, and the first coordinates of all seeds' particles.", figure)
