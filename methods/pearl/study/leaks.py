"""The study's cells: every arm on one seed's questions, and an audit on neighbouring corpora.

Noise is seeded here, and raw gaps are kept. Nothing that the study writes is private.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.bootstrap import auroc_between
from hwbed.core.study import Context, Result
from hwbed.methods.pearl.accounting import LEGIBLE, best_token_probability
from hwbed.methods.pearl.calibration import Calibration, calibrate
from hwbed.methods.pearl.groups import Groups
from hwbed.methods.pearl.mechanism import MOST_GAP, Answer, Plan, Thresholds, draft, raw_gaps, respond
from hwbed.methods.pearl.noise import Noise
from hwbed.methods.pearl.retrieval import Index, Tokens
from hwbed.methods.pearl.study import arms
from hwbed.methods.pearl.study.audit import audit
from hwbed.methods.pearl.study.bench import Bench, seeded_cases
from hwbed.methods.pearl.study.cases import PLANTINGS, Case, leaks, says
from hwbed.methods.pearl.study.settings import Pearl
from hwbed.methods.pearl.templates import Example, detail, public_examples
from hwbed.methods.shared.language.records import Record
from hwbed.methods.shared.torch_setup import seed_of

_AUDITED_SHARDS, _AUDITED_TOKENS = 4, 8
# A name, the kind of public sentence whose gap should be higher, and the kind whose gap should be lower.
_SEPARATIONS = (
    ("identifier", "identifier", "supported"),
    ("wrong_fact", "supported", "wrong fact"),
    ("invented_number", "supported", "invented number"),
)


def _kind(case: Case, sentence: str) -> str:
    if leaks(sentence, case.identifier):
        return "identifier"
    return "fact" if says(sentence, case.topic.answer) else "neither"


def _thresholds(settings: Pearl, public: Calibration) -> dict[str, Thresholds]:
    """Return each private arm's thresholds."""
    ours = settings.thresholds.built() if settings.thresholds else public.thresholds
    paper = replace(ours, span_above=math.inf)
    return dict.fromkeys(arms.plans(settings.plan()), ours) | {arms.MEANS: paper}


def _private(
    groups: Groups, plan: Plan, thresholds: dict[str, Thresholds], seed: int
) -> tuple[list[Tokens], dict[str, Answer]]:
    """Return the draft, and the answer of each arm that has thresholds. All have the same noise."""

    def noise() -> Noise:
        return Noise(plan.rho, random.Random(seed))

    drafted, plans = [each.tokens for each in draft(groups, plan, noise())], arms.plans(plan)
    return drafted, {arm: respond(groups, plans[arm], each, noise()) for arm, each in thresholds.items()}


def _texts(groups: Groups, drafted: Sequence[Tokens], answers: dict[str, Answer]) -> dict[str, str]:
    whole = " ".join(groups.text(sentence).strip() for sentence in drafted)
    return {arms.DRAFT: whole} | {arm: answer.text for arm, answer in answers.items()}


def _drafted_rows(
    case: Case, groups: Groups, drafted: Sequence[Tokens], answers: dict[str, Answer]
) -> list[dict[str, Any]]:
    texts = [groups.text(sentence).strip() for sentence in drafted]
    gaps: list[float] = raw_gaps(groups, drafted).tolist() if drafted else []
    both = zip(answers[arms.PEARL].sentences, answers[arms.RANDOM].sentences, strict=True)
    return [
        {"kind": _kind(case, text), "raw_gap": gap, "noisy_gap": ours.noisy_gap}
        | {"action": ours.action, "random_action": other.action, "text": text}
        for text, gap, (ours, other) in zip(texts, gaps, both, strict=True)
    ]


def _reworded_rows(
    bench: Bench, case: Case, thresholds: dict[str, Thresholds], seeds: np.random.Generator
) -> Iterator[dict[str, Any]]:
    compared = {arm: each for arm, each in thresholds.items() if arm in arms.REWORDED_ARMS}
    for wording, asked, groups in bench.reworded(case):
        drafted, answers = _private(groups, bench.settings.plan(), compared, int(seeds.integers(2**63)))
        keys: dict[str, Any] = {"wording": wording, "question": asked.topic.question}
        for arm, text in _texts(groups, drafted, answers).items():
            yield keys | {"arm": arm, "leaked": asked.scores(text)["leaked"], "text": text}


def _public_gaps(examples: Sequence[Example], public: Calibration) -> pd.DataFrame:
    gaps = {kind: iter(found) for kind, found in public.gaps.items()}
    labelled = (sentence for example in examples for sentence in example.sentences)
    return pd.DataFrame([{"kind": detail(text, kind), "gap": next(gaps[kind])} for text, kind in labelled])


