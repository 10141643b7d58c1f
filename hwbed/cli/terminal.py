"""What `hwbed` prints."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from rich import progress
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from hwbed.cli.layout import Column, labelled_lines, screen_width, table_blocks, wrap
from hwbed.core.display.headings import column_heading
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


class _Screen:
    """Standard output, at most 100 columns wide. In a file or a pipe, each sentence keeps to one line."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.width = screen_width()

    def line(self, text: str | Text = "", style: str = "") -> None:
        """Print the text as it is."""
        self._console.print(text, style=style)

    def prose(self, text: str, style: str = "", *, title: str = "", title_style: str = "") -> None:
        lines = wrap(title + text, self.width) if self._console.is_terminal else [title + text]
        wrapped = Text("\n".join(lines), style=style)
        wrapped.stylize(title_style, 0, len(title))
        self.line(wrapped)

    def notices(self, title: str, lines: Sequence[str], colour: str) -> None:
        for line in lines[:_MOST_NOTICES]:
            self.prose(line, title=f"{title}: ", title_style=colour)
        if len(lines) > _MOST_NOTICES:
            self.prose(f"{title}s: run.json has {len(lines) - _MOST_NOTICES:,} more.", colour)

    def card(self, entries: Mapping[str, str]) -> None:
        lines = labelled_lines([(label, str(text)) for label, text in entries.items()], self.width - 4)
        inside = min(max(cell_len(label + text) for label, text in lines), self.width - 4)
        self.line(f"╭{'─' * (inside + 2)}╮", "dim")
        for label, text in lines:
            fill = " " * (inside - cell_len(label + text))
            self.line(Text.assemble(("│ ", "dim"), label, (text, "bold"), fill, (" │", "dim")))
        self.line(f"╰{'─' * (inside + 2)}╯", "dim")

    def table(self, frame: pd.DataFrame, swept: Collection[str] = (), most: int = _MOST_ROWS) -> None:
        for line, style in table_lines(frame.head(most), swept, self.width):
            self.line(line, style)
        if len(frame) > most:
            self.prose(f"{len(frame) - most:,} more rows are in tables/", "dim")
        self.line()


def table_lines(frame: pd.DataFrame, swept: Collection[str], width: int) -> Iterator[tuple[str, str]]:
    """Yield each line with its style. Swept keys stay as the user typed them."""
    columns = [
        Column(
            str(name) if name in swept else column_heading(str(name)),
            [cell_text(value) for value in values],
            pd.api.types.is_numeric_dtype(values),
        )
        for name, values in frame.items()
    ]
    for block in table_blocks(columns, _key_count(columns), width) if columns else ():
        yield "", ""
        yield from ((line, "bold") for line in block.headings)
        yield block.rule, "dim"
        yield from ((line, "") for line in block.rows)


def _key_count(columns: Sequence[Column]) -> int:
    """Return how many of the first columns it takes to tell the rows apart."""
    for count in range(1, len(columns)):
        rows = list(zip(*(column.cells for column in columns[:count]), strict=True))
        if len(set(rows)) == len(rows):
            return count
    return len(columns)


def print_results(results: Results) -> None:
    screen, folder = _Screen(), results.folder or Path()
    basis = results.basis.capitalize() + (", unless it says otherwise" if results.bases else "")
    screen.prose(f" ({basis}.)", title=results.headline, title_style="bold")
    if results.card:
        screen.line()
        screen.card(results.card)
    if results.conclusion not in ("", results.headline):
        screen.line()
        screen.prose(results.conclusion)
    if results.failures or results.warnings:
        screen.line()
    screen.notices("Failure", results.failures, "red")
    screen.notices("Warning", results.warnings, "yellow")
    if results.overview:
        screen.table(next(iter(results.overview.values())), results.swept)
    else:
        screen.line()
    for text in results.listings[:_MOST_NOTICES]:
        screen.line(text.rstrip("\n") + "\n")
    for kind, claims in results.claims.groupby("kind"):
        counts = Counter(claims["verdict"])
        others = "".join(f", {counts[key]} {word}" for key, word in _VERDICTS.items() if counts[key])
        screen.prose(f"{str(kind).capitalize()}s: {counts['holds']} of {len(claims)} hold{others}.")
        details = claims["role"] == "detail"
        for claim in claims[~details].head(_MOST_NOTICES).itertuples():
            screen.prose(
                f"{claim.statement}; got {claim.measured}", title=f"  {claim.role}, {claim.verdict}: "
            )
        for claim in claims[details & (claims["verdict"] == "fails")].head(_MOST_NOTICES).itertuples():
            screen.prose(f"{claim.statement}; got {claim.measured}", title="  fails: ", title_style="red")
    for name in results.files:
        if "/" not in name:
            screen.line(f"Wrote {folder / name}")
    if resumed := results.record["resumed_cells"]:
        screen.prose(f"Resumed: {resumed:,} of {len(results.summary):,} cells were saved earlier.")
    for notice in results.notices:
        screen.line(notice, "yellow")
    screen.line(f"Report: {folder / 'report.html'}")


def print_validation(validation: "Validation", *, with_traffic: bool) -> None:
    screen, table = _Screen(), validation.table
    screen.table(table.rename(columns={"backend": "back end", "architecture": "arch"}), most=len(table))
    for finding in validation.findings:
        screen.line(f"{finding}\n")
    for sentence in validation.coverage if with_traffic else ():
        screen.prose(sentence)
    for row in validation.traffic.itertuples() if with_traffic else ():
        screen.prose(
            f"Emulated traffic of {row.kernel} at {row.sizes}: {row.sectors:,} sectors of {row.operand}, "
            f"{row.moved_over_least:.2f} times the least, and {row.bank_conflicts:,} bank conflicts."
        )
    for warning in validation.warnings:
        screen.notices("Warning", [warning], "yellow")
    screen.prose(validation.conclusion, "bold")


def print_our_fault(error: Exception, meaning: str) -> None:
    """Say what a report of the fault needs, with no traceback."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    fault = f"error: hwbed itself failed, with {type(error).__name__}: {error} ({place})."
    print(fault, *getattr(error, "__notes__", ()), meaning, "Please report it.", file=sys.stderr)


def print_listing(listing: Mapping[str, Mapping[str, str]]) -> None:
    screen = _Screen()
    for kind, entries in listing.items():
        screen.line(kind, "bold")
        for name, about in labelled_lines(list(entries.items()), screen.width - 2):
            screen.line(f"  {name}{about}")
