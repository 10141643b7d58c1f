"""The headline's cell: PEARL's refills against other uses of the same budget, where drafts err.

No arm redacts, since that only hides words. Each still pays for the gaps that redaction would need.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.pearl.accounting import rho_of
from hwbed.methods.pearl.calibration import calibrate
from hwbed.methods.pearl.mechanism import Thresholds
from hwbed.methods.pearl.prompts import Prompt
from hwbed.methods.pearl.retrieval import Index
from hwbed.methods.pearl.study import arms
from hwbed.methods.pearl.study.batching import Attempt, BatchedGroups
from hwbed.methods.pearl.study.bench import Bench
from hwbed.methods.pearl.study.cases import SCARCE, Topic, refill_topics
from hwbed.methods.pearl.study.settings import Pearl
from hwbed.methods.pearl.templates import public_examples
from hwbed.methods.shared.experiment.arms import ArmRuns, run_arms

_DRAWS_AT_ONCE = 4
"""Every prefix that is read keeps a utility for each token of the vocabulary, so this bounds the memory."""


def _thresholds(bench: Bench, context: Context) -> Thresholds:
    """Every repeat calibrates on the same examples, so its questions have nothing else in common."""
    settings = bench.settings
    if settings.thresholds:
        return Thresholds(refill_below=settings.thresholds.refill_below, span_above=math.inf)
    examples = public_examples(Context(context.seed).rng("public"), settings.public_facts)
    public = calibrate(bench.model, bench.tokenizer, examples=examples, template=settings.template)
    return replace(public.paper_thresholds, redact_above=math.inf)


def _answered(
    bench: Bench, topic: Topic, thresholds: Thresholds, seeds: dict[tuple[float, int], int]
) -> ArmRuns[str, list[dict[str, Any]]]:
    """Answer in every arm, with one seed for each ε and draw."""
    settings = bench.settings
    index = Index(bench.tokenizer, [*topic.holders, *topic.others], settings.shards, settings.width)
    prompt = Prompt.of(bench.tokenizer, settings.template, topic.question)
    groups = BatchedGroups(bench.model, bench.tokenizer, prompt, index.retrieve(topic.question), None)
    attempts: dict[tuple[str, float, int], Attempt] = {}
    for (epsilon, draw), seed in seeds.items():
        plans = arms.plans(replace(settings.plan(), rho=rho_of(epsilon, settings.delta)))
        attempts |= {(arm, epsilon, draw): Attempt(plans[arm], thresholds, seed) for arm in arms.REFILL_ARMS}
    groups.rehearse(attempts.values())

    def rows(arm: str) -> Iterator[dict[str, Any]]:
        for epsilon, draw in seeds:
            answer = attempts[arm, epsilon, draw].answer(groups)
            refills = sum(sentence.action == "refilled" for sentence in answer.sentences)
            keys = {"question": topic.question, "answer_epsilon": epsilon, "draw": draw, "arm": arm}
            yield keys | {"facts": topic.facts_in(answer.text), "refills": refills, "text": answer.text}

    return run_arms(arms.REFILL_ARMS, lambda arm: list(rows(arm)))


def compare_refills(settings: Pearl, context: Context) -> Result:
    bench, noise = Bench.of(settings, context), context.rng("noise")
    thresholds, topics = _thresholds(bench, context), list(refill_topics(settings, context.rng("questions")))
    rows: list[dict[str, Any]] = []
    failures: list[str] = []
    batches = list(product(topics, range(0, settings.draws, _DRAWS_AT_ONCE)))
    for done, (topic, first) in enumerate(batches, start=1):
        draws = range(settings.draws)[first : first + _DRAWS_AT_ONCE]
        seeds = {key: int(noise.integers(2**63)) for key in product(settings.epsilons, draws)}
        runs = _answered(bench, topic, thresholds, seeds)
        rows += [row for own in runs.finished.values() for row in own]
        failures += runs.failures
        context.progress(done / len(batches))
    table = pd.DataFrame(rows)
    ours = table["facts"][table["arm"] == arms.PEARL]
    result = Result(
        {"fact_accuracy": ours.mean(), "refill_below": thresholds.refill_below},
        {"refill_answers": table},
        warnings=[SCARCE] if any(topic.is_scarce(settings.shards) for topic in topics) else [],
    )
    return ArmRuns({}, list(dict.fromkeys(failures))).reported(result)
