"""A comparison of two arms, as data. Arms are paired by seed, and `core.claims` judges the differences."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from hwbed.core.claims import Claim, claim_above, control_claim, headline_claim, mean_of, unless_by_chance


def paired(runs: pd.DataFrame, measure: str, *arms: object, by: str = "arm") -> pd.DataFrame:
    """Return a row for each seed and a column for each arm. What did not run is NaN."""
    table = runs.reindex(columns=["repeat", by, measure])
    return table.pivot(index="repeat", columns=by, values=measure).reindex(columns=list(arms))


def lead(
    runs: pd.DataFrame, measure: str, arm: object, rival: object, *, by: str = "arm"
) -> "pd.Series[float]":
    """Return by how much `arm` is above `rival`, for each seed that has both."""
    table = paired(runs, measure, arm, rival, by=by)
    return (table[arm] - table[rival]).dropna()


@dataclass(frozen=True)
class Comparison:
    """The claim that `arm` is better than `rival` in `measure`, a column of a table of runs."""

    statement: str
    measure: str
    arm: object
    rival: object
    better: Literal["higher", "lower"] = "higher"
    style: str = "+.1%"
    """How a lead is written."""
    by: str = "arm"
    """The column that names the arms."""
    over: str = "seeds"
    """What the repeats are, in the plural."""
    is_count: bool = False
    """The measure is a small count, on which few seeds can agree by chance. A sign test must agree too."""

    def leads(self, runs: pd.DataFrame) -> "pd.Series[float]":
        """Return by how much `arm` is better, for each seed that has both."""
        above, below = (self.arm, self.rival) if self.better == "higher" else (self.rival, self.arm)
        return lead(runs, self.measure, above, below, by=self.by)


def compare(runs: pd.DataFrame, comparisons: Iterable[Comparison]) -> Iterator[Claim]:
    """Judge each comparison for which some seed ran both arms."""
    for comparison in comparisons:
        leads = comparison.leads(runs)
        if len(leads):
            judged = claim_above(comparison.statement, leads, 0, comparison.style, over=comparison.over)
            yield unless_by_chance(judged, leads) if comparison.is_count else judged


def decide(runs: pd.DataFrame, headline: Comparison, control: Comparison, *, matters: float) -> list[Claim]:
    """Return a study's headline claim and its control, or nothing if no seed ran the headline's arms.

    `matters` is the smallest lead that would matter to a user.
    """
    leads, known_leads = headline.leads(runs), control.leads(runs)
    if not len(leads):
        return []
    known = control_claim(control.statement, mean_of(known_leads, control.over), control.style)
    if control.is_count:
        known = unless_by_chance(known, known_leads)
    gain = mean_of(leads, headline.over)
    main = headline_claim(headline.statement, gain, headline.style, matters=matters, control=known)
    if headline.is_count and main.verdict == "holds":
        main = unless_by_chance(main, leads)
    return [main, known]


def ratios(runs: pd.DataFrame, measure: str, arm: str, rival: str, by: str = "arm") -> "pd.Series[float]":
    """Return the arm's value over the rival's, for each seed."""
    table = paired(runs, measure, arm, rival, by=by)
    return table[arm] / table[rival]
