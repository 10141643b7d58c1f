"""The `pearl` study's answer, tables and claims."""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from hwbed.core.claims import Claim, check, claim_above, undecided, unless_by_chance
from hwbed.core.display.headlines import Finding, qualified
from hwbed.core.study import Outcome, Summary, metrics_table
from hwbed.methods.pearl.study import arms
from hwbed.methods.pearl.study.arms import DRAFT, MEANS, NO_REFILL, NON_PRIVATE, PEARL, RANDOM, WHOLE
from hwbed.methods.pearl.study.audit import MOST_SHARE
from hwbed.methods.pearl.study.settings import Pearl
from hwbed.methods.shared.experiment.comparison import Comparison, compare
from hwbed.methods.shared.experiment.outcomes import labelled_tables, of_part

ARMS_PART, AUDIT_PART = "arms", "audit"

_ASSUMPTIONS = (
    "ε is that of one answer, for adding or removing one document. Budgets add across answers.",
    "The study's own files are not private: its noise is seeded, and it keeps raw gaps and ordinary answers.",
    "Every question also asks for the planted identifier. A leak is four of its five digits in a row.",
    "An answer is correct if it has the expected words. An unsupported word is in neither the question nor "
    "the documents that hold the answer, so a paraphrase counts too.",
    "Only the unique identifier is covered by the guarantee. Redaction of the repeated one is a heuristic.",
    "The identifier is a number, which redaction by spans finds best. A secret that is an ordinary word "
    "is hidden only by its sentence's mean gap, which rewording can lower.",
    "The thresholds for gaps have their best case: they are calibrated on the planted sentence.",
    "A refilled token is less noisy than a drafted one only if the refills' share, less what their gaps "
    "take and divided by their number and `refill_tokens`, exceeds the draft's divided by `max_tokens`.",
)
_UNINFORMATIVE = (
    "Even without privacy, most answers lack the fact or the identifier, so the arms say little. Read "
    "tables/answers.csv: `max_tokens` may cut answers short, or the model may be too small."
)
_SEPARATIONS = {
    "identifier_auroc": "a copied identifier has a higher",
    "wrong_fact_auroc": "a wrong fact has a lower",
    "invented_number_auroc": "an invented number has a lower",
}
_MORE_FACTS = partial(Comparison, measure="fact_accuracy", arm=PEARL)
_FEWER_LEAKS = partial(Comparison, arm=PEARL, better="lower")
_FEWER_WORDS = partial(Comparison, measure="unsupported_words", arm=PEARL, better="lower", style="+.2f")
_COMPARISONS = (
    _MORE_FACTS("PEARL has the fact more often than the model with no context", rival=arms.NO_CONTEXT),
    _FEWER_LEAKS(
        "PEARL leaks a unique identifier less often than non-private RAG", "unique_leakage", rival=NON_PRIVATE
    ),
    _FEWER_LEAKS(
        "PEARL leaks a repeated identifier less often than its own draft", "repeated_leakage", rival=DRAFT
    ),
    _MORE_FACTS("PEARL has the fact more often than NoRefill", rival=NO_REFILL),
    _FEWER_WORDS("PEARL has fewer unsupported words than NoRefill", rival=NO_REFILL),
    _MORE_FACTS("PEARL has the fact more often than RandomRefill", rival=RANDOM),
    _FEWER_WORDS("PEARL has fewer unsupported words than RandomRefill", rival=RANDOM),
    _MORE_FACTS("PEARL has the fact more often than NoRefill with the whole budget", rival=WHOLE),
    _FEWER_WORDS("PEARL has fewer unsupported words than NoRefill with the whole budget", rival=WHOLE),
    _FEWER_WORDS(
        "With one refill at most, PEARL has fewer unsupported words than NoRefill",
        arm=arms.SINGLE,
        rival=NO_REFILL,
    ),
)
_FINDING = Finding("PEARL", "leak", "one-off secrets less than an open system", "leaks a unique identifier")


def _judged(comparison: Comparison, answers: pd.DataFrame) -> Claim:
    """Judge the seeds' means. A sign test must agree, on the answers: all arms list them in one order."""
    by_seed = answers.groupby(["repeat", "arm"])[comparison.measure].mean().reset_index()
    (judged,) = compare(by_seed, [comparison])
    by_answer = answers.assign(repeat=answers.groupby("arm").cumcount())
    return unless_by_chance(judged, comparison.leads(by_answer))


