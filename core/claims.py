"""Checks and claims, and the one judge that gives every verdict on a random result."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hwbed.core.winners import is_tie

Verdict = Literal["holds", "fails", "inconclusive"]
Role = Literal["headline", "control", "detail"]

TOO_SMALL = "a real gain, but too small to matter"
"""What a failed headline adds to its measurement, if its interval does show a gain."""
FEWEST_FOR_MEAN = 3
"""Two samples give a t interval, but one that rests on a single difference."""
FEWEST_FOR_MEDIAN = 6
"""The range of five samples misses their median more than 5% of the time."""
FEWEST_FOR_BOOTSTRAP = 10


@dataclass(frozen=True)
class Claim:
    """A row of `claims.csv`. A check must hold; a claim is a paper's finding, and may fail."""

    kind: Literal["check", "claim"]
    statement: str
    expected: str
    measured: str
    verdict: Verdict
    role: Role = "detail"
    """A paper's one main finding, a known effect that the same experiment must detect, or anything else."""


class Evidence(NamedTuple):
    """A statistic of random samples, with its 95% interval. The ends are NaN if the samples are too few."""

    value: float
    low: float
    high: float
    samples: int
    over: str = "seeds"
    """What the samples are, in the plural."""

    def text(self, style: str) -> str:
        if not self.samples:
            return f"no {self.over}"
        value = f"{self.value:{style}}"
        if not math.isfinite(self.value):
            return f"{value} (undefined on these {self.over})"
        if math.isnan(self.low) or math.isnan(self.high):
            return f"{value} (too few {self.over} for an interval: {self.samples:,})"
        if self.low == self.high:
            return f"{value} (the same with all {self.samples:,} {self.over})"
        interval = f"{self.low:{style}} to {self.high:{style}}"
        return f"{value} (95% interval {interval}, {self.samples:,} {self.over})"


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


def mean_of(samples: ArrayLike, over: str = "seeds") -> Evidence:
    """Return the mean of independent samples, with Student's t interval."""
    values = np.asarray(samples, dtype=float)
    if not len(values) or not np.isfinite(values).all():
        return Evidence(math.nan, math.nan, math.nan, len(values), over)
    if len(values) < FEWEST_FOR_MEAN:
        return Evidence(float(values.mean()), math.nan, math.nan, len(values), over)
    if not np.ptp(values):
        return Evidence(float(values[0]), float(values[0]), float(values[0]), len(values), over)
    return Evidence(*t_interval(values), len(values), over)


def median_of(samples: ArrayLike, over: str = "seeds") -> Evidence:
    """Return the median of independent samples, with the interval of their order statistics."""
    values = np.asarray(samples, dtype=float)
    if not len(values) or np.isnan(values).any():
        return Evidence(math.nan, math.nan, math.nan, len(values), over)
    if len(values) < FEWEST_FOR_MEDIAN:
        return Evidence(float(np.median(values)), math.nan, math.nan, len(values), over)
    return Evidence(*median_interval(values), len(values), over)


def share_of(successes: ArrayLike, over: str = "seeds") -> Evidence:
    """Return the share of independent trials that succeeded, with the exact (Clopper-Pearson) interval."""
    from scipy.stats import binomtest

    values = np.asarray(successes, dtype=bool)
    if not len(values):
        return Evidence(math.nan, math.nan, math.nan, 0, over)
    low, high = binomtest(int(values.sum()), len(values)).proportion_ci()
    return Evidence(float(values.mean()), float(low), float(high), len(values), over)


def bootstrapped(value: float, low: float, high: float, samples: int, over: str) -> Evidence:
    """Return a bootstrap's interval as evidence. On few samples it is far too narrow, and is dropped."""
    if samples < FEWEST_FOR_BOOTSTRAP:
        return Evidence(value, math.nan, math.nan, samples, over)
    return Evidence(value, low, high, samples, over)


