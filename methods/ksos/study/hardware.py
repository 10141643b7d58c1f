"""The hardware view's jobs: tuning and fitting asymmetric bands, and symmetric ones alone."""

import math
import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from hwbed.core.study import Context
from hwbed.methods.ksos.bands import fit_bands
from hwbed.methods.ksos.dual import Weights
from hwbed.methods.ksos.inputs import BandInputs
from hwbed.methods.ksos.kernel import FeatureMap
from hwbed.methods.ksos.study import arms, claims
from hwbed.methods.ksos.study.problems import problems_of
from hwbed.methods.ksos.study.settings import KsosConformal
from hwbed.methods.ksos.tuning import FEATURES_ON_A_GPU, out_of_fold
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms


def jobs(settings: KsosConformal, context: Context) -> Jobs:
    """The first problem's centred y stands in for the residuals."""
    problem, device = problems_of(settings)[0], context.device
    train, _ = problem.draw(context.rng("steps"))
    x, y = BandInputs(None, train.x, train.y)(train.x), (train.y - train.y.mean()) / train.y.std()
    scale = settings.length_scales[len(settings.length_scales) // 2]
    width = sorted(settings.width_weights)[len(settings.width_weights) // 2]

    def tuning(penalties: Sequence[float], count: int) -> Call:
        chosen = np.arange(count) % len(y)
        rows, residuals = (torch.as_tensor(each[chosen], device=device) for each in (x, y))
        features = FeatureMap.of(rows, scale, settings.rank, context.rng("steps"))(rows)
        folds = torch.arange(count, device=device).tensor_split(settings.folds)
        weights = Weights(width)
        return Call(partial(out_of_fold, features, residuals, penalties, folds, weights, FEATURES_ON_A_GPU))

    def fitting(penalty: float, count: int) -> Call:
        chosen = np.arange(count) % len(y)
        fit = partial(fit_bands, length_scale=scale, penalty=penalty, rank=settings.rank, device=device)
        return Call(partial(fit, x[chosen], y[chosen], width_weight=width))

    scales, penalties = len(settings.length_scales), (*settings.penalties, math.inf)
    scales += min(scales, 2) * (len(settings.width_weights) - 1)  # Each further weight tries two.
    terms = Terms(
        method="kSoS",
        baseline=arms.SYMMETRIC,
        job=f"tuning and fitting bands on {len(y):,} rows of {problem.name}",
        batch_key="benchmark.train_rows" if problem.table is None else "training rows",
        batch=len(y),
        least_batch=max(2 * settings.rank, 2 * settings.folds),
        gain=f"^{re.escape(claims.statement(problem.name, arms.SYMMETRIC))}$",
        left_out="the regressor, the kernel's features and the choice among candidates",
    )
    return Jobs(
        terms,
        [
            Step("tuning a length scale", partial(tuning, penalties), method=scales),
            Step("tuning a length scale, symmetric", partial(tuning, [math.inf]), baseline=scales),
            Step("fitting the bands", partial(fitting, min(penalties)), method=1),
            Step("fitting the bands, symmetric", partial(fitting, math.inf), baseline=1),
        ],
    )
