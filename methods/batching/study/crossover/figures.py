"""The figures of the crossover study."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.batching.study.crossover.claims import Findings
from hwbed.methods.batching.study.crossover.gain_plots import GAIN, SIGNED, decode_share_axis, gain_maps

_NAMES = {
    "mb": "MB",
    "eb": "EB",
    "eb+": "EB+",
    "prefill-first": "Prefill first",
    "default": "The stack's own",
    "tie": "tie",
}
_WINDOWS = 30


def charts(found: Findings) -> list[Chart]:
    repeats = found.gains("clients", found.gpus[0]).shape[1]
    seeds = f" Means of {repeats} seeds." if repeats > 1 else ""
    loaded = f"at {found.most:,} clients"
    return [
        Chart(
            "crossover_map",
            "EB's gain over MB with the workload's lengths scaled to each decode share. The numbers are "
            f"percent, and the lines are where the two tie.{seeds}",
            _map(found),
        ),
        Chart(
            "throughput", f"Throughput of each scheduler on the workload as given.{seeds}", _throughput(found)
        ),
        Chart(
            "gain_by_bandwidth",
            f"EB's gain {loaded} when only the memory bandwidth changes. Each GPU keeps its arithmetic rate "
            "and its attention kernel, so the distance between curves is what bandwidth does not "
            f"explain. Away from the real GPU, results are carried over.{seeds}",
            _bandwidth(found),
        ),
        Chart(
            "gain_by_model",
            f"EB's gain {loaded} against model size, with each scheduler at the best of three slot counts. "
            f"Larger weights leave room for a smaller batch.{seeds}",
            _models(found),
        ),
        Chart(
            "marginal_cost",
            "What one more token adds to a step of 500 to 1,000 tokens, at the workload's mean context. "
            "The shaded gap is interference, which a step with no prefill escapes. Past the dot, a mixed "
            "token costs more than a decode.",
            _marginal(found),
        ),
        Chart(
            "shifting_traffic",
            "Smoothed output rate as clients and lengths shift, in the first repeat. Left: EB+ and its "
            "mode over time. Right: the schedulers on the same requests, with total tokens a second "
            "over the whole run.",
            _shifts(found),
        ),
    ]


def _map(found: Findings) -> Figure:
    grids = {gpu: found.gains("map", gpu).mean(axis=1).unstack("concurrency") for gpu in found.gpus}
    figure, panels = gain_maps({gpu: grid.rename(columns=np.log2) for gpu, grid in grids.items()})
    mean_input, mean_output = found.mean_lengths
    for axes, (gpu, grid) in zip(panels, grids.items(), strict=True):
        x, y = np.log2(grid.columns.to_numpy(float)), grid.index.to_numpy(float)
        theory = pd.concat(found.tables("closed_form", gpu=gpu)).pivot_table("eb_gain", "share", "clients")
        _boundary(axes, grid, "Simulated boundary", "-")
        _boundary(axes, theory, "Closed-form boundary", "--")
        share = mean_output / (mean_input + mean_output)
        edge: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "clip_on": False}
        axes.plot([1], [share], "<", color="black", markersize=6, label="The workload's own share", **edge)
        step = -(-len(x) // 10)
        axes.set_xticks(x[::step], [f"{clients:,.0f}" for clients in grid.columns[::step]], fontsize=8)
        axes.set_yticks(y, [f"{share:.0%}" for share in y])
        axes.set_xlabel("Concurrent clients")
    figure.supylabel("Decode share (output tokens of all tokens)", fontsize=9)
    plotting.legend_above(figure)
    return figure


def _boundary(axes: Axes, gains: pd.DataFrame, label: str, dashes: str) -> None:
    axes.plot([], [], color="black", linestyle=dashes, linewidth=1.3, label=label)
    if min(gains.shape) > 1 and np.nanmin(gains) < 0 < np.nanmax(gains):
        x = np.log2(gains.columns.to_numpy(float))
        axes.contour(x, gains.index, gains, [0], colors="black", linestyles=dashes, linewidths=1.3)


def _throughput(found: Findings) -> Figure:
    figure, panels = plotting.wrapped_panels(len(found.gpus), width=4.1)
    for axes, gpu in zip(panels, found.gpus, strict=True):
        table = found.by_clients(gpu)
        for index, scheduler in enumerate(table.columns):
            axes.plot(table[scheduler], label=_NAMES.get(scheduler, scheduler), **plotting.line_style(index))
        changes = {c.at: f"{_NAMES[c.before]} → {_NAMES[c.after]}" for c in found.changes(gpu)}
        plotting.log_scale(axes, "x", list(table.index))
        axes.set(title=gpu, xlabel="Concurrent clients", ylabel="Total tokens per second", ylim=(0, None))
        plotting.plain_ticks(axes.yaxis)
        plotting.mark_changes(axes, changes)
    plotting.legend_above(figure)
    return figure


def _gain_panel(xlabel: str) -> tuple[Figure, Axes]:
    figure, (axes,) = plotting.wrapped_panels(1, width=6, height=3)
    axes.axhline(0, color="#555555", linewidth=0.8)
    axes.set(xlabel=xlabel, ylabel=GAIN)
    axes.yaxis.set_major_formatter(SIGNED)
    return figure, axes


def _bandwidth(found: Findings) -> Figure:
    figure, axes = _gain_panel("Memory bandwidth (GB/s)")
    for index, gpu in enumerate(found.settings.gpus):
        gains, own = found.gains("bandwidth", gpu.name).mean(axis=1), gpu.memory_bandwidth_gb_s
        axes.plot(gains, label=gpu.name, **plotting.line_style(index))
        axes.plot(own, gains[own], "o", markersize=10, fillstyle="none", color="black", label="The real GPU")
    plotting.log_scale(axes, "x")
    plotting.legend_above(figure, 3)
    return figure


def _models(found: Findings) -> Figure:
    figure, axes = _gain_panel("")
    models, width = found.settings.models_by_size, 0.8 / len(found.gpus)
    for index, gpu in enumerate(found.gpus):
        gains = found.gains("model", gpu).mean(axis=1).reindex([model.name for model in models])
        x = np.arange(len(gains)) - 0.4 + width * (index + 0.5)
        colour = plotting.line_style(index)["color"]
        bars = axes.bar(x, gains.fillna(0), width * 0.92, color=colour, label=gpu)
        labels = ["n/a" if np.isnan(gain) else SIGNED(round(gain, 2)) for gain in gains]
        axes.bar_label(bars, labels, fontsize=7.5, padding=1.5, rotation=90 if len(found.gpus) > 3 else 0)
    sizes = [
        f"{model.name}\n{model.parameters / 1e9:.1f} B"
        + (f", {model.active_parameters / 1e9:.1f} active" if model.expert_count else "")
        for model in models
    ]
    axes.set_xticks(range(len(sizes)), sizes, fontsize=8)
    axes.set_xlabel("Model, by parameters")
    axes.grid(False, axis="x")
    axes.use_sticky_edges = False
    axes.margins(y=0.1)
    figure.set_figwidth(max(6, 1.25 * len(sizes)))
    plotting.legend_above(figure, 3)
    return figure


def _marginal(found: Findings) -> Figure:
    figure, panels = plotting.wrapped_panels(len(found.gpus), width=4.1)
    blue, orange = plotting.COLOURS[:2]
    for axes, gpu in zip(panels, found.gpus, strict=True):
        table = found.tables("marginal_cost", gpu=gpu)[0]
        mixed, decode_us = table.iloc[:-1], table["mixed_us"].iloc[-1]
        axes.plot(mixed["share"], mixed["mixed_us"], color=blue, label="In one mixed step")
        axes.plot(table["share"], table["apart_us"], color=orange, label="In separate steps")
        axes.fill_between(
            mixed["share"], mixed["mixed_us"], mixed["apart_us"], color=blue, alpha=0.12, linewidth=0
        )
        axes.axhline(decode_us, color="#555555", linewidth=0.8, linestyle="--", label="Decode alone")
        dearer = mixed["share"][mixed["mixed_us"] > decode_us]
        if len(dearer) and dearer.iloc[0] > 0:
            point = dearer.iloc[0], decode_us
            axes.plot(*point, "o", color="black")
            axes.annotate(f"{point[0]:.0%}", point, (-3, 4), textcoords="offset points", ha="right")
        axes.set(title=gpu, ylabel="Marginal cost (µs per token)", xlim=(0, 1), ylim=(0, None))
        decode_share_axis(axes)
    plotting.legend_above(figure)
    return figure


def _shifts(found: Findings) -> Figure:
    figure, grid = plotting.panels(
        len(found.gpus), 2, width=4.6, height=2.8, sharey="row", width_ratios=(5, 4)
    )
    for (over_time, by_request), gpu in zip(grid, found.gpus, strict=True):
        overall = found.throughput("shift", gpu).iloc[0]
        for index, name in enumerate(overall.index):
            timeline = found.tables("shift_timeline", gpu=gpu, scheduler=name)[0]
            times_s, rates = _output_rate(timeline)
            style = plotting.line_style(index, markers=False)
            finished = np.interp(times_s, timeline["end_s"], timeline["completed"])
            by_request.plot(finished, rates, label=f"{_NAMES.get(name, name)} {overall[name]:,.0f}", **style)
            if name == "eb+":
                over_time.plot(times_s, rates, color=style["color"])
                _shade_modes(over_time, timeline)
        _mark_phases(over_time, found, gpu)
        over_time.set(xlabel="Time (s)", ylabel="Output tokens per second", xlim=(0, times_s[-1]))
        over_time.set_ylim(0, over_time.get_ylim()[1] * 1.35)
        over_time.set_title(f"{gpu}: EB+ runs EB where shaded, MB elsewhere", loc="left")
        by_request.set(xlabel="Requests finished", xlim=(0, None))
        plotting.legend(
            by_request, loc="upper center", ncols=3, fontsize=8, columnspacing=1, handlelength=1.8
        )
        plotting.plain_ticks(over_time.yaxis)
        plotting.plain_ticks(by_request.xaxis)
    return figure


def _output_rate(timeline: pd.DataFrame) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return times, and the output tokens a second in a window around each."""
    end_s = float(timeline["end_s"].iloc[-1])
    times_s = np.linspace(0, end_s, 300)
    edges_s = np.clip([times_s - end_s / _WINDOWS, times_s + end_s / _WINDOWS], 0, end_s)
    before, after = np.interp(edges_s, timeline["end_s"], timeline["emitted_tokens"])
    return times_s, (after - before) / (edges_s[1] - edges_s[0])


def _shade_modes(axes: Axes, timeline: pd.DataFrame) -> None:
    place, green = axes.get_xaxis_transform(), plotting.COLOURS[2]
    axes.fill_between(
        timeline["end_s"], timeline["exclusive"], step="pre", transform=place, facecolor=green, alpha=0.14
    )


def _mark_phases(axes: Axes, found: Findings, gpu: str) -> None:
    starts_s = found.tables("shift_phases", gpu=gpu, scheduler="eb+")[0]["start_s"]
    for index, (start_s, shift) in enumerate(zip(starts_s, found.settings.shifts, strict=True)):
        share = "" if shift.decode_share is None else f", {shift.decode_share:.0%} decode"
        label, height = f" {shift.concurrency:,} clients{share}", 0.99 - 0.07 * (index % 3)
        axes.axvline(start_s, ymax=height, color="#999999", linewidth=0.6)
        text = axes.text(start_s, height, label, transform=axes.get_xaxis_transform(), va="top", fontsize=7)
        text.set_in_layout(False)
