"""The `trm` study's figures."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.trm.bounds import NAMES
from hwbed.methods.trm.region import PAPER, WIDE
from hwbed.methods.trm.study.cells import ON_POLICY
from hwbed.methods.trm.study.settings import Training

_RULE: dict[str, Any] = {"color": "#555555", "linewidth": 0.8, "linestyle": ":"}
_LEAST_KL = 1e-9  # Stands in for 0 on a logarithmic axis.


def bounds(pairs: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, len(NAMES), width=2.9, sharey=True)
    for axes, (name, title) in zip(grid[0], NAMES.items(), strict=True):
        for index, label in enumerate(("a distribution for each context", "one for all contexts")):
            own = pairs[pairs["aligned"] == bool(index)]
            share = own["worst_error"] / own[name]
            axes.scatter(own["max_kl"], share, s=5, lw=0, color=plotting.COLOURS[index], label=label)
        axes.axhline(1, **_RULE)
        axes.set(title=title, xlabel="Largest token KL, δ", xscale="log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    grid[0, 0].set_ylabel("Worst error ÷ bound")
    plotting.legend_above(figure)
    caption = "A point for each enumerated pair of policies, with its worst rewards. Above 1 is a violation."
    return Chart("bounds", caption, figure)


def mismatch(lengths: pd.DataFrame, our_max_kl: float) -> Chart:
    limits = {
        "max": f"TRM-Max: largest KL ≤ {PAPER['max'].max_kl:g}",
        "mean": f"TRM-Avg: mean KL ≤ {PAPER['mean'].mean_kl:g}",
        "combined": f"Combined: ≤ {PAPER['combined'].max_kl:g} and ≤ {PAPER['combined'].mean_kl:g}",
        "ours": f"Ours: largest KL ≤ {our_max_kl:g}",
        "wide": f"Default: ≤ {WIDE.max_kl:g} and ≤ {WIDE.mean_kl:g}",
    }
    figure, grid = plotting.panels(2, 5, width=2.7, height=2.4, sharex=True)
    lengths = lengths.assign(tightest=lengths[list(NAMES)].min(axis=1))
    measures = {
        "max_kl": ("The largest KL of all, δ", PAPER["max"].max_kl),
        "median_max_kl": ("A response's largest KL (median)", PAPER["max"].max_kl),
        "mean_kl": ("Mean token KL", PAPER["mean"].mean_kl),
        "sequence_kl": ("A response's total KL (mean)", None),
        "tightest": ("Tightest error bound, at least", 1),
    }
    for index, (format, own) in enumerate(lengths.groupby("format", sort=False)):
        style = plotting.line_style(index) | {"label": format}
        for axes, name in zip(grid[0], measures, strict=True):
            shown = own[own["length"] > 1] if name == "tightest" else own  # One token has no error.
            axes.plot(shown["length"], shown[name].clip(lower=_LEAST_KL), **style)
        for axes, name in zip(grid[1], limits, strict=True):
            axes.plot(own["length"], own[f"accepted_{name}"], **style)
    for axes, (title, rule) in zip(grid[0], measures.values(), strict=True):
        if rule:
            axes.axhline(rule, **_RULE)
        axes.set_title(title)
        plotting.log_scale(axes, "y")
    for axes, title in zip(grid[1], limits.values(), strict=True):
        axes.set(title=title, xlabel="Limit on length (tokens)", ylim=(-0.05, 1.05))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        plotting.log_scale(axes, "x", sorted(set(lengths["length"])))
    grid[1, 0].set_ylabel("Responses accepted")
    plotting.legend_above(figure)
    caption = "The same responses, cut at each length. Dotted: the paper's limits, and the rewards' range."
    return Chart("mismatch", caption, figure)


def training(steps: pd.DataFrame, plan: Training) -> Chart:
    measures = {
        "success": "Held-out success",
        "acceptance": "Responses accepted",
        "log_perplexity_gap": "Log-perplexity gap",
    }
    figure, rows = plotting.titled_rows([f"{each.name} rollouts" for each in plan.rollouts], 3, width=3.2)
    control = steps[steps["rollouts"] == ON_POLICY].groupby("step")["success"].mean().dropna()
    for rollout, row in zip(plan.rollouts, rows.values(), strict=True):
        row[0].plot(control, color="#999999", linewidth=4, alpha=0.5, label=ON_POLICY)
        for index, arm in enumerate(plan.arms):
            own = steps[(steps["rollouts"] == rollout.name) & (steps["arm"] == arm.name)]
            for axes, name in zip(row, measures, strict=True):
                if name != "acceptance" or arm.loss == "trm":
                    style = plotting.line_style(index, markers=name == "success")
                    axes.plot(own.groupby("step")[name].mean().dropna(), label=arm.name, **style)
        for axes, label in zip(row, measures.values(), strict=True):
            axes.set(xlabel="Step", ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        row[1].set_ylim(-0.05, 1.05)
        row[2].set_ylim(bottom=0)
        for axes in row[:2]:
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    plotting.legend_above(figure)
    caption = (
        "Means over the seeds; the table of arms has intervals. The gap is the mean, over responses, of the "
        "absolute difference between the trainer's and the rollout model's log-perplexity."
    )
    return Chart("training", caption, figure)


def staleness(arms: pd.DataFrame, plan: Training) -> Chart:
    figure, grid = plotting.panels(1, 1, width=5.5, height=3.2)
    axes = grid[0, 0]
    rollouts = [each.name for each in sorted(plan.rollouts, key=lambda each: each.sync_every)]
    for on_policy in arms.loc[arms["rollouts"] == ON_POLICY, "late_success"]:
        axes.axhline(on_policy, color="#999999", linewidth=4, alpha=0.5, label=ON_POLICY)
    for index, arm in enumerate(plan.arms):
        own = arms[arms["arm"] == arm.name].set_index("rollouts").reindex(rollouts)
        places = np.arange(len(rollouts)) + 0.03 * (index - len(plan.arms) / 2)
        style = plotting.line_style(index)
        axes.plot(places, own["late_success"], label=arm.name, **style)
        axes.vlines(places, own["late_low"].clip(0), own["late_high"].clip(upper=1), style["color"], lw=0.8)
    axes.set_xticks(range(len(rollouts)), rollouts)
    axes.set(xlabel="Rollouts", ylabel="Late success")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    plotting.legend_above(figure, 3)
    caption = "Means over the seeds that ran each, with 95% intervals. Claims pair the arms, and are tighter."
    return Chart("staleness", caption, figure)
