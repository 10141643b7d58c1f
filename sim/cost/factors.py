"""The factors that public serving runs put on the step cost, by architecture, engine and release.

Each row of `factors.csv` multiplies some constants wherever its conditions hold. A kin with few runs has
few rows of its own, and so takes its factors from the wider rows above it.
"""

import csv
import functools
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import resources
from typing import NamedTuple

from hwbed.core.hardware.calibration import HOST_CONSTANTS, SLOWDOWNS

FITTED = (*SLOWDOWNS, *(name for name in HOST_CONSTANTS if name != "eager_layer_us"))
_ORIGIN = "2025-12"
MEASURED_MONTHS = "2025-08", "2026-04"
"""Nearly all the public runs lie between these. A trend is not carried past them."""


class Kin(NamedTuple):
    vendor: str
    architecture: str
    link: str
    """fabric or pcie."""
    engine: str
    month: str


class Effect(NamedTuple):
    constants: str
    """Patterns of their names, with spaces between."""
    vendor: str = ""
    """An empty condition always holds."""
    architecture: str = ""
    link: str = ""
    engine: str = ""
    until: str = ""
    """The month of the last release that it holds for."""
    per_year: bool = False
    """The factor is for each year of the release after December 2025."""
    factor: float = 1.0

    def power(self, kin: Kin) -> float:
        """Return how many times the factor applies."""
        for name in ("vendor", "architecture", "link", "engine"):
            if getattr(self, name) not in ("", getattr(kin, name)):
                return 0.0
        if self.until and kin.month > self.until:
            return 0.0
        return years_between(_ORIGIN, measured_month(kin.month)) if self.per_year else 1.0


def measured_month(month: str) -> str:
    return min(max(month, MEASURED_MONTHS[0]), MEASURED_MONTHS[1])


def years_between(first: str, last: str) -> float:
    return int(last[:4]) - int(first[:4]) + (int(last[5:]) - int(first[5:])) / 12


@functools.cache
def matching(patterns: str) -> tuple[str, ...]:
    return tuple(name for name in FITTED if any(fnmatchcase(name, each) for each in patterns.split()))


@functools.cache
def shipped_effects() -> tuple[Effect, ...]:
    lines = (resources.files("hwbed.sim.cost") / "factors.csv").read_text().splitlines()
    rows = list(csv.reader(lines))[1:]
    return tuple(Effect._make([*row[:-2], row[-2] == "True", float(row[-1])]) for row in rows)


def _factors(kin: Kin, effects: tuple[Effect, ...]) -> dict[str, float]:
    factors = dict.fromkeys(FITTED, 1.0)
    for effect in effects:
        if power := effect.power(kin):
            for name in matching(effect.constants):
                factors[name] *= effect.factor**power
    return factors


@functools.cache
def _shipped_factors(kin: Kin) -> Mapping[str, float]:
    return _factors(kin, shipped_effects())


def factors_of(kin: Kin, effects: tuple[Effect, ...] | None = None) -> Mapping[str, float]:
    return _shipped_factors(kin) if effects is None else _factors(kin, effects)
