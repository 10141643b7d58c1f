"""Plots a study's metrics against each swept key, and marks where the winner changes."""

import itertools
import math
import re
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import NDArray

from hwbed.core.display import plotting
from hwbed.core.study import Chart, Metric, Outcome, Study, Summary, describe, metrics_table
from hwbed.core.winners import TIE, Change, barred_leaders, changes_by_table, leaders, rival_key

_MOST_ROWS = 6
_MOST_LINES = 8
_MOST_SETTINGS = 24
"""Past this, a few rows would say little about the rest, so one row pools them all."""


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
    if (
        min(_settings_besides(rows, keys, key, rivals) for key in axes) > _MOST_SETTINGS
    ):  # Pooled figures have no such rows.
        axes += [key for key in swept if key not in (*axes, rivals) and rows[key].nunique() <= _MOST_SETTINGS]
    charts, changes = [], []
    for key in axes:
        lines = rivals if rivals != key else ""
        chart, found = _chart(_Grid(rows, key, lines, [k for k in keys if k not in (key, lines)]), metrics)
        charts.append(chart)
        changes += found
    tables = {**summary.tables, **({"winner_changes": pd.DataFrame(changes)} if changes else {})}
    return replace(summary, charts=[*charts, *summary.charts], tables=tables)


def _settings_besides(rows: pd.DataFrame, keys: Sequence[str], *drawn: str) -> int:
    return math.prod(rows[key].nunique() for key in keys if key not in drawn)


class _Grid:
    """The rows, laid out by the other keys' setting, the plotted key's value, and the line."""

    def __init__(self, rows: pd.DataFrame, key: str, lines: str, others: list[str]) -> None:
        self.rows, self.key, self.lines = rows, key, lines
        self.numeric = pd.api.types.is_numeric_dtype(rows[key])
        self.log = self.numeric and _spans_decades(rows[key].to_numpy(float))
        nowhere = np.zeros(len(rows), int)
        setting = rows.groupby(others, sort=False, dropna=False).ngroup().to_numpy() if others else nowhere
        self._settings = rows[others].iloc[np.unique(setting, return_index=True)[1]]
        value, self.values = pd.factorize(rows[key], sort=self.numeric)
        line, self.names = pd.factorize(rows[lines] if lines else pd.Series(nowhere))
        self.shape = (len(self._settings), len(self.values), len(self.names))
        self._placed = (value >= 0) & (line >= 0)
        self._places = np.ravel_multi_index(
            [each[self._placed] for each in (setting, value, line)], self.shape
        )

    def titles(self) -> list[str]:
        return [describe(setting) for setting in self._settings.to_dict("records")] or [""]

    def of(self, column: str, how: str) -> NDArray[np.float64]:
        """Return [setting, value, line], with the repeats combined."""
        values = pd.Series(self.rows[column].to_numpy(float, na_value=np.nan)[self._placed])
        combined = values.groupby(self._places).agg(how).reindex(range(math.prod(self.shape)))
        return combined.to_numpy(float).reshape(self.shape)

    def ties(self, metric: Metric) -> NDArray[np.float64]:
        column = ((self.lines or self.key) == "scheduler" and metric.scheduler_band) or metric.band
        bands = self.of(column, "max") if column else np.full(self.shape, TIE)
        ties: NDArray[np.float64] = np.fmax.reduce(bands, axis=2)
        return ties

    def overloaded(self, metric: Metric) -> NDArray[np.bool]:
        return self.of(metric.overloaded, "max") > 0 if metric.overloaded else np.zeros(self.shape, bool)

    def draw(
        self,
        axes: Axes,
        metric: Metric,
        spans: Iterable[Any],
        ties: Any,
        changes: list[Change] | None,
        overloaded: Any = False,
    ) -> None:
        """`spans` are the middle, low and high values. With no `changes`, no winner is marked."""
        drawn = list(plotting.spread(dict.fromkeys(self.names), _MOST_LINES))
        tables = [pd.DataFrame(span, self.values, self.names)[drawn] for span in spans]
        flags = pd.DataFrame(overloaded, self.values, self.names)[drawn]
        if self.numeric:
            plotting.mark_overloaded(axes, tables[0], flags)
            _draw_lines(axes, *tables, lines=self.lines, changes=changes or [], log=self.log)
        else:
            marked = None if changes is None else pd.Series(ties)
            _draw_bars(axes, *tables, lines=self.lines, metric=metric, ties=marked, overloaded=flags)
        axes.set(xlabel=self.key, ylabel=metric.label)


