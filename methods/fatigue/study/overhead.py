"""What the monitor costs, in timed decoding."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from hwbed.core.study import Context, Result
from hwbed.methods.fatigue.monitor import Monitor
from hwbed.methods.fatigue.study.replies import plain_model
from hwbed.methods.fatigue.study.settings import Fatigue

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


def _random_prompts(model: Any, rows: int, length: int, context: Context) -> torch.Tensor:
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = context.rng("prompts").integers(vocabulary, size=(rows, length))
    return torch.tensor(tokens, device=context.device)
