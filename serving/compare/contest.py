"""The options' results along the axis: who leads where, and where their lines cross."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.study import Metric, Outcome, metrics_table
from hwbed.core.winners import Change, barred_leaders, leading_rivals, winner_changes
from hwbed.serving.compare.settings import METRICS

_STEPS_BETWEEN = 512
_LOGARITHMIC_FROM = 10


def difference_band(rows: pd.DataFrame, metric: Metric) -> float:
    """Return the gap within which these options, at one value of the axis, are a tie."""
    is_alike = rows["kernels"].nunique() == 1
    return float(rows[metric.band.replace("_band", "_difference_band") if is_alike else metric.band].max())


class Stretch(NamedTuple):
    start: float
    end: float
    leaders: tuple[str, ...]
    """One wins, and several tie."""
    share: float
    """Of the axis's steps."""


@dataclass(frozen=True)
class Contest:
    results: pd.DataFrame
    """A row for each value of the axis, in order, and a column for each option."""
    bands: "pd.Series[float]"
    metric: Metric
    overloaded: pd.DataFrame | None = None
    """Laid out as `results`: whether any repeat was overloaded."""
    missed: pd.DataFrame | None = None
    """Likewise, whether any missed its targets. None if there are no targets."""

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self:
        """Average over the repeats. A value at which any option has no result is left out."""
        rows, settings = metrics_table(outcomes), outcomes[0].settings
        metric = METRICS[settings.metric]
        rows = rows[rows[metric.name] > 0]
        means = rows.groupby(["value", "option"])[metric.name].mean().unstack("option")
        results = means.reindex(columns=list(settings.options)).dropna()
        bands = [difference_band(rows[rows["value"] == value], metric) for value in results.index]

        def in_any(flags: "pd.Series[bool]") -> pd.DataFrame:
            table = flags.groupby([rows["value"], rows["option"]]).any().unstack("option")
            return table.reindex_like(results).eq(True)

        missed = in_any(rows["meets_targets"].eq(False)) if "meets_targets" in rows else None
        return cls(
            results, pd.Series(bands, results.index, float), metric, in_any(rows["overloaded"]), missed
        )

    def _standing(self, results: Floats, places: Floats, bands: Any) -> Floats:
        """Blank each overloaded option where it would lead one that keeps up, by the nearest value run."""
        if self.overloaded is None:
            return results
        overloaded = self.overloaded.to_numpy(bool)[places.round().astype(int)]
        return np.where(
            barred_leaders(results, overloaded, self.metric.higher_is_better, bands), np.nan, results
        )

    def _known_standing(self) -> Floats:
        places = np.arange(len(self.results), dtype=float)
        return self._standing(self.results.to_numpy(float), places, self.bands.to_numpy()[:, None])

    @property
    def is_logarithmic(self) -> bool:
        return bool(0 < _LOGARITHMIC_FROM * self.results.index[0] <= self.results.index[-1])

    def stretches(self) -> list[Stretch]:
        """Divide the axis by who is within the band of the best, interpolating between its values."""
        known = np.arange(len(self.results))
        places = np.linspace(0, known[-1], _STEPS_BETWEEN * known[-1] + 1)
        values = self.results.index.to_numpy(float)
        if self.is_logarithmic:
            values = np.exp(np.interp(places, known, np.log(values)))
        else:
            values = np.interp(places, known, values)
        results = np.exp([np.interp(places, known, np.log(own)) for _, own in self.results.items()]).T
        bands = np.interp(places, known, self.bands)[:, None]
        leading = leading_rivals(self._standing(results, places, bands), self.metric.higher_is_better, bands)
        found, start = [], 0
        for flags, run in itertools.groupby(leading.tolist()):
            end = start + len(list(run))
            leaders = tuple(itertools.compress(self.results.columns, flags))
            found.append(
                Stretch(
                    values[start], values[min(end, len(values) - 1)], leaders, (end - start) / len(values)
                )
            )
            start = end
        return found

    def never_passed(self) -> list[str]:
        """Return the options that have the best simulated result at every value, whatever the band."""
        leading = leading_rivals(self._known_standing(), self.metric.higher_is_better, 0.0)
        return [name for name, leads in zip(self.results.columns, leading.T, strict=True) if leads.all()]

    def crossings(self) -> list[Change]:
        """Return where the best simulated result passes to another option, whatever the band."""
        changes = winner_changes(self.results, self.metric.higher_is_better, log=self.is_logarithmic)
        barred = pd.DataFrame(np.isnan(self._known_standing()), self.results.index, self.results.columns)
        return [each for each in changes if not barred[each.after].loc[each.at :].head(1).any()]