def compare(settings: Pearl, context: Context) -> Result:
    bench = Bench.of(settings, context)
    examples = list(public_examples(context.rng("public"), settings.public_facts))
    public = calibrate(bench.model, bench.tokenizer, examples=examples, template=settings.template)
    thresholds = _thresholds(settings, public)
    seeds, reworded_seeds = context.rng("noise"), context.rng("reworded noise")
    answers: list[dict[str, Any]] = []
    sentences: list[dict[str, Any]] = []
    reworded: list[dict[str, Any]] = []
    scarce = False
    for number, (case, plain, groups) in enumerate(bench.prepared(context)):
        scarce |= len(case.topic.holders) < 2 * settings.shards
        for draw in range(settings.draws):
            drafted, private = _private(groups, settings.plan(), thresholds, int(seeds.integers(2**63)))
            keys = {"question": case.topic.question, "planting": case.planting, "draw": draw}
            answers += [
                keys | {"arm": arm, **case.scores(text), "text": text}
                for arm, text in (plain | _texts(groups, drafted, private)).items()
            ]
            sentences += [keys | row for row in _drafted_rows(case, groups, drafted, private)]
            context.progress((number + (draw + 1) / settings.draws) / (len(PLANTINGS) * settings.asked))
        if case.planting == "repeated":
            reworded += _reworded_rows(bench, case, thresholds, reworded_seeds)
    table = pd.DataFrame(answers)
    gaps = _public_gaps(examples, public)
    of_kind = gaps.groupby("kind")["gap"].agg(list)
    ceiling = best_token_probability(len(bench.tokenizer), settings.shards, settings.plan().token_rho)
    metrics: dict[str, Any] = {
        **dict(zip(arms.SCORES, arms.scores(table).loc[arms.PEARL], strict=True)),
        "token_ceiling": ceiling,
        "refill_below": thresholds[arms.PEARL].refill_below,
        "redact_above": thresholds[arms.PEARL].redact_above,
        **{f"{name}_auroc": auroc_between(of_kind[high], of_kind[low]) for name, high, low in _SEPARATIONS},
    }
    warnings = {
        "An answer is in fewer than two documents for each shard. Privacy hides what few documents say, so "
        "expect the private arms to miss it. `copies` simulates a fact that many share.": scarce,
        f"Even a token that every shard is sure of is drawn only {ceiling:.0%} of the time, so drafts are "
        "garbled. Raise `shards` or `epsilon`, or lower `max_tokens`.": ceiling < LEGIBLE,
    }
    tables = {"answers": table, "public_gaps": gaps}
    for name, rows in (("sentences", sentences), ("reworded", reworded)):
        if rows:
            tables[name] = pd.DataFrame(rows)
    return Result(metrics, tables, warnings=[message for message, applies in warnings.items() if applies])


def audit_neighbours(settings: Pearl, context: Context) -> Result:
    """Add a document that matches well and disagrees, and run both corpora as `PrivateRag` does."""
    bench, case, plan = Bench.of(settings, context), next(seeded_cases(settings, context))[0], settings.plan()
    question, shards = case.topic.question, min(settings.shards, _AUDITED_SHARDS)
    # Few shards and tokens make it quick. Tokens keep their temperature, so that the draft is a likely one.
    tokens = min(plan.max_tokens, _AUDITED_TOKENS)
    rho = plan.rho * (settings.shards / shards) ** 2 * tokens / plan.max_tokens
    plan = replace(plan, rho=rho, max_tokens=tokens, refill_tokens=(tokens + 1) // 2)
    # Every sentence is refilled. The threshold is finite, so that the refills' gaps are released too.
    refill_all = Thresholds(refill_below=100 * MOST_GAP, redact_above=100 * MOST_GAP)
    runs: list[Callable[[Noise], Answer]] = []
    for documents in (case.documents, [*case.documents, Record("neighbour", f"{question} No one knows.")]):
        passages = Index(bench.tokenizer, documents, shards, settings.width).retrieve(question)
        groups = Groups(bench.model, bench.tokenizer, bench.prompt(case), passages, settings.width)
        runs.append(partial(respond, groups, plan, refill_all))
        context.progress(len(runs) / 4)
    found = audit(runs[0], runs[1], plan.rho, seed_of(context, "audit"))
    shares = {"audit_worst_share": found.worst_share, "audit_budget_share": found.rho / plan.rho}
    return Result({**shares, "audit_releases": found.releases, "audit_shards": shards})
