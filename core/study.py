"""The study contract: settings → cells → results → summary.

A study returns data. The front schedules its cells, saves what they return, and prints.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim
from hwbed.core.errors import InputError
from hwbed.core.io.files import InputFile
from hwbed.core.settings import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Basis = Literal[
    "simulated",
    "emulated",
    "measured",
    "compiled",
    "estimated",
    "estimated against measured",
    "simulated against measured",
    "emulated and simulated",
    "emulated and measured",
    "measured and simulated",
]


@dataclass(frozen=True)
class Cell:
    """An independent unit of work. It must pickle, and its labels become columns of the summary."""

    work: Any
    labels: Mapping[str, Any] = field(default_factory=dict)
    once: bool = False
    """It runs in the first repeat alone."""
    timed: bool = False
    """It times the machine, so it runs when no other cell does."""


def unwatched(done: float) -> None:
    """Take a report of progress, and do nothing with it."""


@dataclass(frozen=True)
class Context:
    """What a running cell may use."""

    seed: int = 0
    repeat: int = 0
    device: str = "cpu"
    progress: Callable[[float], None] = unwatched
    """Takes the share of this cell that is done, from 0 to 1."""
    cells: int = 1
    """How many cells the run has. Bulky tables may be thinner in a large run, but no metric may differ."""

    def rng(self, purpose: str) -> np.random.Generator:
        """Return the stream for `purpose`. It is the same in every cell of one repeat."""
        name = int.from_bytes(hashlib.sha256(purpose.encode()).digest()[:8])
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self.repeat, name)))

    def path(self, file: InputFile) -> Path:
        """Return where to read an input file, if it is still the one whose hash the run records."""
        if file.has_changed():
            raise InputError("the file changed during the run. Run again.", where=str(file.path))
        return file.path


@dataclass(frozen=True)
class Result:
    """What one cell returns."""

    metrics: Mapping[str, Any]
    """The cell's row of `summary.csv`."""
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    """Each is joined with the other cells' and saved as `tables/NAME.csv`."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Each is saved as `files/ROW/NAME`, where ROW counts the summary's rows from 0."""
    checks: Mapping[str, bool] = field(default_factory=dict)
    """Invariants by statement. Each must hold in every cell."""
    warnings: Sequence[str] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, text and arrays for `summarize` alone. They go into no table."""


@dataclass(frozen=True)
class Outcome:
    """A finished cell, as `summarize` sees it."""

    swept: Mapping[str, Any]
    settings: Any
    cell: Cell
    repeat: int
    result: Result

    @property
    def keys(self) -> dict[str, Any]:
        return {**self.swept, **self.cell.labels, "repeat": self.repeat}


def metrics_table(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Return a row per outcome: swept keys, cell labels, repeat, then metrics."""
    keys = pd.DataFrame([outcome.keys for outcome in outcomes])
    keys["repeat"] = keys.pop("repeat")
    return pd.concat([keys, pd.DataFrame([outcome.result.metrics for outcome in outcomes])], axis=1)


def describe(keys: Mapping[Any, Any]) -> str:
    """Name a cell or a point in running text."""
    return ", ".join(f"{name} = {value}" for name, value in keys.items() if value is not None)


def by_point(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    """Group outcomes by their point of the sweep, under its description."""
    points: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        points.setdefault(describe(outcome.swept), []).append(outcome)
    return points


def first_point_note(points: Mapping[str, Any]) -> str:
    """Return what to append to a conclusion that speaks of the first of a sweep's points."""
    name = next(iter(points))
    return f" This is for {name}, the first of {len(points)} swept settings." if name else ""


@dataclass(frozen=True)
class Chart:
    """A figure of the report. It is saved as `figures/NAME.png` and `.svg`."""

    name: str
    caption: str
    figure: "Figure"


@dataclass(frozen=True)
class Metric:
    """A column that sweeps plot."""

    name: str
    label: str
    higher_is_better: bool
    band: str = ""
    """The column that holds its relative error. Rivals closer than that are a tie."""
    scheduler_band: str = ""
    """The narrower one that counts where the rivals are schedulers."""
    overloaded: str = ""
    """The column that flags overloaded runs. Plots mark them, and they lose to any rival that keeps up."""


@dataclass(frozen=True)
class Summary:
    """What a study makes of all its outcomes."""

    conclusion: str
    """The answer, in a few sentences. It opens the report if there is no headline."""
    claims: Sequence[Claim] = ()
    charts: Sequence[Chart] = ()
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    """Small tables for the report. The terminal shows the first."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """What the run is for, such as a profile. Each is saved at the top of the folder."""
    listings: Sequence[str] = ()
    """Text whose layout matters, such as a diagnosis. The report and the terminal show it as it is."""
    warnings: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    plotted: Sequence[Outcome] | None = None
    """The outcomes that sweep plots draw, if not all."""
    plotted_labels: Sequence[str] = ()
    """The cell labels that tell those outcomes apart. Plots average over any other."""
    bases: Mapping[str, Basis] = field(default_factory=dict)
    """By name, the charts and tables whose basis is not the study's."""
    headline: str = ""
    """One short sentence that opens the report, before the conclusion's detail."""
    card: Mapping[str, str] = field(default_factory=dict)
    """The few figures that a decision rests on, as text under their labels. They follow the headline."""


def joined_summaries(conclusion: str, parts: Sequence[Summary]) -> Summary:
    """Put the parts of a study under one conclusion, and the first headline that they have."""
    return Summary(
        conclusion,
        headline=next((part.headline for part in parts if part.headline), ""),
        claims=[claim for part in parts for claim in part.claims],
        charts=[chart for part in parts for chart in part.charts],
        tables={name: table for part in parts for name, table in part.tables.items()},
        files={name: content for part in parts for name, content in part.files.items()},
        warnings=[text for part in parts for text in part.warnings],
        assumptions=list(dict.fromkeys(text for part in parts for text in part.assumptions)),
    )


def one_cell(settings: Settings) -> list[Cell]:
    return [Cell(settings)]


@dataclass(frozen=True)
class Study:
    """Register one under the entry-point group `hwbed.studies`.

    `cells` runs for every point of a sweep before any cell does, so it is the place to raise
    `InputError` for what the settings model cannot see.
    """

    settings: type[Settings]
    run: Callable[[Any, Context], Result]
    summarize: Callable[[Sequence[Outcome]], Summary]
    basis: Basis
    cells: Callable[[Any], Sequence[Cell]] = one_cell
    metrics: Sequence[Metric] = ()
    rivals: str = ""
    """The key whose values compete in sweep plots, when it is swept."""
    uses_device: bool = False
    """Whether cells compute with torch on `Context.device`."""
    one_thread: bool = False
    """Whether such cells each keep to one core, so that on a CPU the default is a worker for each."""
    result_bytes: float = 2000
    """The least memory that a run holds for each cell until it ends, whatever the settings."""
    checks_are_the_answer: bool = False
    """Whether a failed check is a verdict on the user's work. The headline then reports it, in place of the
    front's warning, and a cell that gave no verdict has another exit status."""
    forks: bool = False
    """Whether a lone cell may run in a fork of this process, which meanwhile loads what draws the report."""
