"""What `hwbed quantize` says of its work."""

import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from hwbed.emu.checkpoint import layout
from hwbed.emu.checkpoint.source import CONFIG
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.models.layers import overall

_MOST_NAMED = 3
_READERS = {
    layout.MIXFP4: "hwbed's own kernels multiply MixFP4, but no released server reads this layout.",
    layout.OURS_ALONE: "Other programs cannot read IF4, Conv1D layers, a rotation or another block size.",
}


def account(report: pd.DataFrame, format: Format, out: Path) -> Iterator[str]:
    done, kept, total = report[report["quantized"]], report[~report["quantized"]], overall(report)
    worst = done.sort_values("qsnr_db").iloc[0]
    held = done["values"].sum() / report["values"].sum()
    share = f", with {total['e1m2_share']:.1%} of blocks in E1M2" if format.has_integers else ""
    yield (
        f"Quantized {len(done):,} of {len(report):,} layers to {format.name}, at "
        f"{format.bits_per_value:g} bits a weight. They hold {held:.0%} of the weights."
    )
    yield f"Emulated QSNR: {total['qsnr_db']:.2f} dB{share}."
    yield f"Lowest: {worst['qsnr_db']:.2f} dB, in {worst['layer']}."
    for reason, layers in kept.groupby("kept_because", sort=False)["layer"]:
        more = f" and {len(layers) - _MOST_NAMED:,} more" if len(layers) > _MOST_NAMED else ""
        yield f"Kept {', '.join(layers[:_MOST_NAMED])}{more}: {reason}."
    name = json.loads((out / CONFIG).read_text(encoding="utf-8"))["quantization_config"]["format"]
    size = sum(file.stat().st_size for file in out.glob("*.safetensors"))
    yield f"Wrote {out}: {size / 1e6:,.1f} MB, as {name}."
    if name in _READERS:
        yield f"{_READERS[name]} Load it with hwbed.emu.Checkpoint."
    if name == layout.NVFP4 and done["layer"].str.contains(r"\.experts\.\d+\.").any():
        yield (
            "Warning: transformers 5.27 ignores the tensor scales of NVFP4 experts, and loads wrong weights "
            "with no error. For that reader, use --keep experts or --format mxfp4."
        )
    yield f"Report: {out / layout.REPORT}"
