"""Runs the algorithms of `emu.calibrated` on a checkpoint's model, and gives their results by its layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.emu.arrays import as_floats
from hwbed.emu.calibrated.text import calibration_windows
from hwbed.emu.checkpoint.experts import expert_of
from hwbed.emu.checkpoint.plan import Layer
from hwbed.emu.checkpoint.safe_loading import load_weights, loading
from hwbed.emu.checkpoint.source import Source
from hwbed.emu.checkpoint.torch_names import Renamer, architecture
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.models.rounded import LayerFormat
from hwbed.emu.quantized import Quantized

Progress = Callable[[float], None]
_TORCH_TYPES = {"BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class Sampling:
    text: str
    samples: int
    tokens: int
    device: str | None


class Calibration:
    """A checkpoint's model, with windows of a text to run it on. Weights may be kept in `scratch`."""

    def __init__(self, source: Source, layers: Sequence[Layer], sampling: Sampling, scratch: Path) -> None:
        kind, config = architecture(source)
        from hwbed.emu.checkpoint.on_disk import weights_on_disk
        from hwbed.emu.models.devices import usable_device

        self._device = usable_device(sampling.device)
        if config.is_encoder_decoder or kind.main_input_name != "input_ids":
            raise InputError(f"a text alone cannot calibrate {source.name}, which is a {kind.__name__}.")
        with loading(f"the tokenizer of {source.name}") as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
        longest = getattr(config.get_text_config(), "max_position_embeddings", None) or sampling.tokens
        length = min(sampling.tokens, longest, int(tokenizer.model_max_length))
        self.windows = calibration_windows(tokenizer, sampling.text, sampling.samples, length)
        stored, *others = {layer.tensor.dtype for layer in layers if layer.format}
        dtype = "float32" if others else _TORCH_TYPES.get(stored, "float32")
        with loading(source.name), weights_on_disk(scratch):
            self._model = load_weights(kind, str(source.folder), dtype).eval()
        if self.windows.max() >= self._model.get_input_embeddings().weight.shape[0]:
            raise InputError(f"the tokenizer of {source.name} is another model's.")
        self._names = Renamer(self._model).layers({layer.tensor.name for layer in layers})
        self._peaks: dict[str, float] = {}

    def _modules(self, layer: Layer) -> list[str]:
        return self._names[layer.tensor.name]

    def _formats(self, layers: Sequence[Layer]) -> dict[str, LayerFormat]:
        from hwbed.emu.models.matrices import find_matrices

        usable = {each.name for each in find_matrices(self._model) if not each.kept_because}
        return {
            name: layer.format
            for layer in layers
            if layer.format
            for name in self._modules(layer)
            if name in usable
        }

    def within_budget(
        self, layers: Sequence[Layer], format: Format, bits: float, activations: bool, progress: Progress
    ) -> list[Layer]:
        """Return the layers, with the most sensitive in FP8 or kept."""
        from hwbed.emu.calibrated.budget import choose_formats

        chosen = choose_formats(
            self._model,
            self.windows,
            list(self._formats(layers)),
            format,
            bits,
            activations=activations,
            device=self._device,
            progress=progress,
        )

        def settled(layer: Layer) -> Layer:
            if not layer.format:
                return layer
            given = next((chosen[name] for name in self._modules(layer) if name in chosen), layer.format)
            return replace(layer, format=given) if given else layer.kept("it is among the most sensitive")

        return [settled(layer) for layer in layers]

    def find_peaks(self, layers: Sequence[Layer], progress: Progress, windows: int | None = None) -> None:
        from hwbed.emu.calibrated.rounding import input_peaks

        formats = self._formats(layers)
        self._peaks = input_peaks(
            self._model, self.windows[:windows], formats, device=self._device, progress=progress
        )

    def peaks(self, layers: Sequence[Layer]) -> dict[str, float]:
        """Return the largest input of each layer that the text has reached."""
        found = {
            layer.name: [self._peaks[name] for name in self._modules(layer) if name in self._peaks]
            for layer in layers
        }
        return {name: max(peaks) for name, peaks in found.items() if peaks}

    def by_gptq(
        self, layers: Sequence[Layer], separate_scales: bool, progress: Progress
    ) -> Iterator[tuple[Layer, Quantized]]:
        """Yield each 4-bit layer that the text reaches. `peaks` then has the inputs that GPTQ saw."""
        from hwbed.emu.calibrated.rounding import gptq_layers
        from hwbed.emu.models.matrices import find_matrices

        weights = {each.name: each for each in find_matrices(self._model)}
        held: dict[tuple[str, int | None], list[Layer]] = {}
        for layer in layers:
            expert = expert_of(layer.name)
            for name in self._modules(layer) if isinstance(layer.format, Format) else ():
                is_stack = expert is not None and weights[name].weight.ndim == 3
                held.setdefault((name, expert.number if expert and is_stack else None), []).append(layer)
        pieces: dict[str, list[tuple[NDArray[Any], Quantized]]] = {}
        for rounded in gptq_layers(
            self._model,
            self.windows,
            self._formats(layers),
            separate_scales=separate_scales,
            peaks=self._peaks,
            device=self._device,
            progress=progress,
        ):
            assert isinstance(rounded.weight, Quantized)
            original = as_floats(weights[rounded.layer].part(rounded.expert), rounded.layer)
            for layer in held.get((rounded.layer, rounded.expert), ()):
                pieces.setdefault(layer.name, []).append((original, rounded.weight.to_host()))
                if len(pieces[layer.name]) == len(self._modules(layer)):
                    yield layer, _own_rows(layer, pieces.pop(layer.name))


def _own_rows(layer: Layer, pieces: Sequence[tuple[NDArray[Any], Quantized]]) -> Quantized:
    """Return a layer's bytes, out of the model's matrices that hold it, each given with its rounding.

    transformers may join, split or reorder a tensor's rows as it loads, so each row is found by its values.
    """
    originals, rounded = zip(*pieces, strict=True)
    places = {row.tobytes(): place for place, row in enumerate(np.concatenate(originals))}
    rows = [places.get(row.tobytes(), -1) for row in layer.read().astype(originals[0].dtype)]
    if -1 in rows or len({float(q.tensor_scale) for q in rounded}) > 1:
        raise InputError(
            f"transformers rearranges {layer.name} as it loads, so that GPTQ's result does not fit the "
            "checkpoint. Use --method rtn, or --keep that layer."
        )
    payload = np.concatenate([q.payload for q in rounded])[rows]
    scales = np.concatenate([q.row_scales for q in rounded])[rows]
    return Quantized(payload, scales, rounded[0].tensor_scale, rounded[0].format, layer.name)
