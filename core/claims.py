"""Checks and claims, with verdicts computed from the run."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from hwbed.core.contest import is_tie


@dataclass(frozen=True)
class Claim:
    """A row of `claims.csv`. A check must hold; a claim is a paper's finding, and may fail."""

    kind: Literal["check", "claim"]
    statement: str
    expected: str
    measured: str
    verdict: Literal["holds", "fails", "inconclusive"]


def check(statement: str, expected: str, measured: str, *, holds: bool) -> Claim:
    return Claim("check", statement, expected, measured, "holds" if holds else "fails")


def claim(statement: str, expected: str, measured: str, *, holds: bool) -> Claim:
    """Return a claim that no seed can change."""
    return Claim("claim", statement, expected, measured, "holds" if holds else "fails")


def claim_gain(statement: str, gains: ArrayLike, band: float) -> Claim:
    """Judge "the first is faster" from its relative gains. One inside the error band is a tie."""
    return unless_tied(claim_above(statement, gains, 0), float(np.mean(np.asarray(gains))), band)


def unless_tied(judged: Claim, gain: float, band: float) -> Claim:
    """Make a claim inconclusive if the gain that it rests on is inside the error band."""
    if not is_tie(gain, band):
        return judged
    return replace(
        judged, measured=f"{judged.measured}; a tie within the {band:.1%} band", verdict="inconclusive"
    )


def unless_by_chance(judged: Claim, differences: ArrayLike) -> Claim:
    """Make a claim on paired counts inconclusive unless an exact sign test agrees, at 5%.

    Few seeds of small counts can agree by chance, and their t interval is then far too narrow.
    """
    from scipy.stats import binomtest

    values = np.asarray(differences, dtype=float)
    above, below = int((values > 0).sum()), int((values < 0).sum())
    measured = f"{judged.measured}; {above} pairs for and {below} against, of {len(values)}"
    settled = above + below > 0 and binomtest(above, above + below).pvalue < 0.05
    return replace(judged, measured=measured, verdict=judged.verdict if settled else "inconclusive")


def t_interval(samples: ArrayLike) -> tuple[float, float, float]:
    """Return the mean of two or more samples, and the ends of its 95% interval."""
    from scipy.special import stdtrit

    values = np.asarray(samples, dtype=float)
    mean = float(values.mean())
    margin = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1)) / math.sqrt(len(values))
    return mean, mean - margin, mean + margin


def median_interval(samples: ArrayLike) -> tuple[float, float, float]:
    """Return the median, and the samples that bound it with 95% confidence: under six, their range."""
    from scipy.stats import binom

    values = np.sort(np.asarray(samples, dtype=float))
    outside = max(int(binom.ppf(0.025, len(values), 0.5)) - 1, 0)
    return float(np.median(values)), float(values[outside]), float(values[-1 - outside])


def claim_above(
    statement: str, samples: ArrayLike, bound: float, style: str = "+.1%", *, over: str = "seeds"
) -> Claim:
    """Judge "the mean exceeds `bound`" from one sample per seed, by a 95% t interval.

    One sample has no interval, so it is inconclusive.
    """
    values = np.asarray(samples, dtype=float)
    mean = float(values.mean())
    expected = f"above {bound:{style}}"
    if len(values) < 2:
        return Claim("claim", statement, expected, f"{mean:{style}} (one seed)", "inconclusive")
    _, low, high = t_interval(values)
    measured = f"{mean:{style}} (95% interval {low:{style}} to {high:{style}}, {len(values)} {over})"
    if not np.ptp(values):
        measured = f"{mean:{style}} (the same with all {len(values)} {over})"
    if (values == bound).all():  # Arms that never differed were not told apart.
        return Claim("claim", statement, expected, measured, "inconclusive")
    if low > bound:
        return Claim("claim", statement, expected, measured, "holds")
    return Claim("claim", statement, expected, measured, "fails" if high <= bound else "inconclusive")


def claim_between(
    statement: str, expected: str, samples: ArrayLike, least: float, most: float, style: str
) -> Claim:
    """Judge a mean over seeds. It holds if its whole 95% t interval is in the range, and fails if none is."""
    values = np.asarray(samples, dtype=float)
    if len(values) < 2:
        return Claim("claim", statement, expected, f"{values.mean():{style}} (one seed)", "inconclusive")
    mean, low, high = t_interval(values)
    measured = f"{mean:{style}} (95% interval {low:{style}} to {high:{style}}, {len(values)} seeds)"
    if least <= low and high <= most:
        return Claim("claim", statement, expected, measured, "holds")
    apart = high < least or low > most
    return Claim("claim", statement, expected, measured, "fails" if apart else "inconclusive")
