"""What `hwbed quantize` says of its work."""

import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from hwbed.emu.checkpoint import layout
from hwbed.emu.checkpoint.loading import Checkpoint
from hwbed.emu.checkpoint.readers import TRANSFORMERS, VLLM
from hwbed.emu.checkpoint.source import CONFIG
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.models.layers import overall
from hwbed.emu.scaled import FP8

_MOST_NAMED = 3


def account(report: pd.DataFrame, format: Format, out: Path, *, had_text: bool) -> Iterator[str]:
    done, kept = report[report["quantized"]], report[~report["quantized"]]
    stated = json.loads((out / CONFIG).read_text(encoding="utf-8"))["quantization_config"]
    yield from _formats(report, format, "input_activations" in stated["config_groups"]["group_0"])
    if tokens := report.attrs["calibration_tokens"]:
        yield f"Calibrated on {tokens:,} tokens."
    elif had_text:
        yield "The text was not needed. It is for --method gptq, --bits and NVFP4's --activations."
    if (done["method"] == "gptq").any():
        yield "GPTQ lowers the error of the layers' outputs, and so raises that of their weights."
        if len(missed := done[(done["method"] != "gptq") & (done["format"] != FP8)]):
            yield f"Rounded {_some(missed['layer'])} to nearest: the text does not reach them."
    worst, total = done.sort_values("qsnr_db").iloc[0], overall(report)
    share = f", with {total['e1m2_share']:.1%} of blocks in E1M2" if format.has_integers else ""
    yield f"Emulated QSNR: {total['qsnr_db']:.2f} dB{share}."
    yield f"Lowest: {worst['qsnr_db']:.2f} dB, in {worst['layer']}."
    for reason, layers in kept.groupby("kept_because", sort=False)["layer"]:
        yield f"Kept {_some(layers)}: {reason}."
    size = sum(file.stat().st_size for file in out.glob("*.safetensors"))
    mean = Checkpoint(out).bits_per_weight
    yield f"Wrote {out}: {size / 1e6:,.1f} MB, as {stated['format']}."
    yield f"Its layers average {mean:.2f} bits a weight, with their scales and those that were kept."
    yield from _readers(report.attrs["refused_by"])
    yield f"Report: {out / layout.REPORT}"


def _formats(report: pd.DataFrame, format: Format, activations: bool) -> Iterator[str]:
    for name, bits, inputs in ((format.name, format.bits_per_value, "W4A4"), (FP8, 8, "W8A8")):
        if len(rows := report[report["format"] == name]):
            yield (
                f"Quantized {len(rows):,} of {len(report):,} layers to {name}, at {bits:g} bits a weight, "
                f"{f'with their inputs ({inputs})' if activations else 'with 16-bit inputs'}. "
                f"They hold {rows['values'].sum() / report['values'].sum():.0%} of the weights."
            )


def _some(layers: "pd.Series[str]") -> str:
    more = f" and {len(layers) - _MOST_NAMED:,} more" if len(layers) > _MOST_NAMED else ""
    return ", ".join(layers.iloc[:_MOST_NAMED]) + more


def _readers(refused_by: dict[str, str]) -> Iterator[str]:
    if len(refused_by) > 1 and refused_by[VLLM] == refused_by[TRANSFORMERS]:
        yield f"vLLM and transformers will refuse it: {refused_by[VLLM]}."
    else:
        yield from (f"{reader} will refuse it: {reason}." for reader, reason in refused_by.items())
    if others := [reader for reader in (VLLM, TRANSFORMERS) if reader not in refused_by]:
        yield f"It is laid out for {' and '.join(others)}."
    if TRANSFORMERS in refused_by:
        yield "hwbed.emu.load_checkpoint opens it as a transformers model."