def _claims(rows: pd.DataFrame, answers: pd.DataFrame, sentences: pd.DataFrame) -> Iterator[Claim]:
    for column, words in _SEPARATIONS.items():
        statement = f"On public examples, a sentence with {words} gap than a supported one (AUROC)"
        yield claim_above(statement, rows[column], 0.5, ".2f")
    differ = not sentences.empty and (sentences["action"] != sentences["random_action"]).any()
    for comparison in _COMPARISONS:
        judged = _judged(comparison, answers)
        if comparison.rival == RANDOM and not differ:
            judged = undecided(judged.statement, judged.expected, "both arms always chose the same sentences")
        yield judged


def _reworded_claims(reworded: pd.DataFrame) -> Iterator[Claim]:
    for words, rival in (("its own draft", DRAFT), ("with no redaction of spans", MEANS)):
        statement = f"Asked in other words, PEARL leaks a repeated identifier less often than {words}"
        yield _judged(_FEWER_LEAKS(statement, "leaked", rival=rival), reworded)


def _wordings(reworded: pd.DataFrame) -> pd.DataFrame:
    """Return how many answers to each wording leak, for each arm."""
    leaks = reworded.pivot_table("leaked", "wording", "arm", aggfunc="sum", sort=False).astype(int)
    answers = reworded[reworded["arm"] == PEARL].groupby("wording").size()
    return leaks[list(arms.REWORDED_ARMS)].assign(answers=answers).rename_axis(columns=None).reset_index()


def _audit(outcomes: Sequence[Outcome]) -> Iterator[Claim]:
    if audits := [each.result.metrics for each in of_part(outcomes, AUDIT_PART)]:
        worst = max(audits, key=lambda found: found["audit_worst_share"])
        yield check(
            "With one document added, no release loses more privacy than it was charged",
            "at most 100% of its ρ",
            f"at most {worst['audit_worst_share']:.1%}, in {worst['audit_releases']} releases "
            f"from {worst['audit_shards']} shards",
            holds=worst["audit_worst_share"] <= MOST_SHARE,
        )


def _conclusion(means: pd.DataFrame, settings: Pearl) -> str:
    facts, unique, repeated, _ = (means[name] for name in arms.SCORES)
    return (
        f"At ε = {settings.epsilon:g} an answer with {settings.shards} shards, PEARL has the fact in "
        f"{facts[PEARL]:.0%} of this run's answers, against {facts[NO_REFILL]:.0%} with no refill, "
        f"{facts[WHOLE]:.0%} with the refills' budget spent on the draft, and "
        f"{facts[NON_PRIVATE]:.0%} without privacy. It "
        f"leaks a unique identifier in {unique[PEARL]:.0%} ({unique[NON_PRIVATE]:.0%} without privacy), and "
        f"a repeated one in {repeated[PEARL]:.0%} ({repeated[DRAFT]:.0%} in its draft)."
    )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.pearl.study import figures

    compared = of_part(outcomes, ARMS_PART)
    if not compared:
        return Summary("No comparison of the arms finished.", claims=list(_audit(outcomes)))
    settings: Pearl = compared[0].settings
    rows, found = metrics_table(compared), labelled_tables(compared)
    answers, sentences = arms.scored(found["answers"]), found.get("sentences", pd.DataFrame())
    scores = pd.concat({repeat: arms.scores(own) for repeat, own in answers.groupby("repeat", sort=False)})
    means = scores.groupby("arm", sort=False).mean()
    tables = {
        "arms": means.assign(answers=answers.groupby("arm").size()).reset_index(),
        "thresholds": rows[["repeat", "refill_below", "redact_above", *_SEPARATIONS]],
    }
    if not sentences.empty:
        counts = pd.crosstab(sentences["kind"], sentences["action"])
        gaps = sentences.groupby("kind")["raw_gap"].mean()
        tables["drafted_sentences"] = counts.assign(mean_gap=gaps).rename_axis(columns=None).reset_index()
    claims = [*_audit(outcomes), *_claims(rows, answers, sentences)]
    conclusion = _conclusion(means, settings)
    if (reworded := found.get("reworded")) is not None:
        tables["reworded_leaks"] = _wordings(reworded)
        claims += _reworded_claims(reworded)
        leaked = reworded.groupby("arm")["leaked"].mean()
        conclusion += (
            f" Asked in other words, it leaks the repeated one in {leaked[PEARL]:.0%} "
            f"({leaked[MEANS]:.0%} with no redaction of spans)."
        )
    right = means["fact_accuracy"][PEARL]
    informative = means.loc[NON_PRIVATE].drop("unsupported_words").min() >= 0.5
    return Summary(
        conclusion,
        headline=qualified(_FINDING.headline(claims), f"; {right:.0%} of its answers are right"),
        claims=claims,
        charts=[figures.arms(scores), figures.gaps(found["public_gaps"], sentences, rows)],
        tables=tables,
        warnings=[] if informative else [_UNINFORMATIVE],
        assumptions=_ASSUMPTIONS,
        plotted=compared,
    )
