"""Quantizes a safetensors checkpoint."""

import functools
import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, require_choice
from hwbed.core.io.csv_writer import csv_bytes
from hwbed.core.io.files import read_text
from hwbed.core.io.json_text import is_json
from hwbed.core.study import unwatched
from hwbed.emu.calibrated.text import LENGTH, SAMPLES
from hwbed.emu.checkpoint import layout, readers
from hwbed.emu.checkpoint.calibrating import Calibration, Progress, Sampling
from hwbed.emu.checkpoint.plan import Layer, plan, whole_groups
from hwbed.emu.checkpoint.source import CONFIG, INDEX, Source, open_source
from hwbed.emu.checkpoint.staging import new_checkpoint, require_empty
from hwbed.emu.checkpoint.targets import Aliases
from hwbed.emu.checkpoint.torch_names import Renamer, empty_model, has_transformers
from hwbed.emu.checkpoint.writer import Writer
from hwbed.emu.formats.block_formats import Format, get_format
from hwbed.emu.models.layers import HEAD
from hwbed.emu.models.nearest import require_budget

if TYPE_CHECKING:
    import pandas as pd

METHODS = ("rtn", "gptq")
_WINDOWS_THAT_SHOW_REACH = 4


def quantize_checkpoint(
    model: str | Path,
    format: str | Format,
    out: str | Path,
    *,
    keep: str | Iterable[str] = (),
    separate_scales: bool = False,
    calibration: str | Path | Iterable[str] | None = None,
    activations: bool = False,
    method: str = "rtn",
    bits: float | None = None,
    samples: int = SAMPLES,
    sample_tokens: int = LENGTH,
    device: str | None = None,
    progress: Callable[[float], None] = unwatched,
) -> "pd.DataFrame":
    """Write a packed checkpoint to the new or empty folder `out`, and return the report on its layers.

    `model` is a folder, an index, a .safetensors file or a Hugging Face id. Layers that vLLM joins share
    a format and a tensor scale, unless `separate_scales`. `progress` gets the share of the work done.

    `activations` has servers round the layers' inputs too. `method` is "rtn", to nearest, or "gptq". With
    `bits`, the most sensitive layers get FP8 or 16 bits, while the mean stays within that budget. These
    three run the model, on `device`, over `samples` windows of `sample_tokens` from `calibration`: the
    path of a plain text, or a list of texts. MXFP4's `activations` need no text.

    The report's `attrs` hold `refused_by`, the readers that will refuse the checkpoint with the reason for
    each, and `calibration_tokens`.
    """
    format, out = get_format(format), Path(out).expanduser()
    require_choice("method", method, METHODS)
    require_count("samples", samples)
    require_count("sample_tokens", sample_tokens)
    if bits is not None:
        require_budget(bits, format)
    needs_peaks = activations and not format.power_of_two_scales
    asked = {"--bits": bits is not None, "--activations": needs_peaks, "--method gptq": method == "gptq"}
    runs = [option for option, is_asked in asked.items() if is_asked]
    if runs and calibration is None:
        raise InputError(
            f"{runs[0]} runs the model on a text. Give one like its work, with --calibration FILE."
        )
    text = "" if calibration is None else _text(calibration)
    require_empty(out)
    source = open_source(model)
    if source.quantization or any(name.endswith(layout.SCALES) for name in source.tensors):
        raise InputError(f"{model} is quantized already. Start from its 16-bit checkpoint.")
    regrouped = functools.partial(whole_groups, fused=not separate_scales)
    layers = regrouped(plan(source, format, keep))
    is_gptq, sampling = method == "gptq", Sampling(text, samples, sample_tokens, device)
    steps = _Steps(progress, peaks=needs_peaks, choose=4 * (bits is not None), gptq=4 * is_gptq, write=1)

    with new_checkpoint(out) as staging:
        place = staging.place
        running = Calibration(source, layers, sampling, staging.folder) if runs else None
        if running and needs_peaks:  # GPTQ finds the peaks again, as it goes.
            running.find_peaks(layers, steps.of("peaks"), _WINDOWS_THAT_SHOW_REACH if is_gptq else None)
            layers = regrouped(_reached(layers, running))
        if running and bits is not None:
            layers = regrouped(running.within_budget(layers, format, bits, activations, steps.of("choose")))
        model_type = str(source.config.get("model_type"))
        contents = readers.Contents(layers, format, activations, separate_scales, model_type)
        writer = Writer(source, contents, place)
        if running and is_gptq:
            for layer, q in running.by_gptq(layers, separate_scales, steps.of("gptq")):
                writer.put(layer, q, method)
        writer.finish(running.peaks(layers) if running else {}, steps.of("write"))
        report = writer.report()
        place(layout.REPORT).write_bytes(csv_bytes(report))
        _write_documents(source, contents, writer, place)
    report.attrs = {
        "refused_by": readers.refusals(contents),
        "calibration_tokens": running.windows.size if running else 0,
    }
    return report


def _text(calibration: str | Path | Iterable[str]) -> str:
    if not isinstance(calibration, str | Path):
        texts = list(calibration)
        if not all(isinstance(text, str) for text in texts):
            raise InputError("calibration must be the path of a plain text, or a list of texts.")
        return "\n\n".join(texts)
    if "\n" in str(calibration) or len(str(calibration)) > 4096:
        raise InputError("calibration is taken as a path. To give the text itself, put it in a list.")
    if is_json(text := read_text(Path(calibration).expanduser())):
        raise InputError("this is JSON, not a plain text. Give its texts as a list.", where=str(calibration))
    return text


class _Steps:
    """Shares one progress bar among steps, by their weights and in the order that they are asked for."""

    def __init__(self, progress: Progress, **weights: int) -> None:
        self._progress, self._weights, self._done = progress, weights, 0

    def of(self, step: str) -> Progress:
        start, weight, total = self._done, self._weights[step], sum(self._weights.values())
        self._done += weight
        return lambda share: self._progress((start + share * weight) / total)


def _reached(layers: Sequence[Layer], running: Calibration) -> list[Layer]:
    peaks = running.peaks(layers)
    reason = "the text does not reach it, so its input has no scale"
    return [layer.kept(reason) if layer.format and layer.name not in peaks else layer for layer in layers]


def _write_documents(
    source: Source, contents: readers.Contents, writer: Writer, place: Callable[[str], Path]
) -> None:
    for companion in source.companions:
        if companion.name not in (CONFIG, layout.MANIFEST):
            shutil.copyfile(companion, place(companion.name))
    documents = {INDEX: writer.index} if len(source.shards) > 1 else {}
    documents[layout.MANIFEST] = writer.manifest().model_dump(exclude_defaults=True)
    # Last, since readers take a folder with a config for a model.
    stated = readers.quantization_config(contents, _aliases(source, contents))
    documents[CONFIG] = source.config | {"quantization_config": stated}
    for name, document in documents.items():
        place(name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _aliases(source: Source, contents: readers.Contents) -> Aliases:
    """Ask transformers what it calls the linear layers that the config must name, since it renames some."""
    named = [
        layer
        for layer in contents.layers
        if layer.is_linear and layer.format != contents.format and layer.kept_because != HEAD
        if layer.unit == layer.name
    ]
    if not named or readers.TRANSFORMERS in readers.refusals(contents) or not has_transformers():
        return {}
    try:
        model = empty_model(source)
    except InputError:  # It cannot build this model, so it has no names for it.
        return {}
    names = Renamer(model).layers(layer.tensor.name for layer in named)
    return {layer.name: names[layer.tensor.name] for layer in named}
