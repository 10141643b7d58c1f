"""How far a rollout model is from its trainer, on the rollout model's own responses."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.shared.language.decoding import Decoder
from hwbed.methods.shared.language.model import end_tokens, most_tokens
from hwbed.methods.trm.bounds import NAMES, error_bounds
from hwbed.methods.trm.logits import token_kl, token_log_probs
from hwbed.methods.trm.masking import sequence_mask
from hwbed.methods.trm.region import REGIONS, TrustRegion
from hwbed.methods.trm.rollouts import Sampler

_SPAN = 32  # The trainer follows this many tokens behind, so no more logits than that are ever held.


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """What `measure_mismatch` found. Tensors are [responses, tokens], on the CPU, and padded with zeros."""

    tokens: Tensor
    response_mask: Tensor
    kl: Tensor
    log_probs: Tensor
    rollout_log_probs: Tensor

    def by_length(
        self, lengths: Iterable[int] | None = None, *, regions: Mapping[str, str | TrustRegion] = REGIONS
    ) -> pd.DataFrame:
        """Return a row for each limit on a response's length: by default, the powers of 2 and the longest.

        `accepted_NAME` is the share that a region accepts by the exact KL, and `sampled_NAME` by the
        estimators. The bounds take δ and D_seq from the sample, and the true δ is at least as large.
        """
        longest = self.kl.shape[1]
        if lengths is None:
            lengths = sorted({*(2**power for power in range(longest.bit_length())), longest})
        return pd.DataFrame([self._row(length, regions) for length in lengths])

    def _row(self, length: int, regions: Mapping[str, str | TrustRegion]) -> dict[str, float]:
        require_count("a length", length)
        if length > self.kl.shape[1]:
            raise InputError(f"at most {self.kl.shape[1]} tokens were sampled; got a length of {length}.")
        kl, mask = self.kl[:, :length].double(), self.response_mask[:, :length]
        sampled = self.log_probs[:, :length], self.rollout_log_probs[:, :length], mask
        max_kl, sequence_kl = float(kl.max()), float(kl.sum(1).mean())
        row = {
            "length": length,
            "mean_tokens": float(mask.sum() / len(mask)),
            "mean_kl": float(kl.sum() / mask.sum()),
            "median_max_kl": float(kl.amax(1).quantile(0.5, interpolation="lower")),
            "max_kl": max_kl,
            "sequence_kl": sequence_kl,
        }
        for prefix, exact in (("accepted", kl), ("sampled", None)):
            for name, region in regions.items():
                row[f"{prefix}_{name}"] = sequence_mask(*sampled, region=region, kl=exact).acceptance
        if max_kl == np.inf:
            return row | dict.fromkeys(NAMES, np.inf)
        return row | asdict(error_bounds(length, max_kl, sequence_kl=sequence_kl))


def measure_mismatch(
    model: Any,
    rollout_model: Any,
    prompts: Sequence[Sequence[int]],
    *,
    new_tokens: int = 128,
    temperature: float = 1.0,
    stop_tokens: Collection[int] | None = None,
    batch_size: int = 16,
    seed: int = 0,
    progress: Callable[[float], None] = unwatched,
) -> Mismatch:
    """Sample a response to each prompt from `rollout_model`, and score it under `model`, the trainer.

    Both are Hugging Face causal language models, and run without dropout. A prompt is a list of token
    ids, without padding. `stop_tokens` are by default those of the rollout model's generation config.
    """
    require_count("new_tokens", new_tokens)
    require_count("batch_size", batch_size)
    require_number("temperature", temperature)
    prompts = _checked_prompts(prompts, (model, rollout_model), new_tokens)
    if stop_tokens is None:
        stop_tokens = end_tokens(getattr(rollout_model, "generation_config", None))
    generator = torch.Generator(rollout_model.device).manual_seed(seed)
    sampler = Sampler(new_tokens, stop_tokens, generator, temperature)
    shape = len(prompts), new_tokens
    found = {name: torch.zeros(shape) for name in ("kl", "log_probs", "rollout_log_probs")}
    found |= {"tokens": torch.zeros(shape).long(), "response_mask": torch.zeros(shape).bool()}
    with _evaluating(model, rollout_model):
        for start in range(0, len(prompts), batch_size):
            batch, done = prompts[start : start + batch_size], 0
            for span in _spans(model, rollout_model, batch, sampler):
                count = span["kl"].shape[1]
                for name, values in span.items():
                    found[name][start : start + len(batch), done : done + count] = values.cpu()
                done += count
                progress((start + len(batch) * done / new_tokens) / len(prompts))
    return Mismatch(**found)


def _spans(
    model: Any, rollout_model: Any, prompts: Sequence[Sequence[int]], sampler: Sampler
) -> Iterator[dict[str, Tensor]]:
    stream, trainer = sampler.stream(rollout_model, prompts), Decoder(model, prompts)
    while span := list(islice(stream, _SPAN)):
        tokens, mask, old = (torch.stack(each, 1).to(model.device) for each in zip(*span, strict=True))
        first = trainer.logits[:, None]
        new = torch.cat([first, trainer.advance(tokens)[:, :-1]], 1)
        yield {
            "tokens": tokens * mask,
            "response_mask": mask,
            "kl": token_kl(new, old, mask, temperature=sampler.temperature),
            "log_probs": token_log_probs(new, tokens, mask, temperature=sampler.temperature),
            "rollout_log_probs": token_log_probs(old, tokens, mask, temperature=sampler.temperature),
        }


def _checked_prompts(prompts: Any, models: Sequence[Any], new_tokens: int) -> list[list[int]]:
    for model in models:
        if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
            raise InputError(f"expected a Hugging Face causal language model; got {type(model).__name__}.")
    vocabulary, other = (model.get_input_embeddings().num_embeddings for model in models)
    if vocabulary != other:
        raise InputError(f"the models' vocabularies differ: {vocabulary:,} and {other:,} tokens.")
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in prompts]
    if not rows:
        raise InputError("there are no prompts.")
    most = most_tokens(models[0].config)
    for index, row in enumerate(rows):
        ids = isinstance(row, Sequence) and all(isinstance(token, Integral) for token in row)
        if not ids or not row or min(row) < 0 or max(row) >= vocabulary:
            raise InputError(f"prompt {index} must be a list of one or more token ids below {vocabulary:,}.")
        if (total := len(row) + new_tokens) > most:
            raise InputError(
                f"prompt {index} and its response need {total:,} tokens; the model reads {most:,}."
            )
    return [[int(token) for token in row] for row in rows]


@contextmanager
def _evaluating(*models: Any) -> Iterator[None]:
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training
