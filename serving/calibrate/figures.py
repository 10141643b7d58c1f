"""The residual plots of a fit."""

import numpy as np
import pandas as pd
from matplotlib.ticker import FuncFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart


def _time(seconds: float, _: object) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def charts(residuals: pd.DataFrame) -> list[Chart]:
    kinds = residuals.groupby("kind", sort=False)
    figure, panels = plotting.wrapped_panels(kinds.ngroups, width=3.5, height=2.3)
    for axes, (kind, rows) in zip(panels, kinds, strict=True):
        times_s = rows["measured_s"]
        size, alpha = (3, 0.3) if len(rows) > 300 else (14, 0.8)
        for column, label, colour in (
            ("start_s", "Before the fit", "#bbbbbb"),
            ("held_out_s", "Held out", plotting.COLOURS[0]),
        ):
            ratio = rows[column] / times_s
            axes.scatter(times_s, ratio, s=size, color=colour, alpha=alpha, linewidths=0, rasterized=True)
            axes.scatter([], [], s=14, color=colour, label=label)
        plotting.log_scale(axes, "x")
        axes.xaxis.set_major_formatter(FuncFormatter(_time))
        plotting.ratio_scale(axes, np.asarray(ratio))
        xlabel = "Measured time per request" if "throughput" in str(kind) else "Measured time"
        axes.set(title=kind, xlabel=xlabel)
    figure.supylabel("Predicted over measured", fontsize=9)
    plotting.legend_above(figure)
    caption = (
        "Each measurement's prediction, by a fit that did not see it. Points of the starting profile may "
        "lie off the scale."
    )
    return [Chart("residuals", caption, figure)]
