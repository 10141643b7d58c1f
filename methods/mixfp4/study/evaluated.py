"""The cell that quantizes a model in one way, scores it against its base model, and prices it."""

import functools
import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed import emu
from hwbed.core.errors import InputError
from hwbed.core.study import Context, Result
from hwbed.emu.cuda.backend import KERNEL_FORMATS
from hwbed.emu.cuda.gpu import Gpu
from hwbed.emu.models.inputs import RoundsInput, input_roundings, round_inputs
from hwbed.emu.models.layers import overall
from hwbed.emu.models.matrices import Matrix
from hwbed.emu.models.nearest import WeightFormat, bits_of, name_of
from hwbed.emu.models.recipe import Recipe, Rounding, apply_weights, work_out
from hwbed.emu.models.rounded import InputRounding
from hwbed.emu.models.torch_model import plan_model
from hwbed.methods.mixfp4.study.arms import TWO_PRODUCTS, Arm
from hwbed.methods.mixfp4.study.cells import rotated
from hwbed.methods.mixfp4.study.costs import Pricing
from hwbed.methods.shared.language.model import LanguageModel

_LEAST_SHARE_QUANTIZED = 0.4


@dataclass(frozen=True)
class Subject:
    """What every arm at one point of a sweep shares. Two are equal only if one is a copy of the other."""

    model: LanguageModel = field(compare=False)
    text: NDArray[np.int64] = field(compare=False)
    """All of its windows."""
    windows: int = field(compare=False)
    calibration: NDArray[np.int64] | int = field(compare=False)
    """Windows of another text, or how many to take from this one."""
    layout: emu.Format = field(compare=False)
    """The format with the longest blocks. A layer that it cannot cut is kept in every arm."""
    keep: tuple[str, ...] = field(compare=False)
    separate_scales: bool = field(compare=False)
    uneven: tuple[str, ...] = field(default=(), compare=False)
    """The layers that only `layout` cannot cut."""
    identity: uuid.UUID = field(default_factory=uuid.uuid4, repr=False)

    def plan(self, model: Any) -> list[Matrix]:
        return plan_model(
            model, self.layout, self.keep, activations=False, whole_groups=not self.separate_scales
        )


class _Shared:
    """What a worker keeps from one arm for the next, as each would take as long again to make it."""

    def __init__(self, subject: Subject, context: Context) -> None:
        from hwbed.methods.mixfp4.study.scoring import Base

        order = context.rng("windows").permutation(len(subject.text))
        self.scored, spare = np.sort(order[: subject.windows]), order[subject.windows :]
        self.calibration = subject.calibration
        if isinstance(subject.calibration, int):  # With none to spare, only input scales are taken from it.
            self.calibration = subject.text[(spare if len(spare) else order)[: subject.calibration]]
        self.base = Base(subject.model.load(context.device), subject.text[self.scored])
        self._peaks: dict[object, dict[str, float]] = {}
        self._latest: tuple[Recipe, Rounding] | None = None

    def rounding(self, recipe: Recipe, make: Callable[[], Rounding]) -> Rounding:
        if self._latest is None or self._latest[0] != recipe:
            self._latest = None
            self._latest = recipe, make()
        return self._latest[1]

    def peaks(self, model: Any, layers: list[str], format: emu.Format) -> dict[str, float]:
        from hwbed.emu.calibrated.rounding import input_peaks

        key = None if format.hadamard_seed is None else (format.hadamard_seed, format.block_size)
        if key not in self._peaks:
            formats = dict.fromkeys(layers, format)
            self._peaks[key] = input_peaks(model, self.calibration, formats, device=model.device)
        return self._peaks[key]


@functools.lru_cache(maxsize=1)
def shared(subject: Subject, seed: int, repeat: int, device: str) -> _Shared:
    return _Shared(subject, Context(seed, repeat, device))


def backend_for(format: object, weight: Any, warnings: list[str]) -> str:
    """Return "cuda" where our kernels can round this format on the weight's GPU. The bytes are the same."""
    if not weight.is_cuda or format not in [emu.FORMATS[name] for name in KERNEL_FORMATS]:
        return "numba"
    try:
        Gpu(weight)
    except InputError as error:
        warnings.append(f"Rounding runs on the CPU, which is slower: {error}")
        return "numba"
    return "cuda"


