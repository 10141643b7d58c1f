"""The hardware view's jobs: fitting a potential with both streams, and a network as large without."""

from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from hwbed.core.io.code_setting import Code
from hwbed.core.study import Context
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.triforces.descent import Descent
from hwbed.methods.triforces.fitting import _losses
from hwbed.methods.triforces.frames import Frame, element_counts
from hwbed.methods.triforces.study import alloys, splits
from hwbed.methods.triforces.study.curves import model_of
from hwbed.methods.triforces.study.settings import Triforces


def sample_of(settings: Triforces, context: Context) -> list[Frame]:
    """Return one batch of labelled structures."""
    count = min(settings.training.batch, max(settings.sizes))
    if settings.data:
        return splits.corpus_of(settings).training_set(count, context)
    return alloys.generated("train", count, settings.generated.elements, settings.architecture.cutoff)


def jobs(settings: Triforces, context: Context) -> Jobs:
    frames, plan = sample_of(settings, context), settings.training
    present = torch.from_numpy(element_counts(frames).any(0))
    # Another package's network, or the user's, may read its tensors' values, so it gets real ones.
    is_foreign = isinstance(settings.network, Code) or settings.network == "mace"
    device = "cpu" if is_foreign and context.device == "meta" else context.device

    def fitting(arm: str, batch: int) -> Call:
        model = model_of(settings, settings.network, arm, replace(context, device="cpu"))
        model.seen[present] = model.fitted[present] = True
        losses, own = partial(_losses, model.to(device), plan), list(islice(cycle(frames), batch))
        return Call(
            Descent(model, losses, own, plan.model_copy(update={"batch": batch}), context.rng("batches")).step
        )

    atoms = np.mean([len(frame.atoms) for frame in frames])
    terms = Terms(
        method="TriForces",
        baseline="a plain network of its size",
        job=f"{plan.steps:,} steps of {len(frames):,} structures of {atoms:,.0f} atoms",
        batch_key="training.batch",
        batch=len(frames),
        gain="^With .* error is lower with both streams than with the parameter-matched baseline$",
        left_out="pretraining, neighbour lists and evaluation",
    )
    return Jobs(
        terms,
        [
            Step("fitting with both streams", partial(fitting, "both"), method=plan.steps),
            Step("fitting the matched baseline", partial(fitting, "matched"), baseline=plan.steps),
        ],
    )
