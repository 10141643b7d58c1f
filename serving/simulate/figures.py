"""Latency distributions, and the queue and KV use over time."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hwbed.core.display import plotting
from hwbed.core.study import Chart, Outcome, describe
from hwbed.core.winners import rival_key

_MOST_ROWS = 8
_MOST_LINES = 8
_LATENCIES = {
    "ttft_ms": "TTFT (ms)",
    "tpot_ms": "TPOT (ms)",
    "itl_ms": "Inter-token gap (ms)",
    "e2el_ms": "End to end (ms)",
}
_LOADS = {"waiting": "Requests waiting", "running": "Requests running", "kv_usage": "KV memory in use"}

Rows = dict[str, dict[str, Outcome]]


def charts(outcomes: Sequence[Outcome]) -> list[Chart]:
    """Draw a line per scheduler, or per value of the last swept key, and a row per other setting."""
    swept = list(outcomes[0].swept)
    lines = rival_key("scheduler", swept) or (swept[-1] if swept else "")
    rows: Rows = {}
    for outcome in outcomes:
        if outcome.result.metrics["completed"]:
            row = rows.setdefault(describe({k: v for k, v in outcome.swept.items() if k != lines}), {})
            row[describe({lines: outcome.swept[lines]}) if lines else ""] = outcome
    if not rows:
        return []
    most = _MOST_ROWS if len(rows) <= 3 * _MOST_ROWS else 2  # A very large sweep gets two examples.
    shown = {title: plotting.spread(row, _MOST_LINES) for title, row in plotting.spread(rows, most).items()}
    scope, drawn = " First repeat only.", sum(map(len, shown.values()))
    if drawn < len(outcomes):
        scope += f" {drawn} of {len(outcomes):,} cells; tables/ has all."
    latency = "The share of requests (of gaps, in the third column) at or under each latency."
    load = "The queue, the batch and KV memory over time, at sampled steps, which can miss short cycles."
    if any(outcome.settings.replicas > 1 for outcome in outcomes):
        load += " Of a fleet, the replica with the longest queue."
    return [Chart("latency", latency + scope, _latency(shown)), Chart("load", load + scope, _load(shown))]


def _latency(rows: Rows) -> Figure:
    figure, strips = plotting.titled_rows(list(rows), len(_LATENCIES), width=2.7)
    for panels, row in zip(strips.values(), rows.values(), strict=True):
        for axes, (column, label) in zip(panels, _LATENCIES.items(), strict=True):
            for index, (name, outcome) in enumerate(row.items()):
                table, style = outcome.result.tables["percentiles"], plotting.line_style(index, markers=False)
                axes.plot(table[column], table["percentile"], label=name, **style)
            if any(outcome.result.tables["percentiles"][column].notna().any() for outcome in row.values()):
                plotting.log_scale(axes, "x")
            axes.set(xlabel=label, ylim=(0, 101))
            axes.yaxis.set_major_formatter(PercentFormatter())
        panels[0].set_ylabel("Cumulative share")
    plotting.legend_above(figure, 4)
    return figure


def _load(rows: Rows) -> Figure:
    figure, strips = plotting.titled_rows(list(rows), len(_LOADS), width=3.6)
    for panels, row in zip(strips.values(), rows.values(), strict=True):
        for axes, (column, label) in zip(panels, _LOADS.items(), strict=True):
            for index, (name, outcome) in enumerate(row.items()):
                table = outcome.result.tables["timeline"]
                if "replica" in table:
                    table = table[table["replica"] == table["replica"].iloc[table["waiting"].argmax()]]
                style = plotting.line_style(index, markers=False)
                style["linewidth"] *= 0.6
                axes.plot(table["end_s"], table[column], label=name, clip_on=False, zorder=3, **style)
            axes.set(xlabel="Time (s)", ylabel=label, xlim=(0, None))
            if column == "kv_usage":
                axes.set_ylim(0, 1.03)
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            else:
                axes.set_ylim(0, max(axes.get_ylim()[1], 1))
                axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    plotting.legend_above(figure, 4)
    return figure
