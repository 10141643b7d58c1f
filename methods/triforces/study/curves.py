"""The cells that train one arm on each number of structures."""

import copy
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.io.code_setting import Code
from hwbed.core.study import Context, Result
from hwbed.methods.shared.torch_setup import seed_of, seeded
from hwbed.methods.triforces.fitting import fitting, reference_energies, undetermined
from hwbed.methods.triforces.frames import Frame
from hwbed.methods.triforces.model import Model, parameter_count
from hwbed.methods.triforces.physics import check_physics
from hwbed.methods.triforces.prediction import Prediction, evaluate, mean_errors
from hwbed.methods.triforces.pretraining import pretrain
from hwbed.methods.triforces.study.settings import ARMS, Triforces
from hwbed.methods.triforces.study.splits import corpus_of

_TRACE_POINTS = 25
_MOST_WIDENING = 8


def model_of(settings: Triforces, network: str | Code, arm: str, context: Context) -> Model:
    """Arms of one width start from the same interaction network."""
    made = network.load() if isinstance(network, Code) else network
    plain, seed = settings.architecture, seed_of(context, "weights")

    def build(streams: Sequence[str], width: int, device: str = "cpu") -> Model:
        sizes = plain if streams else plain.model_copy(update={"width": width, "heads": 1})
        return Model(made, sizes, streams=streams, local=settings.is_local, seed=seed, device=device)

    width = plain.width
    if arm == "matched":  # The narrowest with at least as many parameters. A user's network may have heads.
        widths = range(width, _MOST_WIDENING * width, plain.heads if isinstance(network, Code) else 1)
        goal = parameter_count(build(ARMS["both"], width))
        width += widths.step * bisect_left(widths, goal, key=lambda each: parameter_count(build((), each)))
    return build(ARMS[arm], width, context.device)


def stage(context: Context, index: int, count: int) -> Callable[[float], None]:
    return lambda share: context.progress((index + share) / count)


def pretrained(
    model: Model, frames: Sequence[Frame], settings: Triforces, context: Context, index: int, stages: int
) -> pd.DataFrame:
    """Pretrain, as one of a cell's stages. Return the losses' running means."""
    with seeded(context, "dropout"):  # A user's network may have some.
        seed, progress = seed_of(context, "pretraining"), stage(context, index, stages)
        history = pretrain(model, frames, settings.pretraining, seed=seed, progress=progress)
    return history.groupby(np.arange(len(history)) * _TRACE_POINTS // len(history)).mean()


@dataclass(frozen=True)
class Curve:
    settings: Triforces
    network: str | Code
    arm: str
    sizes: tuple[int, ...]
    is_saved: bool = False

    def run(self, context: Context) -> Result:
        settings, corpus, tables = self.settings, corpus_of(self.settings), {}
        start, before = model_of(settings, self.network, self.arm, context), int(self.arm == "pretrained")
        stages = before + len(self.sizes)
        if before:
            tables["pretraining"] = pretrained(start, corpus.unlabelled, settings, context, 0, stages)
        rows: list[dict[str, Any]] = []
        for index, size in enumerate(self.sizes):
            model, began = copy.deepcopy(start), time.process_time()
            with seeded(context, "dropout"):
                frames, progress = corpus.training_set(size, context), stage(context, before + index, stages)
                fitting(model, frames, settings.training, seed_of(context, "batches")).run(progress)
            cost = {"parameters": parameter_count(model), "cpu_seconds": time.process_time() - began}
            for name, tested in corpus.tests.items():
                rows.append({"structures": size, "set": name, **evaluate(model, tested), **cost})
        smallest = min(corpus.tests["test"], key=lambda frame: (not frame.atoms.pbc.any(), len(frame.atoms)))
        tables |= {"errors": pd.DataFrame(rows), "physics": check_physics(model, smallest.atoms)}
        files = {"model.safetensors": model._bytes()} if self.is_saved and not context.repeat else {}
        last = rows[-len(corpus.tests)]
        return Result({key: value for key, value in last.items() if key != "set"}, tables, files)


@dataclass(frozen=True)
class Linear:
    """The simplest baseline: an energy for each element, and no forces."""

    settings: Triforces

    def run(self, context: Context) -> Result:
        corpus, rows, warnings = corpus_of(self.settings), [], []
        for size in sorted(self.settings.sizes):
            references = reference_energies(training := corpus.training_set(size, context))
            if message := undetermined(training):
                warnings.append(f"With {size} structures: {message}")
            for name, frames in corpus.tests.items():
                guesses = [Prediction(references[f.numbers], np.zeros(3), np.zeros((3, 3))) for f in frames]
                rows.append({"structures": size, "set": name, **mean_errors(frames, guesses)})
        if corpus.copies:
            copies = f"{corpus.copies} structures are copies of test structures"
            warnings.append(f"{copies}, and were left out of all training.")
        return Result({}, {"errors": pd.DataFrame(rows)}, warnings=warnings)