def judge(
    statement: str,
    evidence: Evidence,
    style: str,
    *,
    above: float = -math.inf,
    below: float = math.inf,
    expected: str = "",
) -> Claim:
    """Judge that a statistic is above one bound, below another, or between them.

    The claim holds if its whole interval is in that range, and fails if none of it is. It is inconclusive
    if the interval crosses a bound, if there is no interval, or if every sample equals a bound, as when
    two arms never differed.
    """
    verdict: Verdict = "inconclusive"
    if above < evidence.low and evidence.high < below:
        verdict = "holds"
    elif evidence.low == evidence.high and evidence.low in (above, below):
        verdict = "inconclusive"
    elif evidence.high <= above or evidence.low >= below:
        verdict = "fails"
    sides = {"above": above, "below": below}
    bounds = " and ".join(f"{side} {bound:{style}}" for side, bound in sides.items() if math.isfinite(bound))
    return Claim("claim", statement, expected or bounds, evidence.text(style), verdict)


def control_claim(statement: str, gain: Evidence, style: str) -> Claim:
    """Judge whether the experiment detects a known gain, of about the size that its headline looks for."""
    return replace(judge(statement, gain, style, above=0), role="control")


def samples_to_decide(gain: Evidence, matters: float) -> int:
    """Return how many samples make the interval too narrow to hold both no gain and one that matters."""
    return max(math.ceil(gain.samples * ((gain.high - gain.low) / matters) ** 2), gain.samples + 1)


def headline_claim(statement: str, gain: Evidence, style: str, *, matters: float, control: Claim) -> Claim:
    """Judge a paper's main finding. `matters` is the smallest gain that would matter to a user.

    It fails if the interval rules that gain out, even where a smaller one is real. Otherwise it holds if the
    interval shows a gain. Whatever the interval, it is inconclusive unless `control` holds.
    """
    if not matters > 0:
        raise ValueError(f"the smallest gain that matters must be above 0; got {matters}")
    shows_gain = gain.low > 0
    never_differed = gain.low == gain.high == 0
    verdict: Verdict = "inconclusive"
    measured = gain.text(style)
    if control.verdict != "holds":
        measured += "; the control was not detected, so this run cannot tell"
    elif gain.high < matters and not never_differed:
        verdict = "fails"
        if shows_gain:
            measured += f"; {TOO_SMALL}"
    elif shows_gain:
        verdict = "holds"
    elif 0 < gain.high - gain.low < math.inf:
        measured += f"; about {samples_to_decide(gain, matters):,} {gain.over} would decide it"
    expected = f"a gain; the smallest that matters is {matters:{style}}"
    return Claim("claim", statement, expected, measured, verdict, "headline")


def all_of(statement: str, *parts: Claim) -> Claim:
    """Join judged claims into one, which holds if all of them do, and fails if any does."""
    verdicts = {part.verdict for part in parts}
    verdict: Verdict = "holds"
    if "fails" in verdicts:
        verdict = "fails"
    elif "inconclusive" in verdicts:
        verdict = "inconclusive"
    expected = "; ".join(part.expected for part in parts)
    return Claim("claim", statement, expected, "; ".join(part.measured for part in parts), verdict)


def check(statement: str, expected: str, measured: str, *, holds: bool) -> Claim:
    return Claim("check", statement, expected, measured, "holds" if holds else "fails")


def claim(statement: str, expected: str, measured: str, *, holds: bool) -> Claim:
    """Return a claim that no seed can change. Any other goes to `judge`."""
    return Claim("claim", statement, expected, measured, "holds" if holds else "fails")


def undecided(statement: str, expected: str, why: str) -> Claim:
    """Return a claim that this run could not put to the test."""
    return Claim("claim", statement, expected, why, "inconclusive")


def claim_above(
    statement: str, samples: ArrayLike, bound: float, style: str = "+.1%", *, over: str = "seeds"
) -> Claim:
    """Judge "the mean exceeds `bound`" from one sample for each seed."""
    return judge(statement, mean_of(samples, over), style, above=bound)


def claim_between(
    statement: str, expected: str, samples: ArrayLike, least: float, most: float, style: str
) -> Claim:
    """Judge "the mean is in this range" from one sample for each seed."""
    return judge(statement, mean_of(samples), style, above=least, below=most, expected=expected)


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
