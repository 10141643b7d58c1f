"""The `ksos-conformal` study's figures."""

import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.ksos.study import arms
from hwbed.methods.ksos.study.claims import MATTERS


def comparison(table: pd.DataFrame) -> Chart:
    problems = table.groupby("problem", sort=False)
    figure, panels = plotting.wrapped_panels(
        problems.ngroups, width=3.2, height=2.2, sharey=True, sharex=True
    )
    for axes, (problem, own) in zip(panels, problems, strict=True):
        for row in own[~own["arm"].isin([arms.KSOS, arms.CONTROL])].to_dict("records"):
            colour = plotting.COLOURS[0] if row["arm"] == arms.SYMMETRIC else "#666666"
            axes.plot(row["ksos_gain"], row["arm"], "o", color=colour)
            axes.plot([row["gain_low"], row["gain_high"]], [row["arm"]] * 2, color=colour)
        axes.axvline(0, color="#555555", linewidth=0.8)
        axes.axvline(MATTERS, color="#555555", linewidth=0.8, linestyle=":")
        axes.set(title=str(problem), xlabel="kSoS's gain in interval score")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    panels[0].yaxis.set_inverted(True)
    caption = (
        "kSoS's lead over each rival, paired by seed, with 95% intervals. The dotted line is the smallest "
        "gain that matters."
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
