"""The figures of the `compare` study."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.serving.compare.contest import Contest

_MOST_PANELS = 12
_RATIOS = (0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30, 100)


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
    figure, panels = plotting.wrapped_panels(len(contests), width=3.9, height=2.8, sharey=relative)
    for axes, (title, contest) in zip(panels, contests.items(), strict=True):
        results, label = contest.results, contest.metric.label
        if relative:
            results, label = results.div(results.iloc[:, 0], axis=0), f"{label}, over {results.columns[0]}'s"
        for index, (option, own) in enumerate(results.items()):
            axes.plot(own, label=option, **plotting.line_style(index))
        if contest.overloaded is not None:
            plotting.mark_overloaded(axes, results, contest.overloaded)
        axes.set_title(title, fontsize=8.5)
        axes.set(xlabel=axis)
        if contest.is_logarithmic:
            plotting.log_scale(axes, "x", list(results.index))
        if relative:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(FixedLocator(_RATIOS))
            axes.yaxis.set_minor_locator(NullLocator())
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"×{value:g}"))
        else:
            axes.set_ylim(bottom=0)
            plotting.plain_ticks(axes.yaxis)
    low, high = panels[0].get_ylim()
    for axes, contest in zip(panels, contests.values(), strict=True):
        _mark(axes, contest)
    if relative:  # The panels share one scale, which needs room for the marks only once.
        panels[0].set_ylim(min(low, 0.7), 1.25 * max(high, 1.3))
    figure.supylabel(label, fontsize=9)
    plotting.legend_above(figure)
    return figure


def _mark(axes: Axes, contest: Contest) -> None:
    for each in contest.stretches():
        if len(each.leaders) > 1:
            axes.axvspan(each.start, each.end, color="#000000", alpha=0.07, linewidth=0, label="tie")
    plotting.mark_changes(axes, {each.at: f"{each.after} moves ahead" for each in contest.crossings()})
