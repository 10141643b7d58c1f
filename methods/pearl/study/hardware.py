"""The hardware view's jobs: private answers from every shard, and ordinary ones from the best passage."""

import torch

from hwbed.core.errors import about
from hwbed.core.study import Context
from hwbed.methods.pearl.groups import tally
from hwbed.methods.pearl.prompts import Prompt
from hwbed.methods.pearl.study.cases import topics
from hwbed.methods.pearl.study.settings import Pearl
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.language.decoding import Decoder
from hwbed.methods.shared.language.steps import Generation, ragged

_PUBLIC_PASSES = 2
"""Redaction reads the question with no passage, and then the answer."""


def jobs(settings: Pearl, context: Context) -> Jobs:
    question = next(topics(settings, context.rng("questions"))).question
    tokenizer, name = settings.counting_tokenizer()
    with about("template"):
        prompt = Prompt.of(tokenizer, settings.template, question)
    read, most = len(prompt) + settings.width, settings.plan().most_tokens
    settings.require_room(read + most, "passage_tokens")
    model = settings.load(context.device)
    generation = Generation(model, read, most)

    def reading(shards: int) -> Call:
        rows = ragged(shards + 1, settings.width + len(prompt.tail))
        return Call(lambda: Decoder(model, rows, shared=prompt.head))

    def private(shards: int) -> Call:
        counts = torch.tensor([0] + [1] * shards)
        return generation.decoding(shards + 1, lambda logits: tally(logits, counts))

    def ordinary(_: int) -> Call:
        return generation.decoding(1, lambda logits: logits.argmax(-1).tolist())

    answers = settings.asked * settings.draws
    terms = Terms(
        method="PEARL",
        baseline="non-private RAG",
        job=f"{answers:,} answers of {settings.max_tokens:,} tokens, with one refill each, from "
        f"{settings.shards:,} shards of {settings.width:,} tokens on {name}",
        batch_key="shards",
        batch=settings.shards,
        gain="leaks a unique identifier less often than non-private RAG",
        left_out="loading the model, retrieval, and drawing the noise on the CPU",
        splits=True,
    )
    return Jobs(
        terms,
        [
            Step("private token", private, method=answers * most),
            Step("every shard's prompt", reading, method=answers),
            Step("ordinary token", ordinary, baseline=answers * settings.max_tokens, grows="not"),
            Step(
                "one shard's prompt",
                lambda _: generation.reading(1),
                _PUBLIC_PASSES * answers,
                answers,
                "not",
            ),
        ],
    )
