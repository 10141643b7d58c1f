"""Plots a study's metrics against each swept key, and marks where the winner changes."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from hwbed.core import plotting
from hwbed.core.contest import TIE, Change, leaders, rival_key, winner_changes
from hwbed.core.study import Chart, Metric, Outcome, Study, Summary, describe, metrics_table

_MOST_ROWS = 6
_MOST_LINES = 8


def with_sweep_plots(summary: Summary, study: Study, outcomes: Sequence[Outcome]) -> Summary:
    """Return the summary with the sweep's figures first, and a table of the winner's changes."""
    rows = metrics_table(summary.plotted or outcomes)
    swept = [key for key in outcomes[0].swept if rows[key].nunique() > 1]
    keys = swept + [key for key in summary.plotted_labels if rows[key].nunique() > 1]
    metrics = [metric for metric in study.metrics if metric.name in rows and rows[metric.name].notna().any()]
    if not swept or not metrics:
        return summary
    named = [key for key in keys if not pd.api.types.is_numeric_dtype(rows[key])]
    rivals = rival_key(study.rivals, keys) or (named[-1] if named and len(keys) > 1 else "")
    # A key of names gets a figure of its own only if no key of numbers would show it as rows or lines.
    axes = [key for key in swept if key not in named] or [key for key in swept if key != rivals] or swept
    charts, changes = [], []
    for key in axes:
        lines = rivals if rivals != key else ""
        chart, found = _chart(rows, key, lines, [k for k in keys if k not in (key, lines)], metrics)
        charts.append(chart)
        changes += found
    tables = {**summary.tables, **({"winner_changes": pd.DataFrame(changes)} if changes else {})}
    return replace(summary, charts=[*charts, *summary.charts], tables=tables)


def _chart(
    rows: pd.DataFrame, key: str, lines: str, others: list[str], metrics: Sequence[Metric]
) -> tuple[Chart, list[dict[str, Any]]]:
    numeric = pd.api.types.is_numeric_dtype(rows[key])
    log = numeric and _spans_decades(rows[key].to_numpy(float))
    groups = {
        describe(group.iloc[0][others].to_dict()): group
        for _, group in rows.groupby(others or (lambda _: 0), sort=False)
    }
    shown = plotting.spread(groups, _MOST_ROWS)
    figure, strips = plotting.titled_rows(list(shown), len(metrics), width=2.7)
    found = []
    for title, group in groups.items():
        for column, metric in enumerate(metrics):
            cells = group.groupby([key, group[lines] if lines else np.zeros(len(group))], sort=False)[
                metric.name
            ]
            values = sorted(group[key].unique()) if numeric else list(group[key].unique())
            names = list(group[lines].unique()) if lines else [0.0]
            mean, low, high = (
                cells.agg(how).unstack().reindex(index=values, columns=names)
                for how in ("mean", "min", "max")
            )
            bands = group[metric.band] if metric.band else pd.Series(TIE, group.index)
            ties = bands.groupby(group[key]).max().reindex(values)
            changes = (
                winner_changes(mean, metric.higher_is_better, log=log, tie=ties) if numeric and lines else []
            )
            found += [
                {"setting": title, "metric": metric.name, "key": key, "at": at, "from": before, "to": after}
                for at, before, after in changes
            ]
            if title in strips:
                axes = strips[title][column]
                tables = [
                    table[list(plotting.spread(dict(mean.items()), _MOST_LINES))]
                    for table in (mean, low, high)
                ]
                if numeric:
                    _draw_lines(axes, *tables, lines=lines, changes=changes, log=log)
                else:
                    _draw_bars(
                        axes, *tables, lines=lines, higher_is_better=metric.higher_is_better, ties=ties
                    )
                axes.set(xlabel=key, ylabel=metric.label)
    plotting.legend_above(figure, 4)
    marks = "Dotted lines mark where the winner changes" if numeric else "Stars mark the winners"
    caption = f"The metrics against {key}."
    within = "the error band" if any(metric.band for metric in metrics) else f"{TIE:.0%}"
    caption += f" {marks}; a gap within {within} is a tie." if lines or not numeric else ""
    caption += " Shading and whiskers span the repeats." if rows["repeat"].nunique() > 1 else ""
    if len(shown) < len(groups) or (lines and rows[lines].nunique() > _MOST_LINES):
        caption += " Only some settings are drawn; summary.csv has all."
    return Chart(f"sweep_{re.sub(r'[^A-Za-z0-9]+', '_', key)}", caption, figure), found


def _spans_decades(values: Any) -> bool:
    return bool(np.nanmin(values) > 0 and np.nanmax(values) >= 15 * np.nanmin(values))


def _draw_lines(
    axes: Axes,
    mean: pd.DataFrame,
    low: pd.DataFrame,
    high: pd.DataFrame,
    *,
    lines: str,
    changes: list[Change],
    log: bool,
) -> None:
    for index, name in enumerate(mean.columns):
        style = plotting.line_style(index, markers=len(mean) <= 30)
        axes.plot(mean[name], label=describe({lines: name}) if lines else "", **style)
        axes.fill_between(mean.index, low[name], high[name], color=style["color"], alpha=0.15, linewidth=0)
    if log:
        plotting.log_scale(axes, "x", list(mean.index) if len(mean) <= 5 else [])
    if mean.notna().any(axis=None) and _spans_decades(mean.to_numpy()):
        plotting.log_scale(axes, "y")
    else:
        axes.update_datalim([(mean.index[0], 0)])
        axes.lines[0].sticky_edges.y.append(0)
        axes.autoscale_view()
        plotting.plain_ticks(axes.yaxis)
    plotting.mark_changes(axes, {c.at: textwrap.shorten(f"{c.before} → {c.after}", 40) for c in changes})


def _draw_bars(
    axes: Axes,
    mean: pd.DataFrame,
    low: pd.DataFrame,
    high: pd.DataFrame,
    *,
    lines: str,
    higher_is_better: bool,
    ties: "pd.Series[float]",
) -> None:
    width = 0.8 / len(mean.columns)
    for index, name in enumerate(mean.columns):
        x = np.arange(len(mean)) - 0.4 + width * (index + 0.5)
        spread = np.clip([mean[name] - low[name], high[name] - mean[name]], 0, None)
        label = describe({lines: name}) if lines else ""
        bars = axes.bar(
            x, mean[name], width * 0.92, yerr=spread, color=plotting.line_style(index)["color"], label=label
        )
        if lines:
            wins = [
                name in leaders(row, higher_is_better, tie)
                for (_, row), tie in zip(mean.iterrows(), ties, strict=True)
            ]
        else:
            wins = list(mean.index.isin(leaders(mean[name], higher_is_better, ties.max())))
        axes.bar_label(bars, ["★" if won else "" for won in wins], fontsize=8)
    names = [textwrap.fill(str(name), 24) for name in mean.index]
    crowded = sum(min(len(name), 24) for name in names) > 30
    axes.set_xticks(
        range(len(mean)), names, fontsize=8, rotation=30 * crowded, ha="right" if crowded else "center"
    )
    axes.grid(False, axis="x")
    axes.margins(y=0.1)
    plotting.plain_ticks(axes.yaxis)
