"""The `tft-dsg` study's figures."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from hwbed.core.display import plotting
from hwbed.core.study import Chart

_GROUPS = {
    "direction": "Direction",
    "near_far": "Near or far",
    "given_distance": "Given distance",
    "all": "All",
}
_BOXES: dict[str, dict[str, Any]] = {
    "true": {"color": "#000000", "lw": 2.5},
    "predicted": {"color": plotting.COLOURS[4], "lw": 1.5, "ls": "--"},
}


def _bars(axes: Axes, rows: pd.DataFrame, column: str, chance: float, label: str) -> None:
    means = rows.groupby("arm", sort=False)[column].mean()
    axes.barh(means.index, means, color=plotting.COLOURS[5], height=0.65, label="mean")
    axes.plot(rows[column], rows["arm"], "k.", markersize=3.5, label="a seed")
    axes.axvline(chance, color=plotting.COLOURS[1], linestyle=":", label=label)
    axes.set_xlim(0, 103)
    axes.grid(visible=False, axis="y")
    axes.yaxis.set_inverted(True)


def accuracy(scores: pd.DataFrame) -> Chart:
    kinds = [name for name in dict.fromkeys(scores["subset"]) if name not in ("all", "unique", "multiple")]
    shown = ["all", *(["multiple", *kinds] if kinds else ["unique", "multiple"])]
    shown = [name for name in shown if name in set(scores["subset"])][:9]
    figure, panels = plotting.wrapped_panels(len(shown), width=2.9, height=1.9, sharey=True)
    for axes, subset in zip(panels, shown, strict=True):
        rows = scores[scores["subset"] == subset]
        _bars(axes, rows, "acc_50", rows["class_chance"].mean(), "a guess within the true class")
        axes.axvline(rows["recall_50"].mean(), color="#555555", linestyle="--", lw=1, label="proposal recall")
        axes.set(title=f"{subset.capitalize()} ({rows['sentences'].iloc[0]:,})", xlabel="Acc@0.5 (%)")
    plotting.legend_above(figure)
    caption = "On new scenes, with the count of sentences. 'Multiple' has same-class distractors."
    return Chart("accuracy", caption, figure)


def leads(table: pd.DataFrame, matters: float) -> Chart:
    kinds = table[~table["subset"].isin(["unique", "multiple"])]
    rows = (kinds if len(kinds) > 1 else table)[:12]
    figure, grid = plotting.panels(1, 1, width=6, height=2.8)
    axes, errors = grid[0, 0], [rows["lead"] - rows["low"], rows["high"] - rows["lead"]]
    names = [f"{row['subset']} ({row['sentences']:,})" for _, row in rows.iterrows()]
    axes.errorbar(rows["lead"], names, xerr=errors, fmt="o", color=plotting.COLOURS[0])
    axes.axvline(0, color="#555555", lw=1)
    axes.axvline(matters, color=plotting.COLOURS[1], linestyle=":", label="the smallest gain that matters")
    axes.set(xlabel="Lead of TFT with DSG over the baseline (points of Acc@0.5)")
    axes.yaxis.set_inverted(True)
    plotting.legend_above(figure)
    return Chart("leads", "By kind of sentence, with their counts, and 95% intervals over seeds.", figure)


def relations(rows: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, len(_GROUPS), width=2.3, height=2.0, sharey=True)
    for axes, (column, title) in zip(grid[0], _GROUPS.items(), strict=True):
        _bars(axes, rows, column, 25, "chance")
        axes.set(title=title, xlabel="Accuracy (%)")
    plotting.legend_above(figure)
    return Chart("relations", "Picking one of four like candidates by its offset from an anchor.", figure)


def examples(points: pd.DataFrame, boxes: pd.DataFrame, arm: str) -> Chart:
    scenes = boxes.groupby("scene_id", sort=False)
    figure, panels = plotting.wrapped_panels(scenes.ngroups, width=3.1, height=3.3)
    for axes, (name, own) in zip(panels, scenes, strict=True):
        cloud = points[points["scene_id"] == name].sort_values("z")
        axes.scatter(cloud["x"], cloud["y"], c=np.clip(cloud[list("rgb")].to_numpy(), 0, 1), s=5, lw=0)
        for box in own.to_dict("records"):
            sides = box["x1"] - box["x0"], box["y1"] - box["y0"]
            style: dict[str, Any] = _BOXES[box["box"]] | {"fill": False, "label": box["box"]}
            axes.add_patch(Rectangle((box["x0"], box["y0"]), *sides, **style))
        title = textwrap.fill(own["text"].iloc[0], 34, max_lines=3)
        axes.set(title=title, aspect="equal", xlabel="x (m)", ylabel="y (m)", facecolor="#b9c2c9")
        axes.grid(visible=False)
    plotting.legend_above(figure)
    caption = "From above: the first sentence about each of the first test scenes"
    return Chart("examples", f"{caption}, and the '{arm}' arm's box.", figure)
