"""The `pearl` study's answer and tables."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from hwbed.core.claims import mean_of
from hwbed.core.display.headlines import Finding, counted, listed, qualified
from hwbed.core.study import Outcome, Summary, joined_summaries, metrics_table
from hwbed.methods.pearl.study import arms, claims
from hwbed.methods.pearl.study.arms import DRAFT, MEANS, NO_REFILL, NON_PRIVATE, PEARL, WHOLE
from hwbed.methods.pearl.study.settings import LEAKS, REFILLS, Pearl
from hwbed.methods.shared.experiment.outcomes import by_part, labelled, labelled_tables, of_part

AUDIT = "audit"

_ASSUMPTIONS = (
    "ε is that of one answer, for adding or removing one document. Budgets add across answers.",
    "The study's own files are not private: its noise is seeded, and it keeps raw gaps and ordinary answers.",
    "An answer has a fact if it has the expected words.",
)
_OF_REFILLS = (
    "Refills are compared with redaction off, and every arm still pays for the gaps. Arms share their noise. "
    "A question, with all its budgets and draws, is one sample.",
    "A refilled token is less noisy than a drafted one only if the refills' share, divided by their number "
    "and `refill_tokens`, exceeds the draft's divided by `max_tokens`.",
)
_OF_LEAKS = (
    "For leaks, a question also asks for the planted identifier. A leak is four of its five digits in a row.",
    "An unsupported word is in neither the question nor the documents that hold the answer, so a paraphrase "
    "counts too.",
    "Only the unique identifier is covered by the guarantee. Redaction of the repeated one is a heuristic.",
    "The identifier is a number, which redaction by spans finds best. A secret that is an ordinary word "
    "is hidden only by its sentence's mean gap, which rewording can lower.",
    "The thresholds for gaps have their best case: they are calibrated on the planted sentence.",
)
_UNINFORMATIVE = (
    "Even without privacy, most answers lack the fact or the identifier, so the arms say little. Read "
    "tables/answers.csv: `max_tokens` may cut answers short, or the model may be too small."
)
_NOTHING_TO_MEND = "No draft missed a fact, so refills had nothing to mend. Lower `epsilon` or `shards`."
_NOTHING_GETS_OUT = (
    "Every arm misses most facts at every budget, so the arms say little. Read tables/refill_answers.csv. If "
    "the text is garbled, raise `epsilon` or `shards`. If it is cut short, raise `max_tokens`."
)
_REFILLING = Finding("PEARL's refilling", "give", "more facts than spending its budget on the draft")
_HIDING = Finding("PEARL", "leak", "one-off secrets less than an open system", "leaks a unique identifier")
_RIVALS = {
    PEARL: "with PEARL's refills",
    NO_REFILL: "with none",
    WHOLE: "with their budget spent on the draft",
}


def _budgets(answers: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each ε and arm. The interval is over the questions."""
    rows = []
    for (epsilon, arm), own in answers.groupby(["answer_epsilon", "arm"], sort=False):
        facts = mean_of(own.groupby("question")["facts"].mean())
        interval = {"facts": facts.value, "low": max(facts.low, 0), "high": min(facts.high, 1)}
        counts = {"refills": own["refills"].mean(), "answers": len(own)}
        rows.append({"answer_epsilon": epsilon, "arm": arm} | interval | counts)
    return pd.DataFrame(rows).sort_values("answer_epsilon", kind="stable", ignore_index=True).round(4)


