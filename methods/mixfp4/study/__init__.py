"""Turns the `mixfp4` study's settings into cells. Bad models and texts are refused here, before any runs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hwbed.core.errors import InputError, about
from hwbed.core.io.files import read_text
from hwbed.core.models.catalog import load_model
from hwbed.core.models.precision import MIXFP4
from hwbed.core.study import Cell, Context, Metric, Result, Study
from hwbed.emu.models.torch_model import plan_model
from hwbed.methods.mixfp4.study.cells import Crest, Evaluated, Sampled
from hwbed.methods.mixfp4.study.distributions import DISTRIBUTIONS
from hwbed.methods.mixfp4.study.perplexity import text_windows
from hwbed.methods.mixfp4.study.serving import TWO_PRODUCTS, UNQUANTIZED, Served
from hwbed.methods.mixfp4.study.settings import MixFp4
from hwbed.methods.mixfp4.study.summary import summarize
from hwbed.methods.mixfp4.study.tables import NO_FORMAT
from hwbed.methods.shared.language.records import python_reference
from hwbed.sim.cost.kernels import kernel_of

_LABELS = ("part", "format", "scheme", "rotated", "distribution", "served_model", "gpu", "clients")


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
    text = read_text(settings.text.path) if settings.text else python_reference()
    with about("model"):
        longest, tokenizer = settings.model.most_tokens(), settings.model.tokenizer()
        model = settings.model.load("cpu")
    if settings.window_tokens > longest:
        raise InputError(f"{settings.model.name} reads at most {longest:,} tokens.", key=("window_tokens",))
    with about("text"):
        windows = text_windows(tokenizer, text, settings.window_tokens)
    if windows.max() >= model.get_input_embeddings().num_embeddings or windows.min() == windows.max():
        raise InputError("its tokenizer is missing, or is another model's.", key=("model",))
    with about("keep" if settings.keep else "model"):
        formats = map(settings.format, settings.formats)
        plans = [plan_model(model, format, settings.keep, activations=False) for format in formats]
    # Formats are compared on the same layers, so what one cannot cut into blocks is kept in all.
    kept = [{layer.name for layer in plan if layer.kept_because} for plan in plans]
    uneven = sorted(set.union(*kept) - set.intersection(*kept))

    plain = Evaluated(settings.model, windows, settings.windows, keep=(*settings.keep, *uneven))
    yield _cell(plain, "perplexity", format=NO_FORMAT, scheme=UNQUANTIZED, rotated=False)
    arms = [(scheme, False) for scheme in settings.schemes]
    if settings.hadamard:
        arms.append((settings.schemes[-1], True))
    for (scheme, rotated), name in itertools.product(arms, settings.formats):
        work = replace(plain, format=settings.format(name), activations=scheme == "w4a4", hadamard=rotated)
        yield _cell(work, "perplexity", format=name, scheme=scheme, rotated=rotated)


def _serving(settings: MixFp4) -> Iterator[Cell]:
    serving, bits = settings.serving, settings.served_bits
    models, own = {model.name: model for model in serving.models}, settings.model
    try:
        models = {own.name: replace(load_model(own.source), name=own.name)} | models
    except InputError as error:  # The simulator knows fewer families than transformers does.
        if not models and settings.parts == ("serving",):
            raise InputError(error.message, key=("model",)) from error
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
    return [cell for name, part in parts.items() if name in settings.parts for cell in part(settings)]


def run(work: Sampled | Crest | Evaluated | Served, context: Context) -> Result:
    return work.run(context)


STUDY = Study(
    settings=MixFp4,
    cells=cells_of,
    run=run,
    summarize=summarize,
    basis="emulated",
    metrics=(
        Metric("perplexity", "Perplexity", higher_is_better=False),
        Metric("qsnr_db", "QSNR (dB)", higher_is_better=True),
    ),
    rivals="format",
    uses_device=True,
)
