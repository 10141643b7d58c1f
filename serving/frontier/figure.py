"""The frontier's plot."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from hwbed.core.display import plotting
from hwbed.serving.frontier.curve import PER_GPU, PER_USER

CAPTION = (
    "Output tokens a second, for each GPU and for each user, of one replica whose clients send without pause "
    "and share no prefix. A label gives the layout, and then the clients."
)
_OFFSETS = ((5, 4, "left"), (-5, -10, "right"))
_MARGIN_POINTS = 1.5


def _label(axes: Axes, points: pd.DataFrame, colours: dict[str, str]) -> None:
    """Label the points that have room, beginning with those where a curve changes its layout."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    pixels = figure.dpi / 72
    centres = axes.transData.transform(points[[PER_USER, PER_GPU]].to_numpy())
    taken = [Bbox([centre, centre]).padded(2 * pixels) for centre in centres]
    is_new = points["layout"] != points.groupby("gpu")["layout"].shift()
    for row in (
        points.assign(new=is_new).sort_values("new", ascending=False, kind="stable").to_dict("records")
    ):
        for across, up, side in _OFFSETS:
            text = axes.annotate(
                f"{row['layout'] or '1 GPU'} · {row['concurrency']:,}",
                (row[PER_USER], row[PER_GPU]),
                (across, up),
                textcoords="offset points",
                ha=side,
                fontsize=7,
                color=colours[row["gpu"]],
                in_layout=False,
            )
            box = text.get_window_extent().padded(_MARGIN_POINTS * pixels)
            if not box.count_overlaps(taken) and axes.bbox.count_contains(box.corners()) == 4:
                taken.append(box)
                break
            text.remove()


def frontier_figure(points: pd.DataFrame, planned: tuple[float, float] | None = None) -> Figure:
    """`planned` is a deployment's own point on the user's traffic."""
    figure, (axes,) = plotting.wrapped_panels(1, width=8.5, height=4.8)
    colours = {}
    for index, (gpu, own) in enumerate(points.groupby("gpu", sort=False)):
        style = plotting.line_style(index)
        style.update(linestyle="-", linewidth=1.4, markersize=4)
        axes.plot(own[PER_USER], own[PER_GPU], label=gpu, **style)
        colours[str(gpu)] = style["color"]
    if planned:
        axes.plot(*planned, "*", color="black", markersize=12, label="The plan, on your traffic")
    axes.set(xlabel="Tokens a second a user", ylabel="Tokens a second a GPU")
    axes.margins(0.12, 0.08)
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    plotting.plain_ticks(axes.yaxis)
    plotting.legend_above(figure)
    _label(axes, points, colours)
    return figure
