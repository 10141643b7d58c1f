"""The figures of the `compare` study."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.serving.compare.contest import Contest

_MOST_PANELS = 12


def charts(contests: Mapping[str, Contest], axis: str) -> list[Chart]:
    shown = plotting.spread(contests, _MOST_PANELS)
    marks = "Grey stretches are ties for the lead, and dotted lines mark where the best result changes hands."
    return [
        Chart(
            "gains", f"Each option's result over the first's. {marks}", _figure(shown, axis, relative=True)
        ),
        Chart("results", f"Each option's result. {marks}", _figure(shown, axis, relative=False)),
    ]


def _figure(contests: Mapping[str, Contest], axis: str, *, relative: bool) -> Figure:
    figure, panels = plotting.wrapped_panels(len(contests), width=3.9, height=2.8)
    for axes, (title, contest) in zip(panels, contests.items(), strict=True):
        results, label = contest.results, contest.metric.label
        if relative:
            results, label = results.div(results.iloc[:, 0], axis=0), f"{label}, over {results.columns[0]}'s"
        for index, (option, own) in enumerate(results.items()):
            axes.plot(own, label=option, **plotting.line_style(index))
        axes.set_title(title, fontsize=8.5)
        axes.set(xlabel=axis)
        if contest.is_logarithmic:
            plotting.log_scale(axes, "x", list(results.index))
        if relative:
            plotting.log_scale(axes, "y")
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"×{value:g}"))
        else:
            axes.set_ylim(bottom=0)
            plotting.plain_ticks(axes.yaxis)
        _mark(axes, contest)
    figure.supylabel(label, fontsize=9)
    plotting.legend_above(figure)
    return figure


def _mark(axes: Axes, contest: Contest) -> None:
    for each in contest.stretches():
        if len(each.leaders) > 1:
            axes.axvspan(each.start, each.end, color="#000000", alpha=0.07, linewidth=0, label="tie")
    plotting.mark_changes(axes, {each.at: f"{each.before} → {each.after}" for each in contest.crossings()})
