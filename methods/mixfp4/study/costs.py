"""What a million tokens cost in simulation, with each layer in the format that was scored."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from hwbed import emu
from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models import precision as stored
from hwbed.core.models.catalog import load_model
from hwbed.core.models.layers import BF16, Layer, Matrix, Precision
from hwbed.core.models.model import Model
from hwbed.core.study import Context, Result, unwatched
from hwbed.emu.checkpoint.torch_loading import Loaded
from hwbed.emu.models.nearest import Int4, WeightFormat
from hwbed.emu.models.rounded import InputRounding
from hwbed.methods.mixfp4.study.serving import Served, Serving
from hwbed.sim.cost.kernels import kernel_of


def precision_of(format: WeightFormat, inputs: InputRounding | None) -> Precision | None:
    """Return how a GPU would multiply a layer, or None if the simulator knows no way."""
    if isinstance(format, Int4):
        return stored.integers(4, format.block_size, zero_points=False)
    if not isinstance(format, emu.Format):
        return stored.FP8 if inputs else replace(stored.FP8, arithmetic="bf16")
    if format.hadamard_seed is not None:
        return None
    if inputs is None:
        return replace(BF16, name=f"{format.bits_per_value:g}-bit", bits=format.bits_per_value)
    given = inputs.format
    if not isinstance(given, emu.Format) or given.has_integers or len(given.candidates) > 1:
        return None
    if format.power_of_two_scales:
        return replace(stored.NVFP4, bits=format.bits_per_value) if format.block_size == 32 else None
    if not format.fits_kernels:
        return None
    return stored.MIXFP4 if format.has_integers else stored.NVFP4


def with_layers(model: Model, precisions: Mapping[str, Precision], every: Iterable[str]) -> Model:
    """Return the model with these precisions, by torch's names. The rest of `every` layer has 16 bits."""
    by_index: dict[int, dict[str, Precision]] = {}
    for name, precision in (dict.fromkeys(every, BF16) | dict(precisions)).items():
        if found := re.search(r"\.(\d+)\.(.+)", name):
            by_index.setdefault(int(found[1]), {})[found[2]] = precision

    def converted(layer: Layer, own: Mapping[str, Precision]) -> Layer:
        usual = Counter(own.values()).most_common(1)[0][0] if own else BF16

        def dense(matrix: Matrix) -> Precision:  # transformers renames some families' modules.
            fused = f"{matrix.name.rpartition('.')[0]}.{matrix.fused}"
            return own.get(matrix.name) or own.get(fused) or usual

        routed = next((each for name, each in own.items() if ".experts." in f".{name}"), BF16)
        return stored.stored_as(layer, dense, routed)

    layers = [
        (at, converted(each.layer, by_index.get(at, {}))) for each in model.groups for at in each.indices
    ]
    commonest = Counter(precisions.values()).most_common(1)
    return replace(
        model, groups=stored.grouped(layers), quantization=commonest[0][0].name if commonest else ""
    )


def _runs_as_scored(model: Model, gpu: Gpu) -> bool:
    """A GPU with no FP4 product for it would serve a W4A4 checkpoint as W4A16, which is another arm."""
    used = {matrix.precision for matrix in model.matrices()}
    return all(kernel_of(gpu, each).arithmetic == "fp4" for each in used if each.arithmetic == "fp4")


@dataclass(frozen=True)
class Pricing:
    serving: Serving
    model: Model
    """The one that is scored, in 16 bits."""
    layers: tuple[str, ...]
    """Its matrices, as torch names them."""

    def of_layers(
        self, formats: Mapping[str, WeightFormat], inputs: Mapping[str, InputRounding], context: Context
    ) -> Result | None:
        found = {name: precision_of(format, inputs.get(name)) for name, format in formats.items()}
        precisions = {name: each for name, each in found.items() if each}
        if len(precisions) < len(found):
            return None
        return self._simulated(with_layers(self.model, precisions, self.layers), context)

    def of_checkpoint(self, source: str, loaded: Loaded, context: Context) -> Result | None:
        blocks = emu.Checkpoint(source).format
        known: dict[str, WeightFormat] = {blocks.name: blocks, "fp8": "fp8"} if blocks else {}
        if set(loaded.formats.values()) <= known.keys():  # No engine's config can describe some of these.
            return self.of_layers(
                {name: known[each] for name, each in loaded.formats.items()}, loaded.inputs, context
            )
        try:
            served = load_model(source)
        except InputError as error:
            return Result({}, warnings=[f"No cost is shown for {source}: {error.message}"])
        return self._simulated(replace(served, fp8_kv=False), context)  # The cache was scored unrounded.

    def _simulated(self, model: Model, context: Context) -> Result:
        rows, warnings = [], []
        for gpu in self.serving.gpus:
            if not _runs_as_scored(model, gpu):
                continue
            try:
                deployment = self.serving.deployed(gpu, model)
            except InputError as error:
                warnings.append(f"One model has no cost on {gpu.name}: {error.message}")
                continue
            for clients in self.serving.concurrency:
                served = Served(deployment, self.serving.workload, clients)
                metrics = served.run(replace(context, progress=unwatched)).metrics
                seconds = 1e6 * deployment.gpus / metrics["total_token_throughput"]
                rows.append((gpu.name, clients, seconds, metrics["throughput_band"]))
        table = pd.DataFrame(rows, columns=["on_gpu", "with_clients", "gpu_s_per_million_tokens", "band"])
        return Result({}, {"costs": table} if rows else {}, warnings=warnings)
