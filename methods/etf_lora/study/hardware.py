"""The hardware view's jobs: a fine-tuning from frames, and the same from peft's default start.

Both adapt every layer and predict every token, as a user's job would: the shortcuts are the experiment's.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from hwbed.core.study import Context
from hwbed.methods.etf_lora import frames, geometry
from hwbed.methods.etf_lora.exact import exact_frame
from hwbed.methods.etf_lora.study.examples import Example, read_corpus
from hwbed.methods.etf_lora.study.settings import ARMS, EtfLora
from hwbed.methods.etf_lora.study.training import Trainer, width_of
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.language.steps import ragged

_SAMPLED_PASSES = 200


def _lengths(settings: EtfLora, tokenizer: Any, rows: int) -> tuple[int, int]:
    """Return the mean lengths to which a pass pads its prompts and its answers."""
    corpus = read_corpus(settings, tokenizer)
    passes = corpus.batches(_SAMPLED_PASSES, rows, np.random.default_rng(0))
    answer = round(np.mean([max(len(each.answer) for each in own) for own in passes]))
    whole = round(np.mean([max(len(each.prompt) + len(each.answer) for each in own) for own in passes]))
    lengths = {"prompt_tokens": max(whole - answer, 1), "answer_tokens": answer}
    if not settings.data:  # Generated problems only stand in for the records that the limits describe.
        lengths |= {key: getattr(settings, key) for key in lengths.keys() & settings.model_fields_set}
    return lengths["prompt_tokens"], lengths["answer_tokens"]


def _starting(settings: EtfLora, trainer: Trainer, device: str) -> Iterator[Step]:
    """`initialize` builds a frame for each width, and measures each layer's coherence."""

    def on_columns(work: Callable[[torch.Tensor], object], width: int, batch: int) -> Call:
        columns = torch.randn(settings.rank, width, device=device)
        return Call(partial(work, columns), [trainer.model])

    for width, layers in Counter(map(width_of, trainer.layers.values())).items():
        measure = partial(on_columns, geometry.coherence, width)
        yield Step(f"measuring a frame of {width:,}", measure, method=layers, grows="not")
        if (
            settings.coherence_steps
            and 4 < 2 * settings.rank <= width
            and not exact_frame(settings.rank, width)
        ):
            spread = partial(on_columns, partial(frames._spread, steps=1), width)
            yield Step(
                f"spreading a frame of {width:,}", spread, method=settings.coherence_steps, grows="not"
            )


def jobs(settings: EtfLora, context: Context) -> Jobs:
    passes = math.ceil(settings.batch / settings.micro_batch)
    rows = math.ceil(settings.batch / passes)
    tokenizer, name = settings.counting_tokenizer()
    prompt, answer = _lengths(settings, tokenizer, rows)
    settings.require_room(prompt + answer, "answer_tokens")
    at_once = settings.model_copy(update={"micro_batch": 2**30, "top_layers": None})
    trainer = Trainer(at_once, ARMS["default"], min(settings.learning_rates), (), context)

    def training(batch: int) -> Call:
        examples = [
            Example(tuple(each[answer:]), (0,) * answer, None) for each in ragged(batch, prompt + answer)
        ]

        def step() -> None:
            trainer.backward(examples)
            trainer.update()

        return Call(step)

    terms = Terms(
        method="ETF-LoRA",
        baseline="plain LoRA",
        job=f"{settings.steps:,} steps of {settings.batch:,} records of {prompt + answer:,} tokens on {name}",
        batch_key="micro_batch",
        batch=rows,
        gain="^A frame .* beats ",
        left_out="loading the model, scoring it, and the CPU's part in building frames",
        splits=True,
    )
    step = Step("LoRA training step", training, settings.steps, settings.steps, passes=passes)
    return Jobs(terms, [step, *_starting(settings, trainer, context.device)])
