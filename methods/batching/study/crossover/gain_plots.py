"""What the figures of the batching studies share: EB's gain over MB, and the decode share."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import FuncFormatter, PercentFormatter

from hwbed.core.display import plotting

GAIN = "EB's throughput gain over MB"
SIGNED = FuncFormatter(lambda value, _: f"{value:+.0%}".replace("-", "−") if round(value, 3) else "0")
_MOST_LABELLED = 150


def decode_share_axis(axes: Axes) -> None:
    axes.set_xlabel("Decodes among the step's tokens")
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def gain_maps(grids: Mapping[str, pd.DataFrame]) -> tuple[Figure, list[Axes]]:
    """Draw a panel per title, on one colour scale. A grid's columns and index are its x and y."""
    figure, panels = plotting.wrapped_panels(len(grids), width=4.3, height=3.4, sharey=True)
    least = min(-0.05, *(float(np.nanmin(grid)) for grid in grids.values()))
    most = max(0.05, *(float(np.nanmax(grid)) for grid in grids.values()))
    norm = CenteredNorm(0, max(most, -least))
    for axes, (title, grid) in zip(panels, grids.items(), strict=True):
        x, y = grid.columns.to_numpy(float), grid.index.to_numpy(float)
        mesh = axes.pcolormesh(x, y, grid, shading="nearest", cmap="RdBu_r", norm=norm)
        for (row, column), gain in np.ndenumerate(grid.to_numpy()):
            if np.isfinite(gain) and grid.size <= _MOST_LABELLED:
                fill = mesh.cmap(norm(gain))
                ink = "white" if np.dot(fill[:3], (0.3, 0.6, 0.1)) < 0.55 else "black"
                label = f"{round(100 * gain):+d}".replace("-", "−").replace("+0", "0")
                text = axes.text(x[column], y[row], label, ha="center", va="center", color=ink, zorder=4)
                clear_of_lines = withStroke(linewidth=2.5, foreground=fill)
                text.set(fontsize=6.5 if len(x) > 6 else 8.5, path_effects=[clear_of_lines])
        axes.set_title(title)
        axes.grid(False)
    figure.colorbar(mesh, ax=panels, label=GAIN, format=SIGNED, pad=0.02).ax.set_ylim(least, most)
    return figure, panels