def _chart(grid: _Grid, metrics: Sequence[Metric]) -> tuple[Chart, list[dict[str, Any]]]:
    titles = grid.titles()
    pooled = len(titles) > _MOST_SETTINGS
    shown = {"": 0} if pooled else plotting.spread({title: n for n, title in enumerate(titles)}, _MOST_ROWS)
    figure, strips = plotting.titled_rows(list(shown), len(metrics), width=2.7)
    found: dict[int, list[dict[str, Any]]] = {}
    for column, metric in enumerate(metrics):
        mean, ties, changes = grid.of(metric.name, "mean"), grid.ties(metric), {}
        overloaded = grid.overloaded(metric)
        if grid.numeric and grid.lines:
            numbers, rivals = list(grid.values), list(grid.names)
            barred = barred_leaders(mean, overloaded, metric.higher_is_better, ties[..., None])
            standing = np.where(barred, np.nan, mean)
            changes = changes_by_table(standing, numbers, rivals, metric.higher_is_better, grid.log, ties)
        for setting, listed in changes.items():
            place = {"setting": titles[setting], "metric": metric.name, "key": grid.key}
            found.setdefault(setting, []).extend(
                place | {"at": at, "from": before, "to": after} for at, before, after in listed
            )
        if pooled:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # All may be NaN.
                grid.draw(
                    strips[""][column], metric, np.nanpercentile(mean, (50, 25, 75), axis=0), None, None
                )
            continue
        spans = (mean, grid.of(metric.name, "min"), grid.of(metric.name, "max"))
        for title, n in shown.items():
            own = [span[n] for span in spans]
            grid.draw(strips[title][column], metric, own, ties[n], changes.get(n, []), overloaded[n])
    plotting.legend_above(figure, min(len(metrics), 4))
    name = f"sweep_{re.sub(r'[^A-Za-z0-9]+', '_', grid.key)}"
    return Chart(name, _caption(grid, metrics), figure), [row for n in sorted(found) for row in found[n]]


def _caption(grid: _Grid, metrics: Sequence[Metric]) -> str:
    settings, _, lines = grid.shape
    caption = f"The metrics against {grid.key}"
    if settings > _MOST_SETTINGS:
        caption += (
            f": the median of the other keys' {settings:,} settings, and the span of their middle half."
        )
    else:
        marks = "Dotted lines mark where the winner changes" if grid.numeric else "Stars mark the winners"
        within = "the error band" if any(metric.band for metric in metrics) else f"{TIE:.0%}"
        caption += f". {marks}; a gap within {within} is a tie." if grid.lines or not grid.numeric else "."
        if any(grid.overloaded(metric).any() for metric in metrics):
            caption += " An overloaded run has a red ring or hatching, and loses to any that keeps up."
        caption += " Shading and whiskers span the repeats." if grid.rows["repeat"].nunique() > 1 else ""
    some = _MOST_ROWS < settings <= _MOST_SETTINGS or lines > _MOST_LINES
    return caption + " Only some settings are drawn; summary.csv has all." * some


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
    metric: Metric,
    ties: "pd.Series[float] | None",
    overloaded: pd.DataFrame,
) -> None:
    width, higher_is_better = 0.8 / len(mean.columns), metric.higher_is_better
    standing = mean.mask(overloaded)
    if lines:  # Where all are overloaded, the best of them still wins.
        standing = mean.mask(overloaded & ~overloaded.to_numpy().all(axis=1, keepdims=True))
    elif overloaded.all(axis=None):
        standing = mean
    for index, name in enumerate(mean.columns):
        x = np.arange(len(mean)) - 0.4 + width * (index + 0.5)
        spread = np.clip([mean[name] - low[name], high[name] - mean[name]], 0, None)
        label = describe({lines: name}) if lines else ""
        bars = axes.bar(
            x, mean[name], width * 0.92, yerr=spread, color=plotting.line_style(index)["color"], label=label
        )
        for bar in itertools.compress(bars, overloaded[name]):
            bar.set(hatch="///", edgecolor="white", linewidth=0)
        if ties is None:
            continue
        if lines:
            wins = [
                name in leaders(row, higher_is_better, tie)
                for (_, row), tie in zip(standing.iterrows(), ties, strict=True)
            ]
        else:
            wins = list(mean.index.isin(leaders(standing[name], higher_is_better, ties.max())))
        axes.bar_label(bars, ["★" if won else "" for won in wins], fontsize=8)
    names = [textwrap.fill(str(name), 24) for name in mean.index]
    crowded = sum(min(len(name), 24) for name in names) > 30
    axes.set_xticks(
        range(len(mean)), names, fontsize=8, rotation=30 * crowded, ha="right" if crowded else "center"
    )
    axes.grid(False, axis="x")
    axes.margins(y=0.1)
    plotting.plain_ticks(axes.yaxis)
