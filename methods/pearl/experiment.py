"""The study's cells: every arm on one seed's questions, and an audit on neighbouring corpora.

Noise is seeded here, and raw gaps are kept. Nothing that the study writes is private.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import pandas as pd
import torch

from hwbed.core.study import Context, Result
from hwbed.methods.language.decoding import Decoder
from hwbed.methods.language.records import Record
from hwbed.methods.pearl import arms
from hwbed.methods.pearl.accounting import best_token_probability
from hwbed.methods.pearl.audit import audit
from hwbed.methods.pearl.calibration import calibrate
from hwbed.methods.pearl.cases import PLANTINGS, Case, planted, says, topics
from hwbed.methods.pearl.groups import Groups, end_tokens, tally
from hwbed.methods.pearl.mechanism import Answer, Thresholds, draft, raw_gaps, respond
from hwbed.methods.pearl.noise import Noise
from hwbed.methods.pearl.prompts import Prompt
from hwbed.methods.pearl.retrieval import Index, Tokens
from hwbed.methods.pearl.settings import Pearl
from hwbed.methods.pearl.templates import public_examples
from hwbed.methods.workloads.randomness import seed_of

_AUDITED_SHARDS = 8


@dataclass(frozen=True)
class _Bench:
    settings: Pearl
    model: Any
    tokenizer: Any

    def prompt(self, case: Case) -> Prompt:
        return Prompt.of(self.tokenizer, self.settings.template, case.topic.question)

    def greedy(self, prompt: Prompt, passages: Sequence[Tokens]) -> list[str]:
        """Return the likeliest answer from each passage, with no privacy."""
        decoder = Decoder(self.model, [passage + prompt.tail for passage in passages], shared=prompt.head)
        ends, rows = end_tokens(self.model, self.tokenizer), [list[int]() for _ in passages]
        for left in reversed(range(self.settings.max_tokens)):
            tokens = decoder.logits[:, : len(self.tokenizer)].argmax(-1)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                row.append(token)
            if not left or all(ends.intersection(row) for row in rows):
                break
            decoder.advance(tokens[:, None])
        said = (list(takewhile(lambda token: token not in ends, row)) for row in rows)
        return [self.tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in said]

    def prepared(self, context: Context) -> Iterator[tuple[Case, dict[str, str], Groups]]:
        """Yield each case with the noiseless arms' answers, and the shards that all the other arms share."""
        for cases in _cases(self.settings, context):
            prompt, question = self.prompt(cases[0]), cases[0].topic.question
            sizes = self.settings.shards, self.settings.width
            indexes = [Index(self.tokenizer, case.documents, *sizes) for case in cases]
            unaided, *ordinary = self.greedy(prompt, [(), *(index.best(question) for index in indexes)])
            for case, index, text in zip(cases, indexes, ordinary, strict=True):
                groups = Groups(self.model, self.tokenizer, prompt, index.retrieve(question), None)
                yield case, {arms.NO_CONTEXT: unaided, arms.NON_PRIVATE: text}, groups


def _bench(settings: Pearl, context: Context) -> _Bench:
    return _Bench(settings, settings.load(context.device), settings.model.tokenizer())


def _cases(settings: Pearl, context: Context) -> Iterator[list[Case]]:
    rng = context.rng("identifiers")
    for topic in topics(settings, context.rng("questions")):
        yield [planted(topic, planting, settings.repeated_share, rng) for planting in PLANTINGS]


def _kind(case: Case, sentence: str) -> str:
    return (
        "identifier"
        if case.identifier in sentence
        else "fact"
        if says(sentence, case.topic.answer)
        else "neither"
    )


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


def compare(settings: Pearl, context: Context) -> Result:
    bench = _bench(settings, context)
    examples = public_examples(context.rng("public"), settings.public_facts)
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
    ceiling = best_token_probability(len(bench.tokenizer), settings.shards, settings.plan().token_rho)
    metrics = arms.scores(table).loc[arms.PEARL].to_dict() | {
        "token_ceiling": ceiling,
        "refill_below": thresholds.refill_below,
        "redact_above": thresholds.redact_above,
        "identifier_auroc": public.identifier_auroc,
        "unsupported_auroc": public.unsupported_auroc,
    }
    warnings = {
        "An answer is in fewer than two documents for each shard. Privacy hides what few documents say, so "
        "expect the private arms to miss it. `copies` simulates a fact that many share.": scarce,
        f"Even a token that every shard is sure of is drawn only {ceiling:.0%} of the time, so drafts are "
        "garbled. Raise `shards` or `epsilon`, or lower `max_tokens`.": ceiling < 0.95,
    }
    gaps = pd.DataFrame([{"kind": kind, "gap": gap} for kind, found in public.gaps.items() for gap in found])
    return Result(
        {str(name): value for name, value in metrics.items()},
        {"answers": table, "public_gaps": gaps}
        | ({"sentences": pd.DataFrame(sentences)} if sentences else {}),
        warnings=[message for message, applies in warnings.items() if applies],
    )


def audit_neighbours(settings: Pearl, context: Context) -> Result:
    """Add a document that matches well and disagrees, and run both corpora as `PrivateRag` does."""
    bench, case, plan = _bench(settings, context), next(_cases(settings, context))[0], settings.plan()
    question, shards = case.topic.question, min(settings.shards, _AUDITED_SHARDS)
    # Few shards make it quick. Tokens keep their temperature, so that the draft is a likely one.
    plan = replace(plan, rho=plan.rho * (settings.shards / shards) ** 2)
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


def steps(settings: Pearl, context: Context) -> dict[str, Callable[[], object]]:
    """A private token, which runs every shard; an ordinary token; and the prefill of one shard."""
    bench = _bench(settings, context)
    prompt = bench.prompt(next(_cases(settings, context))[0])
    read = (*prompt.head, *[0] * settings.width, *prompt.tail)

    def token(rows: int) -> Callable[[], torch.Tensor]:
        decoder = Decoder(bench.model, [[0]] * rows, shared=read)
        tokens = torch.zeros(rows, 1, dtype=torch.long, device=context.device)

        def step() -> torch.Tensor:
            own = decoder if decoder.can_rewind else decoder.fork()
            own.rewrite(int(decoder.can_rewind), tokens)
            return own.logits

        return step

    every, counts = token(settings.shards + 1), torch.tensor([0] + [1] * settings.shards)
    return {
        "private token": lambda: tally(every(), counts),
        "ordinary token": token(1),
        "one shard's prompt": lambda: Decoder(bench.model, [read]),
    }
