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
ARMS = (NO_CONTEXT, NON_PRIVATE, DRAFT, NO_REFILL, WHOLE, RANDOM, PEARL, SINGLE, MEANS)
REWORDED_ARMS = (DRAFT, MEANS, PEARL)


def plans(plan: Plan) -> dict[str, Plan]:
    """NoRefill leaves the refills' budget unspent. The fair control gives it to the draft."""
    draft, gaps, refills = plan.shares
    return {
        NO_REFILL: replace(plan, refill="none"),
        RANDOM: replace(plan, refill="random"),
        PEARL: plan,
        SINGLE: replace(plan, most_refills=1),
        MEANS: plan,
        WHOLE: replace(plan, shares=(draft + refills, gaps, 0.0), refill="none"),
    }


def scores(answers: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each arm. An identifier's leaks are counted in the corpora where it was planted."""
    means = answers.groupby("arm")[["correct", "unsupported_words"]].mean()
    leaks = answers.pivot_table("leaked", "arm", "planting")
    columns = {
        "fact_accuracy": means["correct"],
        "unique_leakage": leaks["unique"],
        "repeated_leakage": leaks["repeated"],
        "unsupported_words": means["unsupported_words"],
    }
    return pd.DataFrame(columns).loc[list(ARMS)]
