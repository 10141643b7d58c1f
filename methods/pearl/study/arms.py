"""The ways of answering that the study compares, and their scores."""

from dataclasses import replace

import pandas as pd

from hwbed.methods.pearl.mechanism import Plan

NO_CONTEXT = "no context"
NON_PRIVATE = "non-private"
DRAFT = "draft alone"
NO_REFILL = "NoRefill"
WHOLE = "NoRefill, whole budget"
RANDOM = "RandomRefill"
PEARL = "PEARL"
SINGLE = "PEARL, one refill"
MEANS = "PEARL, no spans"
"""The paper's redaction alone, by a sentence's mean gap."""
POORER = "NoRefill, a tenth less"
"""The control: `WHOLE` with less of a budget, which is known to garble more tokens."""
_POORER_SHARE = 0.9
REFILL_ARMS = (WHOLE, POORER, PEARL, NO_REFILL)
LEAK_ARMS = (NO_CONTEXT, NON_PRIVATE, DRAFT, NO_REFILL, WHOLE, RANDOM, PEARL, SINGLE, MEANS)
REWORDED_ARMS = (DRAFT, MEANS, PEARL)
SCORES = ("fact_accuracy", "unique_leakage", "repeated_leakage", "unsupported_words")


def plans(plan: Plan) -> dict[str, Plan]:
    """NoRefill leaves the refills' budget unspent. The fair rival gives it to the draft."""
    draft, gaps, refills = plan.shares
    whole = replace(plan, shares=(draft + refills, gaps, 0.0), refill="none")
    return {
        NO_REFILL: replace(plan, refill="none"),
        RANDOM: replace(plan, refill="random"),
        PEARL: plan,
        SINGLE: replace(plan, most_refills=1),
        MEANS: plan,
        WHOLE: whole,
        POORER: replace(whole, rho=_POORER_SHARE * plan.rho),
    }


def scored(answers: pd.DataFrame) -> pd.DataFrame:
    """Add each answer's `SCORES`. An identifier's leaks are counted in the corpora where it was planted."""
    leaked, planting = answers["leaked"].astype(float), answers["planting"]
    leaks = {f"{kind}_leakage": leaked.where(planting == kind) for kind in ("unique", "repeated")}
    return answers.assign(fact_accuracy=answers["correct"], **leaks).astype(dict.fromkeys(SCORES, float))


def scores(answers: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each arm, with its mean scores. Those of an arm that failed are NaN."""
    return scored(answers).groupby("arm")[list(SCORES)].mean().reindex(pd.Index(LEAK_ARMS, name="arm"))
