"""The study's cell that trains nothing: how much of a real gradient random starts capture."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hwbed.core.study import Context, Result
from hwbed.methods.etf_lora import geometry
from hwbed.methods.etf_lora.frames import Frame, build_frame, drawn
from hwbed.methods.etf_lora.study.examples import Corpus
from hwbed.methods.etf_lora.study.scoring import Scorer, weight_gradients
from hwbed.methods.etf_lora.study.settings import EtfLora
from hwbed.methods.etf_lora.study.shortcuts import trimmed
from hwbed.methods.etf_lora.study.training import sampled, target_layers, width_of
from hwbed.methods.shared.torch_setup import seed_of

_DRAWS_AT_ONCE = 50


def _captures(
    gradient: Tensor, frame: Frame | None, rank: int, draws: int, rng: np.random.Generator
) -> Tensor:
    """Return `gradient_capture` for many draws, which share their passes over the gradient."""
    squares = []
    for start in range(0, draws, _DRAWS_AT_ONCE):
        count = min(_DRAWS_AT_ONCE, draws - start)
        bases = [geometry.row_basis(drawn(frame, rank, gradient.shape[1], rng)) for _ in range(count)]
        squares.append((torch.cat(bases).to(gradient) @ gradient.T).reshape(count, -1).square().sum(1))
    return (torch.cat(squares) / gradient.square().sum()).cpu()


def _best_capture(gradient: Tensor, rank: int) -> float:
    """Return the share in the top singular directions, which no A of this rank can beat."""
    short = gradient if len(gradient) < gradient.shape[1] else gradient.T
    values = torch.linalg.eigvalsh(short @ short.T)
    return float(values[-rank:].sum() / values.sum())


@dataclass(frozen=True)
class Survey:
    settings: EtfLora
    corpus: Corpus
    draws: int

    def run(self, context: Context) -> Result:
        settings, rank, vocabulary = self.settings, self.settings.rank, self.corpus.vocabulary
        model = trimmed(settings.load(context.device), vocabulary).requires_grad_(False)
        layers = sampled(target_layers(model, settings), settings.capture_layers)
        (batch,) = self.corpus.batches(1, settings.batch, context.rng("order"))
        with weight_gradients(layers) as gradients:
            Scorer(settings.micro_batch, vocabulary).backward(model, batch)
        seed, steps = seed_of(context, "frames"), settings.coherence_steps
        frames = {
            width: build_frame(rank, width, seed=seed, steps=steps, device=context.device)
            for width in {width_of(layer) for layer in layers.values()}
        }
        rng, parts = context.rng("capture"), []
        for index, (name, gradient) in enumerate(gradients.items()):
            context.progress((index + 1) / (len(gradients) + 1))
            width = gradient.shape[1]
            facts = {"layer": name, "even_share": min(rank / width, 1), "best": _best_capture(gradient, rank)}
            for kind, frame in (("gaussian", None), ("frame", frames[width])):
                captures = _captures(gradient, frame, rank, self.draws, rng)
                parts.append(pd.DataFrame(facts | {"kind": kind, "capture": captures.double().numpy()}))
        return Result({}, {"draws": pd.concat(parts, ignore_index=True)})
