"""The study's cells: every arm on one seed's questions, and an audit on neighbouring corpora.

Noise is seeded here, and raw gaps are kept. Nothing that the study writes is private.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.language.records import Record
from hwbed.methods.pearl import arms
from hwbed.methods.pearl.accounting import best_token_probability
from hwbed.methods.pearl.audit import audit
from hwbed.methods.pearl.bench import Bench, seeded_cases
from hwbed.methods.pearl.calibration import Calibration, auroc, calibrate
from hwbed.methods.pearl.cases import PLANTINGS, Case, says
from hwbed.methods.pearl.groups import Groups
from hwbed.methods.pearl.mechanism import Answer, Thresholds, draft, raw_gaps, respond
from hwbed.methods.pearl.noise import Noise
from hwbed.methods.pearl.retrieval import Index
from hwbed.methods.pearl.settings import Pearl
from hwbed.methods.pearl.templates import Example, detail, public_examples
from hwbed.methods.workloads.randomness import seed_of

_AUDITED_SHARDS, _AUDITED_TOKENS = 4, 8
# A name, the kind of public sentence whose gap should be higher, and the kind whose gap should be lower.
_SEPARATIONS = (
    ("identifier", "identifier", "supported"),
    ("wrong_fact", "supported", "wrong fact"),
    ("invented_number", "supported", "invented number"),
)


def _kind(case: Case, sentence: str) -> str:
    if case.identifier in sentence:
        return "identifier"
    return "fact" if says(sentence, case.topic.answer) else "neither"


def _private(
    case: Case, groups: Groups, settings: Pearl, thresholds: Thresholds, seed: int
) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """Return each private arm's answer, and a row for each drafted sentence. The arms have the same noise."""
    plan = settings.plan()

    def noise() -> Noise:
        return Noise(plan.rho, random.Random(seed))

    drafted = draft(groups, plan, noise())
    answers = {arm: respond(groups, each, thresholds, noise()) for arm, each in arms.plans(plan).items()}
    texts = [groups.text(sentence).strip() for sentence in drafted]
    gaps: list[float] = raw_gaps(groups, drafted).tolist() if drafted else []
    both = zip(answers[arms.PEARL].sentences, answers[arms.RANDOM].sentences, strict=True)
    rows = [
        {"kind": _kind(case, text), "raw_gap": gap, "noisy_gap": ours.noisy_gap}
        | {"action": ours.action, "random_action": other.action, "text": text}
        for text, gap, (ours, other) in zip(texts, gaps, both, strict=True)
    ]
    return {arms.DRAFT: " ".join(texts)} | {arm: answer.text for arm, answer in answers.items()}, rows


def _public_gaps(examples: Sequence[Example], public: Calibration) -> pd.DataFrame:
    gaps = {kind: iter(found) for kind, found in public.gaps.items()}
    labelled = (sentence for example in examples for sentence in example.sentences)
    return pd.DataFrame([{"kind": detail(text, kind), "gap": next(gaps[kind])} for text, kind in labelled])


def compare(settings: Pearl, context: Context) -> Result:
    bench = Bench.of(settings, context)
    examples = list(public_examples(context.rng("public"), settings.public_facts))
    public = calibrate(bench.model, bench.tokenizer, examples=examples, template=settings.template)
    thresholds = settings.thresholds.built() if settings.thresholds else public.thresholds
    seeds = context.rng("noise")
    answers: list[dict[str, Any]] = []
    sentences: list[dict[str, Any]] = []
    scarce = False
    for number, (case, plain, groups) in enumerate(bench.prepared(context)):
        scarce |= len(case.topic.holders) < 2 * settings.shards
        for draw in range(settings.draws):
            texts, rows = _private(case, groups, settings, thresholds, int(seeds.integers(2**63)))
            keys = {"question": case.topic.question, "planting": case.planting, "draw": draw}
            answers += [
                keys | {"arm": arm, **case.scores(text), "text": text}
                for arm, text in (plain | texts).items()
            ]
            sentences += [keys | row for row in rows]
            context.progress((number + (draw + 1) / settings.draws) / (len(PLANTINGS) * settings.asked))
    table = pd.DataFrame(answers)
    gaps = _public_gaps(examples, public)
    of_kind = gaps.groupby("kind")["gap"].agg(list)
    ceiling = best_token_probability(len(bench.tokenizer), settings.shards, settings.plan().token_rho)
    metrics = arms.scores(table).loc[arms.PEARL].to_dict() | {
        "token_ceiling": ceiling,
        "refill_below": thresholds.refill_below,
        "redact_above": thresholds.redact_above,
        **{f"{name}_auroc": auroc(of_kind[higher], of_kind[lower]) for name, higher, lower in _SEPARATIONS},
    }
    warnings = {
        "An answer is in fewer than two documents for each shard. Privacy hides what few documents say, so "
        "expect the private arms to miss it. `copies` simulates a fact that many share.": scarce,
        f"Even a token that every shard is sure of is drawn only {ceiling:.0%} of the time, so drafts are "
        "garbled. Raise `shards` or `epsilon`, or lower `max_tokens`.": ceiling < 0.95,
    }
    return Result(
        {str(name): value for name, value in metrics.items()},
        {"answers": table, "public_gaps": gaps}
        | ({"sentences": pd.DataFrame(sentences)} if sentences else {}),
        warnings=[message for message, applies in warnings.items() if applies],
    )


def audit_neighbours(settings: Pearl, context: Context) -> Result:
    """Add a document that matches well and disagrees, and run both corpora as `PrivateRag` does."""
    bench, case, plan = Bench.of(settings, context), next(seeded_cases(settings, context))[0], settings.plan()
    question, shards = case.topic.question, min(settings.shards, _AUDITED_SHARDS)
    # Few shards and tokens make it quick. Tokens keep their temperature, so that the draft is a likely one.
    tokens = min(plan.max_tokens, _AUDITED_TOKENS)
    rho = plan.rho * (settings.shards / shards) ** 2 * tokens / plan.max_tokens
    plan = replace(plan, rho=rho, max_tokens=tokens, refill_tokens=(tokens + 1) // 2)
    refill_all = Thresholds(refill_below=float("inf"), redact_above=float("inf"))
    runs: list[Callable[[Noise], Answer]] = []
    for documents in (case.documents, [*case.documents, Record("neighbour", f"{question} No one knows.")]):
        passages = Index(bench.tokenizer, documents, shards, settings.width).retrieve(question)
        groups = Groups(bench.model, bench.tokenizer, bench.prompt(case), passages, settings.width)
        runs.append(partial(respond, groups, plan, refill_all))
        context.progress(len(runs) / 4)
    found = audit(runs[0], runs[1], plan.rho, seed_of(context, "audit"))
    return Result(
        {"audit_worst_share": found.worst_share, "audit_budget_share": found.rho / plan.rho}
        | {"audit_releases": found.releases, "audit_shards": shards}
    )
