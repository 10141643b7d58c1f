"""Lays out the cells that score a model. Bad models, texts and checkpoints are refused here."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.core.errors import InputError, about
from hwbed.core.io.files import read_text
from hwbed.core.models.model import Model
from hwbed.emu.models.nearest import Int4, WeightFormat, require_budget
from hwbed.methods.mixfp4.study.arms import BASELINE_SCHEMES, NO_FORMAT, TWO_PRODUCTS, Arm
from hwbed.methods.mixfp4.study.costs import Pricing
from hwbed.methods.mixfp4.study.evaluated import Evaluated, Subject
from hwbed.methods.mixfp4.study.perplexity import text_windows
from hwbed.methods.mixfp4.study.settings import MixFp4
from hwbed.methods.shared.language.records import calibration_texts, python_reference

_INT4_GROUPS = (128, 64, 32, 16, 8)
_SHAPE = ("vocab_size", "hidden_size", "num_hidden_layers")


def evaluations(settings: MixFp4, served: Model | None) -> list[Evaluated]:
    """`served` is the model as the simulator knows it, if its cost is wanted."""
    text = read_text(settings.text.path) if settings.text else python_reference()
    with about("model"):
        longest, tokenizer = settings.model.most_tokens(), settings.model.tokenizer()
        model = settings.model.load("cpu", "auto")
    if settings.window_tokens > longest:
        raise InputError(f"{settings.model.name} reads at most {longest:,} tokens.", key=("window_tokens",))
    with about("text"):
        windows = text_windows(tokenizer, text, settings.window_tokens)
    if windows.max() >= model.get_input_embeddings().num_embeddings or windows.min() == windows.max():
        raise InputError("its tokenizer is missing, or is another model's.", key=("model",))
    arms = settings.arms()
    if len(arms) == 1:
        raise InputError("there is nothing to score. Give formats, recipes or checkpoints.", key=("formats",))
    _check_recipes(settings)
    _check_checkpoints(settings, model.config)

    # Formats are compared on the same layers, so what one cannot cut into blocks is kept in all.
    names = [arm.format for arm in arms[1:] if not arm.checkpoint and arm.format not in BASELINE_SCHEMES]
    layouts = sorted(map(settings.format, names or ["nvfp4"]), key=lambda each: each.block_size)
    calibration = _calibration(settings, tokenizer, len(windows) - settings.windows)
    subject = Subject(
        settings.model,
        windows,
        settings.windows,
        calibration,
        layouts[-1],
        settings.keep,
        settings.separate_scales,
    )
    with about("keep" if settings.keep else "model"):
        plan = subject.plan(model)
    finest = replace(subject, layout=layouts[0]).plan(model)
    uneven = [
        each.name
        for each, other in zip(plan, finest, strict=True)
        if each.kept_because and not other.kept_because
    ]
    subject = replace(subject, uneven=tuple(uneven))
    widths = [each.weight.shape[-1] for each in plan if not each.kept_because]
    int4 = Int4(next(size for size in _INT4_GROUPS if not any(width % size for width in widths)))
    pricing = Pricing(settings.serving, served, tuple(each.name for each in plan)) if served else None
    return [Evaluated(subject, arm, _format(arm, settings, int4), pricing) for arm in arms]


def _format(arm: Arm, settings: MixFp4, int4: Int4) -> WeightFormat | None:
    if arm.checkpoint or arm.format == NO_FORMAT:
        return None
    return int4 if arm.format == "int4" else "fp8" if arm.format == "fp8" else settings.format(arm.format)


def _calibration(settings: MixFp4, tokenizer: Any, spare_windows: int) -> NDArray[np.int64] | int:
    own = settings.calibration
    if own.text is not None:
        text = "\n\n".join(calibration_texts(own.text.path))
        with about("calibration"):
            return emu.calibration_windows(tokenizer, text, own.windows, settings.window_tokens)
    if spare_windows <= 0 and any(arm.method == "gptq" or arm.bits for arm in settings.arms()):
        raise InputError(
            "GPTQ and a budget must not learn from the windows that score them, and the text has no others. "
            "Give a calibration text, or lower `windows`.",
            key=("calibration",),
        )
    return own.windows


def _check_recipes(settings: MixFp4) -> None:
    for index, recipe in enumerate(settings.recipes):
        if recipe.format in BASELINE_SCHEMES:
            continue
        format = settings.format(recipe.format)
        if recipe.bits is not None:
            with about("recipes", index, "bits"):
                require_budget(recipe.bits, format)
        if recipe.scheme == TWO_PRODUCTS and format.block_size % 16:
            raise InputError("NVFP4 inputs need blocks of 16 or more.", key=("recipes", index, "scheme"))


def _check_checkpoints(settings: MixFp4, config: Any) -> None:
    for index, each in enumerate(settings.checkpoints):
        with about("checkpoints", index):
            checkpoint = emu.Checkpoint(each.source)
            checkpoint.inputs  # noqa: B018  It refuses a scheme that cannot be emulated.
            own = type(config).from_dict(checkpoint.source.config).get_text_config()
            for key in _SHAPE:
                theirs, ours = (getattr(side, key, None) for side in (own, config.get_text_config()))
                if theirs != ours:
                    raise InputError(
                        f"its {key} is {theirs}, and {settings.model.name}'s is {ours}. "
                        "Set `model` to the one that it was made from."
                    )
