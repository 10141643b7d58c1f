"""The `ksos-conformal` study's figures."""

import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hwbed.core.claims import t_interval
from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.ksos.study import arms

_MEASURES = {
    "width": "Width",
    "worst_group_coverage": "Worst group's coverage",
    "interval_score": "Interval score",
}


def comparison(runs: pd.DataFrame, alpha: float) -> Chart:
    problems = runs.groupby("problem", sort=False)
    figure, grid = plotting.panels(problems.ngroups, len(_MEASURES), width=3, height=1.85, sharey=True)
    for row, (problem, own) in zip(grid, problems, strict=True):
        for axes, (measure, label) in zip(row, _MEASURES.items(), strict=True):
            for arm, values in own.groupby("arm", sort=False)[measure]:
                colour = plotting.COLOURS[0] if arms.KSOS in str(arm) else "#666666"
                axes.plot(values.mean(), arm, "o", color=colour)
                if len(values) > 1:
                    axes.plot(t_interval(values)[1:], [arm, arm], color=colour)
            axes.set_title(f"{problem}: {label.lower()}", loc="left")
            axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        row[1].axvline(1 - alpha, color="#555555", linewidth=0.8, linestyle=":")
        row[1].xaxis.set_major_formatter(PercentFormatter(1))
    grid[0, 0].yaxis.set_inverted(True)
    caption = (
        "Means over seeds, with 95% intervals. Widths and scores are in y's units, and lower is better. "
        "The dotted line is the nominal coverage. The claims pair arms within each seed, so they can tell "
        "closer ones apart."
    )
    return Chart("comparison", caption, figure)


def examples(points: pd.DataFrame) -> Chart:
    problems = points.groupby("problem", sort=False)
    figure, panels = plotting.wrapped_panels(problems.ngroups, width=4.2, height=3, sharey=True)
    for axes, (problem, own) in zip(panels, problems, strict=True):
        for index, (arm, rows) in enumerate(own.groupby("arm", sort=False)):
            rows, style = rows.sort_values("x"), plotting.line_style(index, markers=False)
            if index == 0:
                axes.scatter(rows["x"], rows["y"], s=5, lw=0, color="#999999")
            axes.plot(rows["x"], rows["lower"], label=arm, **style)
            axes.plot(rows["x"], rows["upper"], **style)
        axes.set(title=f"{str(problem).capitalize()} noise", xlabel="x")
    panels[0].set_ylabel("y")
    plotting.legend_above(figure)
    caption = "The first seed's calibrated intervals, over some of its held-out points."
    return Chart("intervals", caption, figure)
