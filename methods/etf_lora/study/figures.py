"""The `etf-lora` study's figures."""

from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.etf_lora.study.claims import running_means
from hwbed.methods.etf_lora.study.settings import ARMS

_KINDS = {"gaussian": "Gaussian", "tight": "Random tight frame", "frame": "Our frame"}
_COLOURS = {"gaussian": plotting.COLOURS[1], "tight": plotting.COLOURS[5], "frame": plotting.COLOURS[2]}
_GREY = "#555555"
_MOST_POINTS = 40


def _style(arm: str, *, markers: bool = False) -> dict[str, Any]:
    """An arm looks the same in every figure, whichever others ran."""
    return plotting.line_style(list(ARMS).index(arm), markers=markers) | {"label": arm}


def convergence(curves: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 2, width=4, height=3)
    losses, gradients = grid[0]
    paired = bool(curves["against_untrained"].notna().any())
    window = -(-int(curves["step"].max()) // _MOST_POINTS)
    curves = curves.assign(mean_square=running_means(curves))
    for arm, own in curves.groupby("arm", sort=False):
        means = own.groupby("step")[["against_untrained" if paired else "loss", "mean_square"]].mean()
        losses.plot(means.iloc[:, 0].rolling(window, min_periods=1).mean(), **_style(str(arm)))
        gradients.plot(means["mean_square"], **_style(str(arm)))
    ends = np.array([1, curves["step"].max()])
    start = curves.loc[curves["step"] == 1, "mean_square"].median()
    gradients.plot(ends, start / ends, color=_GREY, linewidth=0.8, linestyle=(0, (8, 4)), label="1/T")
    losses.set(xlabel="Step", ylabel="Batch loss, less the untrained model's" if paired else "Batch loss")
    losses.locator_params(axis="x", integer=True)
    gradients.set(xlabel="Steps, T", ylabel="Mean of ‖GP‖² over T steps")
    plotting.log_scale(gradients, "x")
    plotting.log_scale(gradients, "y")
    plotting.legend_above(figure, columns=4 if curves["arm"].nunique() > 5 else 6)
    averaged = f", and averaged over {window} steps" if window > 1 else ""
    caption = (
        "Means over the seeds, at each arm's best learning rate. A batch's loss is taken before its step"
        f"{averaged}. GP is the part of a batch's gradient "
        "in A's row space. It includes the batch's noise, and grows as A turns towards the gradient."
    )
    return Chart("convergence", caption, figure)


def rates(table: pd.DataFrame, best: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 1, width=5.5, height=3.2)
    axes = grid[0, 0]
    for arm, own in table.sort_values("learning_rate", kind="stable").groupby("arm", sort=False):
        axes.plot(own["learning_rate"], own["held_out_loss"], **_style(str(arm), markers=True))
    chosen = best.groupby("arm")[["learning_rate", "held_out_loss"]].mean()
    axes.plot(*chosen.to_numpy().T, "o", color=_GREY, markersize=11, fillstyle="none", label="chosen")
    axes.set(xlabel="Learning rate", ylabel="Held-out loss")
    low, high = chosen["held_out_loss"].min(), 1.5 * chosen["held_out_loss"].max()
    if table["held_out_loss"].max() > high:  # A run that blew up would flatten the rest.
        axes.set_ylim(0.95 * low, high)
    plotting.log_scale(axes, "x", sorted(table["learning_rate"].unique()))
    plotting.legend_above(figure, columns=4)
    caption = "Means over the seeds. Each arm's rate is chosen on other records. A missing point diverged."
    return Chart("rates", caption, figure)


def capture(draws: pd.DataFrame, best: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 2 if len(best) else 1, width=4, height=2.8)
    axes, ratios = grid[0, 0], (draws["capture"] / draws["even_share"]).round(5)
    bins = np.histogram_bin_edges(ratios, 30)
    for kind, label in _KINDS.items():
        axes.hist(
            ratios[draws["kind"] == kind], bins, histtype="step", color=_COLOURS[kind], label=label, lw=1.4
        )
    axes.axvline(1, color=_GREY, linewidth=0.8)
    axes.set(xlabel="Capture, as a multiple of rank/width", ylabel="Draws")
    plotting.legend(axes, fontsize=7.5)
    caption = "The share of the untrained model's gradients that random draws capture, pooled over layers."
    if len(best):
        axes, means = grid[0, 1], best.groupby("arm", sort=False)[["first_capture", "last_capture"]].mean()
        first, last = 100 * means.to_numpy().T
        places = np.arange(len(means))
        axes.plot(first, places, "o", color=_GREY, fillstyle="none", ms=7, label="First step")
        axes.plot(last, places, "o", color=plotting.COLOURS[0], label="Last step")
        axes.axvline(100 * draws["best"].mean(), color=_GREY, linestyle=":", label="Best possible")
        axes.set(xlabel="Capture (%)", ylim=(len(means) - 0.5, -0.5))
        axes.set_yticks(places, list(means.index))
        plotting.log_scale(axes, "x")
        plotting.legend(
            axes, loc="lower left", bbox_to_anchor=(-0.1, 1), ncols=3, fontsize=7.5, columnspacing=0.8
        )
        caption += " On the right, each arm's own A. The best possible is the top singular directions' share."
        if "lora-ga" in means.index:
            caption += " LoRA-GA is made from the first step's gradient."
    return Chart("capture", caption, figure)


def coherence(sizes: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 1, width=5.5, height=3)
    axes = grid[0, 0]
    for kind, label in _KINDS.items():
        own = sizes[sizes["kind"] == kind]
        axes.plot(own["width"], own["coherence"], "o-", color=_COLOURS[kind], label=label)
    axes.plot(own["width"], own["lower_bound"], "--", color=_GREY, label="With Levenshtein's bound")
    axes.plot(own["width"], own["welch_bound"], ":", color=_GREY, label="Welch bound")
    axes.set(xlabel=f"Width, at rank {sizes['rank'].iloc[0]}", ylabel="Coherence", ylim=(0, 1.03))
    plotting.log_scale(axes, "x", sorted(own["width"])[::-1])
    plotting.legend_above(figure, columns=3)
    caption = (
        "The largest |cosine| between two columns, in one draw. Only an exact ETF meets the Welch bound, "
        "and where we have one, both frames are it. "
        "Beyond a width of rank(rank + 1)/2 there is none, and Levenshtein's bound is higher."
    )
    return Chart("coherence", caption, figure)
