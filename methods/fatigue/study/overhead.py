"""What the monitor costs: timed decoding, and the steps that the hardware view records."""

import copy
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import DynamicCache

from hwbed.core.study import Context, Result
from hwbed.methods.fatigue.index import PUBLISHED
from hwbed.methods.fatigue.monitor import Monitor
from hwbed.methods.fatigue.probe import Probe
from hwbed.methods.fatigue.study.replies import plain_model
from hwbed.methods.fatigue.study.settings import Fatigue
from hwbed.methods.shared.language.decoding import last_logits

_ARMS = ("plain", "monitor", "plain again")


class _Clock:
    """A streamer that notes when each token arrives. It gets them on the host, so a GPU has finished."""

    def __init__(self) -> None:
        self.times_s: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times_s.append(time.perf_counter())

    def end(self) -> None:
        self.decoding_s = self.times_s[-1] - self.times_s[1]  # The prompt comes first, then its pass's token.


@dataclass(frozen=True)
class Timed:
    settings: Fatigue
    rows: int

    def run(self, context: Context) -> Result:
        """Time the arms in turns, each going first as often. "plain again" shows the machine's noise."""
        model, plan = plain_model(self.settings, context.device), self.settings.overhead
        model.generation_config.suppress_tokens = None  # Its work would pad both sides of the ratio.
        prompts = _random_prompts(model, self.rows, plan.prompt_tokens, context)
        options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": plan.decode_steps + 1}
        records, replies = [], []
        for turn in range(-1, plan.rounds):  # The first warms up.
            for arm in np.roll(_ARMS, turn).tolist():
                clock = _Clock()
                with Monitor(model) if arm == "monitor" else nullcontext():
                    replies.append(model.generate(prompts, streamer=clock, **options))
                records.append((turn, arm, clock.decoding_s / plan.decode_steps * 1e3))
            context.progress((turn + 2) / (plan.rounds + 1))
        timings = pd.DataFrame(records[len(_ARMS) :], columns=["round", "arm", "step_ms"])
        medians = timings.groupby("arm")["step_ms"].median()
        metrics = {"plain_step_ms": medians["plain"], "monitored_step_ms": medians["monitor"]}
        same = all(torch.equal(each, replies[0]) for each in replies)
        return Result(metrics, {"timings": timings}, checks={"The monitor changes no token": same})


def decode_steps(settings: Fatigue, context: Context) -> dict[str, Callable[[], object]]:
    """Return one decoding step without a probe and with one. The published preset takes them in turns."""
    model, rows = plain_model(settings, context.device), min(settings.batch_size, settings.prompts)
    prompts = _random_prompts(model, rows, settings.new_tokens // 2, context)
    probe, cache = Probe(model, PUBLISHED), DynamicCache(config=model.config)
    with probe.attached(), torch.no_grad():
        tokens = last_logits(model, prompts, torch.ones_like(prompts), 1, cache).argmax(-1)
    probe.start(torch.ones_like(prompts))
    probe.listening, mask = True, prompts.new_ones(rows, prompts.shape[1] + 1)

    def plain() -> Any:
        twin = copy.copy(cache)  # A step replaces the cache's tensors, so twins can share them.
        twin.layers = [copy.copy(layer) for layer in cache.layers]
        with torch.no_grad():
            return last_logits(model, tokens, mask, 1, twin)[:, -1]

    def probed() -> object:
        with probe.attached():
            return probe.read(plain(), 1)

    return {"decode step": plain, "decode step with a probe": probed}


def _random_prompts(model: Any, rows: int, length: int, context: Context) -> torch.Tensor:
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = context.rng("prompts").integers(vocabulary, size=(rows, length))
    return torch.tensor(tokens, device=context.device)