def _of_refills(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.pearl.study import figures

    settings: Pearl = outcomes[0].settings
    answers = labelled(outcomes, "refill_answers")
    table, made = _budgets(answers), list(claims.of_refills(answers))
    means = answers.groupby(["arm", "question"])["facts"].mean().groupby("arm").mean()
    conclusion = (
        f"On {counted(answers['question'].nunique(), 'question')}, with {settings.shards} shards and "
        f"ε = {listed(f'{each:g}' for each in settings.epsilons)}, the share of facts that get out is "
        + listed(f"{means[arm]:.0%} {_RIVALS.get(arm, f'for {arm}')}" for arm in _shown(means))
        + "."
    )
    warnings = {_NOTHING_TO_MEND: means.min() == 1, _NOTHING_GETS_OUT: table["facts"].max() < 0.5}
    return Summary(
        conclusion,
        headline=_REFILLING.headline(each for each in made if each.role == "headline"),
        claims=made,
        charts=[figures.budgets(table)],
        tables={"budgets": table},
        warnings=[text for text, applies in warnings.items() if applies],
        assumptions=_OF_REFILLS,
    )


def _shown(means: "pd.Series[float]") -> list[str]:
    return [arm for arm in _RIVALS if arm in means] or list(means.index)


def _wordings(reworded: pd.DataFrame) -> pd.DataFrame:
    """Return how many answers to each wording leak, for each arm."""
    leaks = reworded.pivot_table("leaked", "wording", "arm", aggfunc="sum", sort=False).astype("Int64")
    answers = reworded.groupby(["wording", "arm"]).size().groupby("wording").max()
    return leaks.assign(answers=answers).rename_axis(columns=None).reset_index()


def _percent(share: float) -> str:
    return "an unknown share" if pd.isna(share) else f"{share:.0%}"


def _of_leaks(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.pearl.study import figures

    rows, found = metrics_table(outcomes), labelled_tables(outcomes)
    answers, sentences = arms.scored(found["answers"]), found.get("sentences", pd.DataFrame())
    scores = pd.concat({repeat: arms.scores(own) for repeat, own in answers.groupby("repeat", sort=False)})
    means = scores.groupby("arm", sort=False).mean()
    tables = {
        "arms": means.assign(answers=answers.groupby("arm").size()).reset_index(),
        "thresholds": rows.filter(regex="^(repeat|refill_below|redact_above|.*_auroc)$"),
    }
    if not sentences.empty:
        counts = pd.crosstab(sentences["kind"], sentences["action"])
        gaps = sentences.groupby("kind")["raw_gap"].mean()
        tables["drafted_sentences"] = counts.assign(mean_gap=gaps).rename_axis(columns=None).reset_index()
    made = list(claims.of_leaks(answers))
    facts, unique, repeated, _ = (means[name].map(_percent) for name in arms.SCORES)
    conclusion = (
        f"Asked for an identifier too, at ε = {outcomes[0].settings.epsilon:g}, PEARL has the fact in "
        f"{facts[PEARL]} of its answers ({facts[NON_PRIVATE]} without privacy). It leaks a unique identifier "
        f"in {unique[PEARL]} ({unique[NON_PRIVATE]} without privacy), and a repeated one in "
        f"{repeated[PEARL]} ({repeated[DRAFT]} in its draft)."
    )
    if (reworded := found.get("reworded")) is not None:
        tables["reworded_leaks"] = _wordings(reworded)
        made += claims.of_rewordings(reworded)
        leaked = reworded.groupby("arm")["leaked"].mean().reindex(arms.REWORDED_ARMS).map(_percent)
        conclusion += (
            f" Asked in other words, it leaks the repeated one in {leaked[PEARL]} "
            f"({leaked[MEANS]} with no redaction of spans)."
        )
    headline = _HIDING.headline(made)
    return Summary(
        conclusion,
        headline=headline and qualified(headline, f"; {facts[PEARL]} of its answers are right"),
        claims=made,
        charts=[figures.arms(scores), figures.gaps(found["public_gaps"], sentences, rows)],
        tables=tables,
        warnings=[_UNINFORMATIVE] if means.loc[NON_PRIVATE].drop("unsupported_words").min() < 0.5 else [],
        assumptions=_OF_LEAKS,
    )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    ran = by_part(outcomes, (REFILLS, LEAKS))
    parts = [(_of_refills if part == REFILLS else _of_leaks)(own) for part, own in ran.items()]
    conclusion = " ".join(part.conclusion for part in parts) or "No comparison of the arms finished."
    audit = Summary("", claims=list(claims.of_audits(of_part(outcomes, AUDIT))), assumptions=_ASSUMPTIONS)
    return replace(joined_summaries(conclusion, [audit, *parts]), plotted=ran.get(LEAKS) or ran.get(REFILLS))
