"""What `hwbed` prints."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hwbed.report.page import cell_text
from hwbed.results import Results

if TYPE_CHECKING:
    from hwbed.methods.kernels import Validation

_MOST_ROWS = 30
_MOST_NOTICES = 6
_VERDICTS = {"fails": "failed", "inconclusive": "inconclusive"}


@contextmanager
def progress_bar(first: str, doing: str = "Running cells") -> Iterator[Callable[[float, int], None]]:
    """Show a bar on standard error, if that is a terminal, and clear it afterwards."""
    console = Console(stderr=True)
    columns = (
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(first, total=None)

        def update(done: float, total: int) -> None:
            bar.update(
                task,
                completed=done,
                total=total,
                description=doing if done < total else "Reporting",
            )

        yield update


@contextmanager
def share_bar(doing: str) -> Iterator[Callable[[float], None]]:
    """Show a bar for one job, which reports the share of it that is done."""
    with progress_bar(doing, doing) as update:
        yield lambda done: update(100 * done, 100)


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # so that a log keeps its tables whole
    return console


def print_results(results: Results) -> None:
    console, folder = _console(), results.folder or Path()
    basis = results.basis.capitalize() + (", unless it says otherwise" if results.bases else "")
    console.print(f"{results.conclusion} ({basis}.)", style="bold", soft_wrap=True)
    _notices(console, "Failure", results.failures, "red")
    _notices(console, "Warning", results.warnings, "yellow")
    for table in list(results.overview.values())[:1]:
        console.print(_table(table))
    for text in results.listings[:_MOST_NOTICES]:
        console.print(text, end="\n\n", soft_wrap=True)
    for kind, claims in results.claims.groupby("kind"):
        counts = Counter(claims["verdict"])
        others = "".join(f", {counts[key]} {word}" for key, word in _VERDICTS.items() if counts[key])
        console.print(f"{str(kind).capitalize()}s: {counts['holds']} of {len(claims)} hold{others}.")
        for claim in claims[claims["verdict"] == "fails"].head(_MOST_NOTICES).itertuples():
            console.print(f"  fails: {claim.statement}; got {claim.measured}", soft_wrap=True)
    for name in results.files:
        if "/" not in name:
            console.print(f"Wrote {folder / name}", soft_wrap=True)
    if resumed := results.record["resumed_cells"]:
        console.print(f"Resumed: {resumed:,} of {len(results.summary):,} cells were saved earlier.")
    for notice in results.notices:
        console.print(notice, style="yellow", soft_wrap=True)
    console.print(f"Report: {folder / 'report.html'}", soft_wrap=True)


def _notices(console: Console, title: str, lines: Sequence[str], colour: str) -> None:
    for line in lines[:_MOST_NOTICES]:
        console.print(Text.assemble((f"{title}: ", colour), line), soft_wrap=True)
    if len(lines) > _MOST_NOTICES:
        console.print(f"{title}s: run.json has {len(lines) - _MOST_NOTICES:,} more.", style=colour)


def print_validation(validation: "Validation", *, with_traffic: bool) -> None:
    console, table = _console(), validation.table
    console.print(_table(table.rename(columns={"backend": "back end", "architecture": "arch"}), len(table)))
    for finding in validation.findings:
        console.print(finding, end="\n\n", soft_wrap=True)
    for row in validation.traffic.itertuples() if with_traffic else ():
        console.print(
            f"Emulated traffic of {row.kernel} at {row.sizes}: {row.sectors:,} sectors of {row.operand}, "
            f"{row.moved_over_least:.2f} times the least, and {row.bank_conflicts:,} bank conflicts.",
            soft_wrap=True,
        )
    for warning in validation.warnings:
        _notices(console, "Warning", [warning], "yellow")
    console.print(validation.conclusion, style="bold", soft_wrap=True)


def _table(frame: pd.DataFrame, most: int = _MOST_ROWS) -> Table:
    more = f"{len(frame) - most:,} more rows are in tables/" if len(frame) > most else None
    table = Table(box=box.SIMPLE_HEAD, caption=more, padding=(0, 0, 0, 1))
    for name in frame.columns:
        numeric = pd.api.types.is_numeric_dtype(frame[name])
        table.add_column(Text(name), justify="right" if numeric else "left", overflow="fold")
    for row in frame.head(most).itertuples(index=False):
        table.add_row(*(Text(cell_text(value)) for value in row))
    return table


def print_listing(listing: Mapping[str, Mapping[str, str]]) -> None:
    console = _console()
    for kind, entries in listing.items():
        console.print(kind, style="bold")
        for name, about in entries.items():
            console.print(f"  {name:<31}{about}", soft_wrap=True)
