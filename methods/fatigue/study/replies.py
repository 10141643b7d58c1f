"""Generates the study's replies under a monitor, and audits the monitor on the model at hand."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import GenerationConfig

from hwbed.core.errors import InputError
from hwbed.methods.fatigue.index import PUBLISHED, SIGNALS
from hwbed.methods.fatigue.monitor import Monitor
from hwbed.methods.fatigue.study.settings import Decoding, Fatigue
from hwbed.methods.shared.language.decoding import left_padded
from hwbed.methods.shared.language.model import end_tokens


def plain_model(settings: Fatigue, device: str) -> Any:
    """Return the model without its own generation settings, and with its end tokens suppressed."""
    model = settings.load(device)
    suppressed = end_tokens(model.generation_config) or None
    model.generation_config = GenerationConfig(suppress_tokens=suppressed, pad_token_id=0)
    return model


class Nucleus:
    """Top-p sampling by rejection, as a logits processor that leaves one token possible.

    A token drawn from the whole distribution is kept if the likelier ones sum to less than `top_p`. That
    needs no sort, which on a CPU costs as much as a small model does. Each row has its own seed.
    """

    def __init__(self, decoding: Decoding, seeds: Sequence[int]) -> None:
        self._decoding, self._seeds, self._step = decoding, seeds, 0

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chances = (scores / self._decoding.temperature).softmax(-1)
        totals = chances.cumsum(-1)
        finite = totals[:, -1].isfinite().all()
        streams = [np.random.default_rng([seed, self._step]) for seed in self._seeds]
        self._step += 1
        chosen, rows = torch.full_like(scores, -torch.inf), np.arange(len(scores))
        while len(rows):
            draws = totals.new_tensor([[streams[row].random()] for row in rows]) * totals[:, -1:]
            picks = torch.searchsorted(totals, draws, right=True).clamp(max=scores.shape[1] - 1)
            own = chances.gather(1, picks)
            inside = (chances.where(chances > own, 0).sum(1) < self._decoding.top_p) & (own[:, 0] > 0)
            # One wait for the GPU: each row's token, or -1 to draw again, or -2.
            found = picks[:, 0].where(inside, -1).where(finite, -2).cpu().numpy()
            if found[0] == -2:
                raise InputError("the model's logits are NaN or infinite. Check its weights and its dtype.")
            chosen[rows[found >= 0], found[found >= 0]] = 0
            again = np.flatnonzero(found < 0)
            rows, chances, totals = rows[again], chances[again], totals[again]
        return chosen


def monitored_replies(
    model: Any,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    decoding: Decoding,
    new_tokens: int,
    batch_size: int,
    progress: Callable[[float], None],
) -> tuple[list[list[int]], pd.DataFrame]:
    """Return each prompt's new tokens, and the signals of every probe."""
    replies: list[list[int]] = []
    tables = []
    for first in range(0, len(prompts), batch_size):
        batch = slice(first, first + batch_size)
        tokens, mask = left_padded(prompts[batch], model.device)

        def report(reading: Any, done: int = first, rows: int = len(tokens)) -> None:
            if reading.row == 0:
                progress((done + rows * (reading.step + 1) / new_tokens) / len(prompts))

        sampler = [Nucleus(decoding, seeds[batch])] if decoding.temperature else []
        with Monitor(model, on_reading=report) as monitor:
            whole = model.generate(
                tokens, attention_mask=mask, max_new_tokens=new_tokens, logits_processor=sampler
            )
        replies += whole[:, -new_tokens:].tolist()
        table = monitor.table()
        tables.append(table[["row", "step", *SIGNALS, "looping"]].assign(row=table["row"] + first))
    return replies, pd.concat(tables, ignore_index=True)


def full_pass_signals(eager: Any, prompt: Sequence[int], reply: Sequence[int], steps: Sequence[int]) -> Any:
    """The readable reference: [steps, SIGNALS] from one unpadded pass that keeps every attention map."""
    tokens = torch.tensor([[*prompt, *reply]], device=eager.device)
    with torch.no_grad():
        output = eager(tokens, output_attentions=True, output_hidden_states=True)
    places = [len(prompt) - 1 + step for step in steps]
    weights = output.attentions[-1][0, :, places, : min(len(prompt), PUBLISHED.prompt_start)].mean(0)
    entropy = torch.special.entr(output.logits[0, places].double().softmax(-1)).sum(-1).float()
    hidden = output.hidden_states[-1][0]
    drift = (hidden[places] - hidden[len(prompt) - 1]).norm(dim=-1)
    return torch.stack([weights.mean(1), weights.sum(1), entropy, drift], dim=1).cpu().numpy()
