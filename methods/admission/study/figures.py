"""The `admission` study's figures."""

import numpy as np
import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.admission.study.gateways import GATE
from hwbed.methods.admission.study.policies import LEARNER


def policies(rows: pd.DataFrame) -> Chart:
    measures = {
        "ratio": ("Share of the oracle's reward", "{:.1%}"),
        "p99_ttft_ms": ("p99 TTFT (ms)", "{:,.0f}"),
    }
    shown = [name for name in measures if name in rows]
    groups = rows.groupby("policy", sort=False)
    figure, grid = plotting.panels(1, len(shown), width=4.6, height=0.5 + 0.25 * len(groups), sharey=True)
    names = list(rows["policy"].unique())
    colours = [plotting.COLOURS[{LEARNER: 0, GATE: 2}.get(name.partition(",")[0], -1)] for name in names]
    for axes, column in zip(grid[0], shown, strict=True):
        mean, low, high = (groups[column].agg(how).to_numpy(float) for how in ("mean", "min", "max"))
        spread = np.abs([mean - low, high - mean])
        bars = axes.barh(np.arange(len(names)), mean, xerr=spread, color=colours, error_kw={"linewidth": 0.8})
        labels = ["" if np.isnan(value) else measures[column][1].format(value) for value in mean]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set(xlabel=measures[column][0], ylim=(len(names) - 0.4, -0.6))
        axes.grid(visible=False, axis="y")
        axes.margins(x=0.2)
        if column != "ratio" and np.nanmax(high) > 20 * np.nanmin(low):
            plotting.log_scale(axes, "x")
    grid[0, 0].set_yticks(np.arange(len(names)), names)
    caption = "Means over the seeds, with their range. A fixed configuration is given its own best prices."
    return Chart("policies", caption, figure)


def switching(table: pd.DataFrame) -> Chart:
    shares = table.groupby("budget_share", sort=False)
    figure, panels = plotting.wrapped_panels(len(shares), width=3.8, sharey=True)
    for axes, (share, own) in zip(panels, shares, strict=True):
        fixed, delays_s, colour = own["best_fixed_ratio"], own["delay_s"], plotting.COLOURS[2]
        axes.plot(delays_s, own["ratio"], "o-", color=colour, label="the gate")
        axes.fill_between(
            delays_s, fixed + own["lead_low"], fixed + own["lead_high"], color=colour, alpha=0.2, lw=0
        )
        axes.plot(delays_s, fixed, "--", color="#555555", label="the best fixed configuration")
        title = "The scenario's budgets" if share == 1 else f"{share:g} times the budgets"
        axes.set(xlabel="Switching delay (s)", title=title)
        plotting.log_scale(axes, "x", delays_s.tolist())
    panels[0].set_ylabel("Share of the oracle's reward")
    plotting.legend_above(figure)
    caption = (
        "One configuration is live at a time. The band is the 95% interval of the gate's lead, paired by "
        "seed. Where the lines meet, the gate has stopped switching. The oracle switches for free."
    )
    return Chart("switching", caption, figure)


def learning(path: pd.DataFrame, oracle: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 3, width=3.3, height=3.5)
    labels = {
        "spent": "Share of the budget used",
        "mixture": "Share of requests sent",
        "price": "Price of a period's budget",
    }
    first = min(20, path["period"].max() // 10)
    truth = oracle.set_index(["what", "of"])["value"]
    for axes, (what, label) in zip(grid[0], labels.items(), strict=True):
        shown = path[(path["what"] == what) & (path["period"] >= first)]
        for index, (name, line) in enumerate(shown.groupby("of", sort=False)):
            # A price times the budget is in units of reward, so that unlike resources share an axis.
            unit = truth["budget", name] / truth["certificate", "lower"] if what == "price" else 1
            colour = plotting.COLOURS[index % len(plotting.COLOURS)]
            axes.plot(line["period"], line["value"] * unit, color=colour, label=name)
            if what != "spent":
                axes.axhline(truth[what, name] * unit, color=colour, linestyle=":", linewidth=1)
        axes.set(xlabel="Period", ylabel=label)
        plotting.legend(axes, loc="lower left", bbox_to_anchor=(0, 1), fontsize=7.5)
        if what == "spent":
            axes.plot([0, path["period"].max()], [0, 1], color="#555555", linestyle=":", linewidth=1)
            plotting.plain_ticks(axes.xaxis)
            axes.locator_params(axis="x", nbins=4)
        else:
            plotting.log_scale(axes, "x")
    caption = (
        "SP-UCB–OLP in the first seed. Dotted lines are even spending, and the oracle's mixture and prices. "
        "Shares are over the later half of the periods so far. A price is shown times its resource's "
        "budget, as a share of the oracle's reward."
    )
    return Chart("learning", caption, figure)


def regret(rows: pd.DataFrame, slopes: pd.DataFrame) -> Chart:
    figure, grid = plotting.panels(1, 2, width=3.8)
    fitted = slopes.set_index(["varied", "alpha"])["slope"]
    for axes, varied, label in zip(grid[0], "TK", ("Periods, T", "Configurations, K"), strict=True):
        own = rows[rows["varied"] == varied]
        for index, (alpha, line) in enumerate(own.groupby("scaling_alpha")):
            logs = line[[varied, "adjusted_regret"]].astype(float).map(np.log)
            slope, colour = fitted[varied, alpha], plotting.COLOURS[index % len(plotting.COLOURS)]
            ends = logs[varied].agg(["min", "max"])
            through = logs["adjusted_regret"].mean() + slope * (ends - logs[varied].mean())
            axes.plot(line[varied], line["adjusted_regret"], "o", color=colour, alpha=0.5)
            axes.plot(np.exp(ends), np.exp(through), color=colour, label=f"α = {alpha:g}: slope {slope:.2f}")
        axes.set(xlabel=label, ylabel="Regret")
        plotting.legend(axes)
        plotting.log_scale(axes, "x", sorted(own[varied].unique()))
        plotting.log_scale(axes, "y")
    caption = (
        "Regret in the orthogonal environment, less the luck of the draw. A point is a seed. The paper's "
        "bound grows as √(K·T·log T), for α of at least 1. Its constant is unknown, so a steeper slope over "
        "this range does not break it."
    )
    return Chart("regret", caption, figure)