@dataclass(frozen=True)
class Evaluated:
    subject: Subject
    arm: Arm
    format: WeightFormat | None = None
    pricing: Pricing | None = None

    def run(self, context: Context) -> Result:
        common = shared(self.subject, context.seed, context.repeat, context.device)
        if self.arm.checkpoint is not None:
            return self._checkpoint(self.arm.checkpoint.source, common, context)
        if self.format is not None:
            return self._recipe(self.format, common, context)
        scores = self._scores(None, {}, common, context)
        return _joined(scores, self.pricing.of_layers({}, {}, context) if self.pricing else None)

    def _checkpoint(self, source: str, common: _Shared, context: Context) -> Result:
        loaded = emu.load_checkpoint(source)
        scores = self._scores(loaded.model.to(context.device), loaded.inputs, common, context)
        costs = self.pricing.of_checkpoint(source, loaded, context) if self.pricing else None
        return _joined(scores, Result({"bits_per_weight": loaded.bits_per_weight}), costs)

    def _recipe(self, format: WeightFormat, common: _Shared, context: Context) -> Result:
        subject, arm, warnings = self.subject, self.arm, list[str]()
        if isinstance(format, emu.Format):
            format = rotated(format, arm.rotated, context)
        model = subject.model.load(context.device)
        matrices = subject.plan(model)
        backend = backend_for(format, matrices[0].parameter, warnings)
        # Only a budget depends on the scheme, so W4A16 and W4A4 otherwise share their weights.
        recipe = Recipe(
            format, arm.method, arm.bits, arm.rounds_inputs and bool(arm.bits), subject.separate_scales
        )
        options: dict[str, Any] = {"backend": backend, "device": context.device}
        rounding = common.rounding(
            recipe, lambda: work_out(model, matrices, recipe, common.calibration, **options)
        )
        inputs = self._inputs(model, format, rounding, common) if arm.rounds_inputs else {}
        report = apply_weights(matrices, rounding, backend)
        formats = {name: each for name, each in rounding.formats.items() if each}
        report["layer_format"] = [
            name_of(formats[name]) if name in formats else "" for name in report["layer"]
        ]

        share = report["values"][report["quantized"]].sum() / sum(p.numel() for p in model.parameters())
        if share < _LEAST_SHARE_QUANTIZED and arm.bits is None:
            warnings.append(f"Only {share:.0%} of the weights are quantized; tables/layers.csv says why.")
        metrics = {
            "bits_per_weight": _mean_bits(matrices, formats),
            **overall(report),
            "share_quantized": share,
        }
        costs = self.pricing.of_layers(formats, inputs, context) if self.pricing else None
        own = Result(metrics, {"layers": report}, warnings=warnings)
        return _joined(self._scores(model, inputs, common, context), own, costs)

    def _inputs(
        self, model: Any, format: WeightFormat, rounding: Rounding, common: _Shared
    ) -> dict[str, InputRounding]:
        """Call this before the weights are rounded."""
        formats, peaks = dict(rounding.formats), rounding.peaks
        if isinstance(format, emu.Format):
            own = emu.FORMATS["nvfp4"] if self.arm.scheme == TWO_PRODUCTS else format
            formats = {name: own if each == format else each for name, each in formats.items()}
            if self.arm.method == "rtn" and not own.power_of_two_scales:
                peaks = common.peaks(model, list(formats), own)
        return input_roundings(formats, peaks, separate_scales=self.subject.separate_scales)

    def _scores(
        self, model: Any, inputs: Mapping[str, InputRounding], common: _Shared, context: Context
    ) -> Result:
        taps, warnings = dict[str, RoundsInput](), list[str]()
        for format in {each.format for each in inputs.values()}:
            own = {name: each for name, each in inputs.items() if each.format == format}
            taps |= round_inputs(model, own, backend_for(format, next(model.parameters()), warnings))
        table = common.base.score(model, context.progress)
        table.insert(0, "window", common.scored)
        metrics = {
            "perplexity": np.exp(table["loss"].mean()),
            "kl": table["kl"].mean(),
            "top_token_agreement": table["agreement"].mean(),
        }
        # An expert that is a module of its own is not called if no token chooses it.
        unreached = [name for name, tap in taps.items() if not tap.was_reached]
        unreached = [name for name in unreached if not re.search(r"experts\.\d+\.", name)]
        if unreached:
            warnings.append(
                f"The inputs of {len(unreached):,} layers, such as {min(unreached)}, cannot be reached and "
                "were not rounded. So W4A4 gets no verdict."
            )
        return Result(metrics | {"unrounded_inputs": len(unreached)}, {"windows": table}, warnings=warnings)


def _mean_bits(matrices: list[Matrix], formats: Mapping[str, WeightFormat]) -> float:
    """As a checkpoint's: over what is quantized, and the other matrices of numbered layers."""
    counted = [each for each in matrices if each.name in formats or re.search(r"\.\d+\.", each.name)]
    bits = [bits_of(formats.get(each.name), each.weight.shape[-1]) for each in counted]
    return float(np.average(bits, weights=[each.weight.numel() for each in counted]))


def _joined(first: Result, *others: Result | None) -> Result:
    for other in filter(None, others):
        tables: dict[str, pd.DataFrame] = {**first.tables, **other.tables}
        warnings = list(dict.fromkeys([*first.warnings, *other.warnings]))
        first = replace(first, metrics={**first.metrics, **other.metrics}, tables=tables, warnings=warnings)
    return first
