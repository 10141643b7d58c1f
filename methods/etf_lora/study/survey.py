"""The study's cell that trains nothing: coherence by width, and random draws' capture of real gradients."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hwbed.core.study import Context, Result
from hwbed.methods.etf_lora import geometry
from hwbed.methods.etf_lora.frames import Frame, build_frame, drawn
from hwbed.methods.etf_lora.study import scoring
from hwbed.methods.etf_lora.study.cells import Work
from hwbed.methods.etf_lora.study.training import sampled, target_layers, width_of
from hwbed.methods.shared.torch_setup import seed_of

_DRAWS_AT_ONCE = 50
_Kinds = dict[str, Frame | None]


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
class Survey(Work):
    def _kinds(self, width: int, context: Context) -> _Kinds:
        seed, steps = seed_of(context, "frames"), {"tight": 0, "frame": self.settings.coherence_steps}
        return {"gaussian": None} | {
            kind: build_frame(self.settings.rank, width, seed=seed, steps=count, device=context.device)
            for kind, count in steps.items()
        }

    def _sizes(self, frames: Mapping[int, _Kinds], context: Context) -> Iterator[dict[str, object]]:
        rank, rng = self.settings.rank, context.rng("sizes")
        for width, kinds in frames.items():
            for kind, frame in kinds.items():
                matrix = drawn(frame, rank, width, rng)
                yield {
                    "rank": rank,
                    "width": width,
                    "kind": kind,
                    "construction": frame.construction if frame else "Gaussian",
                    "coherence": geometry.coherence(matrix.to(context.device)),
                    "welch_bound": geometry.welch_bound(rank, width),
                    "lower_bound": geometry.lower_bound(rank, width),
                    "weakest_input": geometry.weakest_input(matrix),
                }

    def run(self, context: Context) -> Result:
        settings, rank = self.settings, self.settings.rank
        model = settings.load(context.device).requires_grad_(False)
        layers = target_layers(model, settings)
        with scoring.weight_gradients(sampled(layers, settings.capture_layers)) as gradients:
            scoring.backward(model, self.batches(context)[0], settings.micro_batch)
        widths = {width_of(layer) for layer in layers.values()}
        narrower = {
            width for width in (rank + 1, *(rank * 2**k for k in range(1, 16))) if width < min(widths)
        }
        frames = {width: self._kinds(width, context) for width in sorted(widths | narrower)}
        sizes = pd.DataFrame(self._sizes(frames, context))
        sizes["in_model"] = sizes["width"].isin(widths)
        rng, parts = context.rng("capture"), []
        for index, (name, gradient) in enumerate(gradients.items()):
            context.progress((index + 1) / (len(gradients) + 1))
            width = gradient.shape[1]
            facts = {"layer": name, "even_share": min(rank / width, 1), "best": _best_capture(gradient, rank)}
            for kind, frame in frames[width].items():
                captures = _captures(gradient, frame, rank, settings.capture_draws, rng)
                parts.append(pd.DataFrame(facts | {"kind": kind, "capture": captures.double().numpy()}))
        above = bool((sizes["coherence"] >= sizes["lower_bound"] - 1e-9).all())
        tables = {"sizes": sizes, "draws": pd.concat(parts, ignore_index=True)}
        return Result({}, tables, checks={"No coherence is below Welch's or Levenshtein's bound": above})
