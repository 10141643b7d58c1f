"""The hardware view's jobs: replies under the monitor, and the same with only their entropy watched."""

import math

import numpy as np
import torch

from hwbed.core.errors import about
from hwbed.core.study import Context
from hwbed.methods.fatigue.index import PUBLISHED
from hwbed.methods.fatigue.probe import Probe
from hwbed.methods.fatigue.study import prompts
from hwbed.methods.fatigue.study.settings import Fatigue
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.language.model import prompt_tokens
from hwbed.methods.shared.language.steps import Generation

_SAMPLED_QUESTIONS = 200


def _chosen(logits: torch.Tensor) -> object:
    """`generate` waits for each token, to see whether every reply has ended."""
    return logits.argmax(-1).tolist()


def _with_entropy(logits: torch.Tensor) -> object:
    logs = logits.log_softmax(-1)
    return (-logs.exp().mul_(logs).sum(-1)).tolist(), _chosen(logits)


def jobs(settings: Fatigue, context: Context) -> Jobs:
    questions = settings.questions.having("question") if settings.questions else prompts.invented_questions()
    tokenizer, name = settings.counting_tokenizer()
    lengths = [
        len(prompt_tokens(tokenizer, prompts.request(each))) for each in questions[:_SAMPLED_QUESTIONS]
    ]
    batches = math.ceil(settings.prompts / settings.batch_size)
    batch = math.ceil(settings.prompts / batches)
    prompt = int(np.quantile(lengths, batch / (batch + 1)))  # A batch is padded to its longest.
    settings.require_room(prompt + settings.new_tokens, "new_tokens")
    model = settings.load(context.device)
    with about("model"):
        probe = Probe(model, PUBLISHED)
    generation = Generation(model, prompt, settings.new_tokens)

    def probed(rows: int) -> Call:
        def read(logits: torch.Tensor) -> object:
            return probe.read(logits, (settings.new_tokens + 1) // 2), _chosen(logits)

        call, width = generation.decoding(rows, read), model.get_output_embeddings().weight.shape[1]
        probe._hidden, probe.listening = torch.zeros(rows, width, device=model.device), True
        probe.start(torch.ones(rows, prompt, device=model.device))

        def step() -> object:
            with probe.attached():
                return call.run()

        return Call(step, call.resident)

    watched = batches * ((settings.new_tokens - 1) // PUBLISHED.probe_every)
    plain = batches * (settings.new_tokens - 1) - watched
    terms = Terms(
        method="the Fatigue Index",
        baseline="entropy alone",
        job=f"{settings.prompts:,} replies of {settings.new_tokens:,} tokens from {name}",
        batch_key="batch_size",
        batch=batch,
        gain="^The published index beats entropy alone",
        left_out="loading the model, sampling, and the monitor's bookkeeping on the CPU",
        splits=True,
    )
    return Jobs(
        terms,
        [
            Step("decode step with a probe", probed, method=watched),
            Step(
                "decode step with entropy", lambda rows: generation.decoding(rows, _with_entropy), 0, watched
            ),
            Step("decode step", lambda rows: generation.decoding(rows, _chosen), plain, plain),
            Step("reading prompts", generation.reading, batches, batches),
        ],
    )
