"""Turns the `mixfp4` study's settings into cells. Bad models and texts are refused here, before any runs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hwbed.core.errors import InputError, about
from hwbed.core.models.catalog import load_model
from hwbed.core.models.model import Model
from hwbed.core.models.precision import MIXFP4
from hwbed.core.study import Cell, Context, Metric, Result, Study
from hwbed.methods.mixfp4.study.arms import TWO_PRODUCTS, UNQUANTIZED
from hwbed.methods.mixfp4.study.cells import Crest, Sampled
from hwbed.methods.mixfp4.study.distributions import DISTRIBUTIONS
from hwbed.methods.mixfp4.study.evaluated import Evaluated
from hwbed.methods.mixfp4.study.evaluations import evaluations
from hwbed.methods.mixfp4.study.serving import Served
from hwbed.methods.mixfp4.study.settings import MixFp4
from hwbed.methods.mixfp4.study.summary import summarize
from hwbed.sim.cost.kernels import kernel_of

_LABELS = (
    "part",
    "format",
    "scheme",
    "rotated",
    "method",
    "budget_bits",
    "distribution",
    "served_model",
    "gpu",
    "clients",
)


def _cell(work: Any, part: str, **labels: Any) -> Cell:
    return Cell(work, dict.fromkeys(_LABELS) | {"part": part} | labels)


def _qsnr(settings: MixFp4) -> Iterator[Cell]:
    rotations = (False, True) if settings.hadamard else (False,)
    for rotated, distribution, name in itertools.product(rotations, DISTRIBUTIONS, settings.formats):
        work = Sampled(distribution, settings.values, settings.format(name), rotated)
        yield _cell(work, "qsnr", format=name, rotated=rotated, distribution=distribution)


def _crest(settings: MixFp4) -> Iterator[Cell]:
    yield _cell(Crest(settings.values, settings.format("mixfp4").block_size), "crest")


def _perplexity(settings: MixFp4) -> Iterator[Cell]:
    for work in evaluations(settings, _own_model(settings) if "serving" in settings.parts else None):
        arm = work.arm
        labels = {"format": arm.format, "scheme": arm.scheme, "rotated": arm.rotated}
        method = arm.method if work.format else None  # A checkpoint does not say how it was made.
        yield _cell(work, "perplexity", **labels, method=method, budget_bits=arm.bits)


def _own_model(settings: MixFp4) -> Model | None:
    try:
        return replace(load_model(settings.model.source), name=settings.model.name)
    except InputError as error:  # The simulator knows fewer families than transformers does.
        if not settings.serving.models and settings.parts == ("serving",):
            raise InputError(error.message, key=("model",)) from error
        return None


def _serving(settings: MixFp4) -> Iterator[Cell]:
    serving, bits = settings.serving, settings.served_bits
    models = {model.name: model for model in filter(None, (_own_model(settings), *serving.models))}
    deployments = []
    has_kernel = "mixfp4" in settings.formats and settings.format("mixfp4").fits_kernels
    with about("serving", dropping=("model",)):  # The serving keys have no `model`.
        for model, gpu in itertools.product(models.values(), serving.gpus):
            schemes = [scheme for scheme in settings.schemes if scheme != "w4a4" or gpu.tflops.fp4]
            if has_kernel and "w4a4" in schemes and kernel_of(gpu, MIXFP4).arithmetic == "fp4":
                schemes.append(TWO_PRODUCTS)
            for scheme in (UNQUANTIZED, *(schemes or ["w4a16"])):
                deployments.append((scheme, serving.deployment(gpu, model, scheme, bits)))
        serving.workload.require_servable(deployment for _, deployment in deployments)
    for (scheme, deployment), clients in itertools.product(deployments, serving.concurrency):
        labels = {"scheme": scheme, "served_model": deployment.model.name, "gpu": deployment.gpu.name}
        yield _cell(Served(deployment, serving.workload, clients), "serving", **labels, clients=clients)


def cells_of(settings: MixFp4) -> list[Cell]:
    parts = {"qsnr": _qsnr, "crest": _crest, "serving": _serving, "perplexity": _perplexity}
    cells = [cell for name, part in parts.items() if name in settings.parts for cell in part(settings)]
    if not cells:
        raise InputError("with no format, the qsnr part has nothing to run.", key=("formats",))
    return cells


def run(work: Sampled | Crest | Evaluated | Served, context: Context) -> Result:
    return work.run(context)


STUDY = Study(
    settings=MixFp4,
    cells=cells_of,
    run=run,
    summarize=summarize,
    basis="emulated",
    metrics=(
        Metric("kl", "KL from the base model (nats a token)", higher_is_better=False),
        Metric("perplexity", "Perplexity", higher_is_better=False),
        Metric("qsnr_db", "QSNR (dB)", higher_is_better=True),
    ),
    rivals="format",
    uses_device=True,
)
