"""What a run gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from hwbed.core.study import Basis, Chart

ALL_FAILED = "Every cell failed."
NOT_SUMMARIZED = "The results could not be summarized; summary.csv has every cell."
"""The conclusions of a run that has no answer."""


@dataclass(frozen=True, kw_only=True)
class Results:
    """A finished run: its answer, tables and figures, and any failures."""

    headline: str
    """The short sentence that opens the report. It is the conclusion, for a study that gives no other."""
    card: dict[str, str]
    """The few figures that a decision rests on, as text under their labels. Most studies have none."""
    conclusion: str
    """The answer in detail."""
    basis: Basis
    """Whether the figures are simulated, emulated or measured."""
    summary: pd.DataFrame = field(repr=False)
    """A row per cell and repeat."""
    claims: pd.DataFrame = field(repr=False)
    overview: dict[str, pd.DataFrame] = field(repr=False)
    """The small tables of the report."""
    tables: dict[str, pd.DataFrame] = field(repr=False)
    """The cells' own tables, joined under their keys."""
    charts: list[Chart] = field(repr=False)
    files: dict[str, bytes] = field(repr=False)
    """Other files, by their paths in the run's folder."""
    listings: list[str] = field(repr=False)
    warnings: list[str]
    failures: list[str]
    assumptions: list[str] = field(repr=False)
    record: dict[str, Any] = field(repr=False)
    """What `run.json` says of the scenario, versions, device and inputs."""
    bases: dict[str, Basis] = field(repr=False)
    """By name, the charts and tables that have another basis."""
    folder: Path | None = None
    """Where the files were written."""
    notices: list[str] = field(default_factory=list)
    """What became of the files that were in the folder before."""
    checks_are_the_answer: bool = field(default=False, repr=False)
    """Whether a failed check is a verdict on the user's work, as on a kernel."""

    def basis_of(self, name: str) -> Basis:
        return self.bases.get(name, self.basis)

    @property
    def swept(self) -> list[str]:
        """The keys that the scenario sweeps."""
        return list(self.record["scenario"].get("sweep") or ())

    @property
    def ok(self) -> bool:
        """Every cell ran and every check holds. A paper's claim may still have failed."""
        checks = self.claims[self.claims["kind"] == "check"]
        return not self.failures and bool((checks["verdict"] == "holds").all())
