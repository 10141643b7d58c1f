"""The hardware view's jobs: private answers with a refill, and those that spend its budget on the draft."""

import torch

from hwbed.core.errors import about
from hwbed.core.study import Context
from hwbed.methods.pearl.groups import tally
from hwbed.methods.pearl.prompts import Prompt
from hwbed.methods.pearl.study.cases import refill_topics
from hwbed.methods.pearl.study.settings import Pearl
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.language.decoding import Decoder
from hwbed.methods.shared.language.steps import Generation, ragged

_PUBLIC_PASSES = 2
"""Redaction reads the question with no passage, and then the answer."""


def jobs(settings: Pearl, context: Context) -> Jobs:
    questions = [topic.question for topic in refill_topics(settings, context.rng("questions"))]
    tokenizer, name = settings.counting_tokenizer()
    with about("template"):
        prompt = Prompt.of(tokenizer, settings.template, questions[0])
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

    answers = len(questions) * settings.draws
    passes = _PUBLIC_PASSES * answers
    terms = Terms(
        method="PEARL",
        baseline="a draft with the whole budget",
        job=f"{answers:,} answers of {settings.max_tokens:,} tokens, with one refill each, from "
        f"{settings.shards:,} shards of {settings.width:,} tokens on {name}",
        batch_key="shards",
        batch=settings.shards,
        gain="more facts than NoRefill with the whole budget",
        left_out="loading the model, retrieval, and drawing the noise on the CPU",
        splits=True,
    )
    return Jobs(
        terms,
        [
            Step("private token", private, answers * most, answers * settings.max_tokens),
            Step("every shard's prompt", reading, answers, answers),
            Step("a pass for redaction", lambda _: generation.reading(1), passes, passes, "not"),
        ],
    )
