"""The `etf-lora` study's figures."""

from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.claims import mean_of
from hwbed.core.display import plotting
from hwbed.core.display.headlines import counted
from hwbed.core.study import Chart
from hwbed.methods.etf_lora.study.settings import ARMS

_GREY = "#555555"
_MOST_POINTS = 8


def _style(arm: str, *, markers: bool = False) -> dict[str, Any]:
    """An arm looks the same in every figure, whichever others ran."""
    return plotting.line_style(list(ARMS).index(arm), markers=markers) | {"label": arm}


def convergence(curves: pd.DataFrame, rival: str, matters: float) -> Chart:
    """`curves` has each run's loss at each step. Leads are over `rival`, on the same batch."""
    figure, grid = plotting.panels(1, 2, width=4, height=3)
    losses, leads = grid[0]
    window = -(-int(curves["step"].max()) // _MOST_POINTS)
    ends = (-(-curves["step"] // window) * window).clip(upper=curves["step"].max())
    table = curves.assign(step=ends).pivot_table("loss", ["repeat", "step"], "arm")
    for arm in curves["arm"].unique():
        style = _style(arm, markers=True)
        losses.plot(table[arm].groupby("step").mean(), **style)
        if arm != rival:
            by_step = (table[rival] - table[arm]).dropna().groupby("step")
            steps = list(by_step.groups)
            mean, low, high = np.reshape([mean_of(own)[:3] for _, own in by_step], (-1, 3)).T
            leads.plot(steps, mean, **style)
            leads.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0)
    leads.axhline(0, color=_GREY, linewidth=0.8)
    leads.axhline(matters, color=_GREY, linewidth=0.8, linestyle=":", label="smallest gain that matters")
    losses.set(xlabel="Step", ylabel="Batch loss (nats)")
    leads.set(xlabel="Step", ylabel=f"Lead over {rival} (nats)")
    for axes in grid[0]:
        axes.locator_params(axis="x", integer=True)
    plotting.legend_above(figure, columns=4)
    caption = (
        "Means over the seeds, with 95% intervals, at each arm's best learning rate. A batch's loss is taken "
        f"before its step, and each point is the mean of {counted(window, 'step')}."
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
