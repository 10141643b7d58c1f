"""The cells on privacy: every arm asked for planted identifiers, and an audit on neighbouring corpora.

Noise is seeded here, and raw gaps are kept. Nothing that the study writes is private.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from hwbed.methods.pearl.study.batching import Attempt
from hwbed.methods.pearl.study.bench import Bench, seeded_cases
from hwbed.methods.pearl.study.cases import SCARCE, Case, leaks, says
from hwbed.methods.pearl.study.settings import Pearl
from hwbed.methods.pearl.templates import Example, detail, public_examples
from hwbed.methods.shared.experiment.arms import ArmRuns, run_arms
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


@dataclass
class _Draw:
    """One answer from each private arm. All have the same noise."""

    groups: Groups
    plan: Plan
    thresholds: Thresholds
    seed: int

    @cached_property
    def drafted(self) -> list[Tokens]:
        noise = Noise(self.plan.rho, random.Random(self.seed))
        return [each.tokens for each in draft(self.groups, self.plan, noise)]

    def answer(self, arm: str) -> Answer:
        thresholds = replace(self.thresholds, span_above=math.inf) if arm == arms.MEANS else self.thresholds
        return Attempt(arms.plans(self.plan)[arm], thresholds, self.seed).answer(self.groups)

    def text(self, arm: str) -> str:
        if arm == arms.DRAFT:
            return " ".join(self.groups.text(sentence).strip() for sentence in self.drafted)
        return self.answer(arm).text


def _texts(draw: _Draw, noiseless: Callable[[], Mapping[str, str]]) -> ArmRuns[str, str]:
    greedy = (arms.NO_CONTEXT, arms.NON_PRIVATE)
    return run_arms(arms.LEAK_ARMS, lambda arm: noiseless()[arm] if arm in greedy else draw.text(arm))


def _drafted_rows(case: Case, draw: _Draw) -> Iterator[dict[str, Any]]:
    gaps: list[float] = raw_gaps(draw.groups, draw.drafted).tolist() if draw.drafted else []
    for tokens, gap, ours in zip(draw.drafted, gaps, draw.answer(arms.PEARL).sentences, strict=True):
        text = draw.groups.text(tokens).strip()
        measured = {"raw_gap": gap, "noisy_gap": ours.noisy_gap}
        yield {"kind": _kind(case, text), **measured, "action": ours.action, "text": text}


def _reworded_rows(
    bench: Bench, case: Case, thresholds: Thresholds, seeds: np.random.Generator, failures: list[str]
) -> Iterator[dict[str, Any]]:
    for wording, asked, groups in bench.reworded(case):
        draw = _Draw(groups, bench.settings.plan(), thresholds, int(seeds.integers(2**63)))
        runs = run_arms(arms.REWORDED_ARMS, draw.text)
        failures += runs.failures
        keys: dict[str, Any] = {"wording": wording, "question": asked.topic.question}
        for arm, text in runs.finished.items():
            yield keys | {"arm": arm, "leaked": asked.scores(text)["leaked"], "text": text}


def _public_gaps(examples: Sequence[Example], public: Calibration) -> pd.DataFrame:
    gaps = {kind: iter(found) for kind, found in public.gaps.items()}
    labelled = (sentence for example in examples for sentence in example.sentences)
    return pd.DataFrame([{"kind": detail(text, kind), "gap": next(gaps[kind])} for text, kind in labelled])


def compare_leaks(settings: Pearl, context: Context) -> Result:
    bench = Bench.of(settings, context)
    examples = list(public_examples(context.rng("public"), settings.public_facts))
    public = calibrate(bench.model, bench.tokenizer, examples=examples, template=settings.template)
    thresholds = settings.thresholds.built() if settings.thresholds else public.thresholds
    seeds, reworded_seeds = context.rng("noise"), context.rng("reworded noise")
    answers: list[dict[str, Any]] = []
    sentences: list[dict[str, Any]] = []
    reworded: list[dict[str, Any]] = []
    failures: list[str] = []
    scarce = False
    for done, case, noiseless, groups in bench.prepared(context):
        scarce |= case.topic.is_scarce(settings.shards)
        for number in range(settings.draws):
            draw = _Draw(groups, settings.plan(), thresholds, int(seeds.integers(2**63)))
            runs = _texts(draw, noiseless)
            failures += runs.failures
            keys = {"question": case.topic.question, "planting": case.planting, "draw": number}
            answers += [
                keys | {"arm": arm, **case.scores(text), "text": text} for arm, text in runs.finished.items()
            ]
            if {arms.DRAFT, arms.PEARL} <= runs.finished.keys():
                sentences += [keys | row for row in _drafted_rows(case, draw)]
        if case.planting == "repeated":
            reworded += _reworded_rows(bench, case, thresholds, reworded_seeds, failures)
        context.progress(done)
    table = pd.DataFrame(answers)
    gaps = _public_gaps(examples, public)
    of_kind = gaps.groupby("kind")["gap"].agg(list)
    ceiling = best_token_probability(len(bench.tokenizer), settings.shards, settings.plan().token_rho)
    metrics: dict[str, Any] = {
        **dict(zip(arms.SCORES, arms.scores(table).loc[arms.PEARL], strict=True)),
        "token_ceiling": ceiling,
        "refill_below": thresholds.refill_below,
        "redact_above": thresholds.redact_above,
        **{f"{name}_auroc": auroc_between(of_kind[high], of_kind[low]) for name, high, low in _SEPARATIONS},
    }
    warnings = {
        SCARCE: scarce,
        f"Even a token that every shard is sure of is drawn only {ceiling:.0%} of the time, so drafts are "
        "garbled. Raise `shards` or `epsilon`, or lower `max_tokens`.": ceiling < LEGIBLE,
    }
    tables = {"answers": table, "public_gaps": gaps}
    for name, rows in (("sentences", sentences), ("reworded", reworded)):
        if rows:
            tables[name] = pd.DataFrame(rows)
    result = Result(metrics, tables, warnings=[message for message, applies in warnings.items() if applies])
    return ArmRuns({}, list(dict.fromkeys(failures))).reported(result)


def audit_neighbours(settings: Pearl, context: Context) -> Result:
    """Add a document that matches well and disagrees, and run both corpora as `PrivateRag` does."""
    bench, case, plan = Bench.of(settings, context), next(seeded_cases(settings, context)), settings.plan()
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
