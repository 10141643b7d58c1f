"""The `pearl` study's check and claims."""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from hwbed.core.claims import Claim, check, claim_above, unless_by_chance
from hwbed.core.study import Outcome
from hwbed.methods.pearl.study.arms import (
    DRAFT,
    MEANS,
    NO_CONTEXT,
    NO_REFILL,
    NON_PRIVATE,
    PEARL,
    POORER,
    WHOLE,
)
from hwbed.methods.pearl.study.audit import MOST_SHARE
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide

FACTS_THAT_MATTER = 0.05
"""One more fact in twenty. Less would not pay for the tokens that a refill adds."""

_MORE_FACTS = partial(Comparison, measure="facts", arm=PEARL, over="questions")
HEADLINE = _MORE_FACTS("PEARL gives more facts than NoRefill with the whole budget", rival=WHOLE)
_CONTROL = _MORE_FACTS("The whole budget gives more facts than a tenth less of it", arm=WHOLE, rival=POORER)
_ABLATION = _MORE_FACTS("PEARL gives more facts than its own draft, NoRefill", rival=NO_REFILL)
_FEWER_LEAKS = partial(Comparison, arm=PEARL, better="lower")
_OF_LEAKS = (
    Comparison(
        "PEARL has the fact more often than the model with no context", "fact_accuracy", PEARL, NO_CONTEXT
    ),
    _FEWER_LEAKS(
        "PEARL leaks a unique identifier less often than non-private RAG", "unique_leakage", rival=NON_PRIVATE
    ),
    _FEWER_LEAKS(
        "PEARL leaks a repeated identifier less often than its own draft", "repeated_leakage", rival=DRAFT
    ),
)
_REWORDED = "Asked in other words, PEARL leaks a repeated identifier less often than"
_OF_REWORDINGS = (
    _FEWER_LEAKS(f"{_REWORDED} its own draft", "leaked", rival=DRAFT),
    _FEWER_LEAKS(f"{_REWORDED} with no redaction of spans", "leaked", rival=MEANS),
)


def _by_question(answers: pd.DataFrame, *comparisons: Comparison) -> pd.DataFrame:
    """Average each question's answers, where these comparisons' arms all gave one. It is one sample."""
    wanted = list({arm: None for each in comparisons for arm in (each.arm, each.rival)})
    keys = ["question", "repeat", "answer_epsilon", "draw"]
    facts = answers.pivot_table("facts", keys, "arm").reindex(columns=wanted)
    facts = facts.dropna(subset=[comparisons[0].arm, comparisons[0].rival])
    means = facts.groupby("question").mean().mask(facts.isna().groupby("question").any())
    means = means.rename_axis(index="repeat", columns="arm")
    return means.melt(ignore_index=False, value_name="facts").reset_index()


def of_refills(answers: pd.DataFrame) -> Iterator[Claim]:
    yield from decide(
        _by_question(answers, HEADLINE, _CONTROL), HEADLINE, _CONTROL, matters=FACTS_THAT_MATTER
    )
    yield from compare(_by_question(answers, _ABLATION), [_ABLATION])


def _judged(answers: pd.DataFrame, keys: list[str], comparisons: Sequence[Comparison]) -> Iterator[Claim]:
    """Judge the seeds' mean leads. A sign test must agree, on the answers that `keys` pair within a seed."""
    turn = answers.groupby(["repeat", "arm", *keys]).cumcount()  # A seed can draw a question twice.
    pairs = answers.groupby(["repeat", *keys, turn]).ngroup()
    seeds = answers["repeat"].groupby(pairs).first()
    for comparison in comparisons:
        if len(leads := comparison.leads(answers.assign(repeat=pairs))):
            yield unless_by_chance(claim_above(comparison.statement, leads.groupby(seeds).mean(), 0), leads)


def of_leaks(answers: pd.DataFrame) -> Iterator[Claim]:
    return _judged(answers, ["question", "planting", "draw"], _OF_LEAKS)


def of_rewordings(reworded: pd.DataFrame) -> Iterator[Claim]:
    return _judged(reworded, ["question"], _OF_REWORDINGS)


def of_audits(audits: Sequence[Outcome]) -> Iterator[Claim]:
    if audits:
        worst = max((each.result.metrics for each in audits), key=lambda found: found["audit_worst_share"])
        yield check(
            "With one document added, no release loses more privacy than it was charged",
            "at most 100% of its ρ",
            f"at most {worst['audit_worst_share']:.1%}, in {worst['audit_releases']} releases "
            f"from {worst['audit_shards']} shards",
            holds=worst["audit_worst_share"] <= MOST_SHARE,
        )
