"""Turns charts into the bytes of their files."""

import io
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from hwbed.core.display import plotting
from hwbed.core.study import Chart, unwatched
from hwbed.execution.forked import Forked, can_fork
from hwbed.execution.tasks import Failure, Watcher
from hwbed.results import Results

_FORMATS = {"png": None, "svg": {"Date": None}}
"""Each with its metadata."""


def images(results: Results, jobs: int) -> dict[str, bytes]:
    """Return each figure's files, by their paths. Up to `jobs` processes share the drawing."""
    with plotting.style(), ExitStack() as stack:
        for chart in results.charts:
            plotting.stamp(chart.figure, results.basis_of(chart.name))
        own, *others = _shared_out(results.charts, jobs if can_fork() else 1)
        copies = [stack.enter_context(Forked(partial(_drawn, charts))) for charts in others]
        drawn = _drawn(own)
        for charts, copy in zip(others, copies, strict=True):
            files = copy.result()
            drawn |= _drawn(charts) if isinstance(files, Failure) else files
    paths = (f"figures/{chart.name}.{kind}" for chart in results.charts for kind in _FORMATS)
    return {path: drawn[path] for path in paths}


def _shared_out(charts: Sequence[Chart], jobs: int) -> list[list[Chart]]:
    """Make the shares about equal, taking a figure's time to grow with its panels."""
    shares: list[list[Chart]] = [[] for _ in range(max(min(jobs, len(charts)), 1))]
    for chart in sorted(charts, key=lambda each: -len(each.figure.axes)):
        min(shares, key=lambda share: sum(1 + len(each.figure.axes) for each in share)).append(chart)
    return shares


def _drawn(charts: Sequence[Chart], _: Watcher = unwatched) -> dict[str, bytes]:
    files = {}
    for chart in charts:
        plotting.settle(chart.figure)
        for kind, metadata in _FORMATS.items():
            buffer = io.BytesIO()
            chart.figure.savefig(buffer, format=kind, metadata=metadata)
            files[f"figures/{chart.name}.{kind}"] = buffer.getvalue()
    return files
