"""The `ksos-conformal` study's checks and claims. `runs` has a row for each repeat and arm of one problem."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from hwbed.core.claims import Claim, check, claim_above, claim_between, control_claim, headline_claim, mean_of
from hwbed.methods.ksos.study import arms
from hwbed.methods.shared.experiment.comparison import paired

_GAP = 1e-5
_SMALL_GAP = f"a relative duality gap under {_GAP:g}"
_COVERAGE_BAND = 0.01
MATTERS = 0.05
"""The smallest gain that matters, as a share of the rival's interval score."""


def of_optima(optima: pd.DataFrame) -> Claim:
    error, gap = (optima["primal"] / optima["optimum"] - 1).abs().max(), optima["gap"].max()
    statement = f"The solver reaches {len(optima)} known optima"
    measured = f"error {error:.1e}, gap {gap:.1e}, constraint violation {optima['violation'].max():.1e}"
    holds = bool(error < _GAP and gap < _GAP)
    return check(statement, f"a relative error and {_SMALL_GAP}", measured, holds=holds)


def of_large(fit: Mapping[str, Any]) -> Claim:
    statement = f"kSoS is tuned and fitted on {fit['rows']:,} rows"
    measured = f"{fit['gap']:.1e} after {fit['iterations']} steps; {fit['seconds']:.0f} s in all"
    return check(statement, _SMALL_GAP, measured, holds=fit["gap"] < _GAP)


def of_fits(fits: pd.DataFrame) -> Claim:
    gap, violation, steps = fits[["gap", "violation", "iterations"]].max(skipna=False)
    worst = f"at most {gap:.1e}, with a violation of {violation:.1e} and {steps:.0f} steps"
    measured = f"{worst}, in {len(fits)} fits"
    return check("Every kSoS fit converges", _SMALL_GAP, measured, holds=bool(gap < _GAP))


def of_coverage(problem: str, runs: pd.DataFrame, alpha: float) -> Claim:
    coverage = runs.loc[runs["arm"] == arms.KSOS, "coverage"]
    statement = f"{problem}: kSoS's mean coverage is within {_COVERAGE_BAND:g} of nominal"
    least, most = 1 - alpha - _COVERAGE_BAND, 1 - alpha + _COVERAGE_BAND
    return claim_between(statement, f"{least:.3f} to {most:.3f}", coverage, least, most, ".4f")


def gains(runs: pd.DataFrame, rival: str, arm: str = arms.KSOS) -> "pd.Series[float]":
    """Return the arm's lead in interval score in each repeat with both, as a share of the rival's mean."""
    scores = paired(runs, "interval_score", arm, rival).dropna()
    leads: pd.Series[float] = scores[rival] - scores[arm]
    return leads / float(scores[rival].mean())


def statement(problem: str, rival: str) -> str:
    return f"{problem}: kSoS has a better interval score than {rival}"


def against(problem: str, runs: pd.DataFrame, rival: str) -> Claim:
    return claim_above(statement(problem, rival), gains(runs, rival), 0)


def of_headline(problem: str, runs: pd.DataFrame, control_rows: float) -> list[Claim]:
    known = (
        f"{problem}: symmetric kSoS scores better with all training rows than with {control_rows:.0%} of them"
    )
    control = control_claim(known, mean_of(gains(runs, arms.CONTROL, arms.SYMMETRIC)), "+.1%")
    gain, main = mean_of(gains(runs, arms.SYMMETRIC)), statement(problem, arms.SYMMETRIC)
    return [headline_claim(main, gain, "+.1%", matters=MATTERS, control=control), control]
