"""The `ksos-conformal` study's checks and claims. `runs` has a row for each repeat and arm of one problem."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from hwbed.core.claims import Claim, check, claim_above, claim_between, judge, share_of
from hwbed.methods.ksos.study import arms
from hwbed.methods.shared.experiment.comparison import paired

_GAP = 1e-5
_SMALL_GAP = f"a relative duality gap under {_GAP:g}"
_COVERAGE_BAND = 0.01
_STATEMENTS = {
    "width": "is narrower than",
    "worst_group_coverage": "covers its worst group better than",
    "interval_score": "has a better interval score than",
}
CRITERIA = {arms.KSOS: "The interval score (ours)", arms.HSIC: "HSIC"}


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


def against(problem: str, runs: pd.DataFrame, measure: str, rival: str) -> Claim:
    """Judge kSoS's lead in each repeat: in coverage, or else as a share of the rival's mean."""
    own, other = paired(runs, measure, arms.KSOS, rival).to_numpy().T
    gains = own - other if measure == "worst_group_coverage" else (other - own) / other.mean()
    return claim_above(f"{problem}: kSoS {_STATEMENTS[measure]} {rival}", gains, 0)


def of_rivals(problem: str, runs: pd.DataFrame) -> Iterator[Claim]:
    for rival in (arms.CONSTANT, arms.SHIFTED, arms.FOREST):
        for measure in _STATEMENTS:
            yield against(problem, runs, measure, rival)
    for rival in (arms.VARYING_GP, arms.SYMMETRIC, arms.HSIC):
        yield against(problem, runs, "interval_score", rival)


def of_choices(noise: str, fits: pd.DataFrame) -> Iterator[Claim]:
    shape = "symmetric" if noise == "symmetric" else "asymmetric"
    for arm, criterion in CRITERIA.items():
        right = (fits.loc[fits["arm"] == arm, "penalty"] == math.inf) == (noise == "symmetric")
        statement = f"{criterion} chooses {shape} bands on {noise} noise"
        yield judge(statement, share_of(right), ".0%", above=0.5)
