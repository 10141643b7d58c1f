"""Which of a model's layers get quantized, and the report on them."""

import math
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from hwbed.core.errors import InputError, suggest
from hwbed.emu.codec import ragged
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.formats.qsnr import Energy

if TYPE_CHECKING:
    import pandas as pd

LANGUAGE_HEADS = ("lm_head", "embed_out", "output_projection", "predictions.decoder", "lm_head.decoder")
_TOP_LEVEL_HEADS = ("output", "head", "classifier", "score")
_GATES = ("gate", "shared_expert_gate")
_COLUMNS = ("layer", "shape", "quantized", "kept_because", "qsnr_db", "e1m2_share", "values")
HEAD = "it is the output head"


def _matches(layer: str, pattern: str) -> bool:
    return fnmatchcase(f".{layer}.", f"*.{pattern}.*")


def checked_patterns(keep: str | Iterable[str], layers: Sequence[str]) -> list[str]:
    patterns = [keep] if isinstance(keep, str) else list(keep)
    for pattern in patterns:
        if not any(_matches(layer, pattern) for layer in layers):
            endings = dict.fromkeys(layer.rpartition(".")[2] for layer in layers)
            raise InputError(f"no layer to keep matches '{pattern}'. {suggest(pattern, endings)}")
    return patterns


def reason_to_keep(layer: str, shape: tuple[int, ...], format: Format, keep: Sequence[str]) -> str:
    """Say why a linear layer with [outputs, inputs] weights stays as it is, if it does."""
    if any(_matches(layer, pattern) for pattern in keep):
        return "it was asked to be kept"
    *parents, last = layer.split(".")
    if layer in _TOP_LEVEL_HEADS or any(f".{layer}".endswith(f".{head}") for head in LANGUAGE_HEADS):
        return HEAD
    in_mlp = any(part == "mlp" or "moe" in part or "feed_forward" in part for part in parents)
    if "router" in (*parents, last) or (last in _GATES and in_mlp):
        return "it is an expert router"
    return ragged(shape, format) if math.prod(shape) else "it is empty"


def kept_row(layer: str, shape: Sequence[int], reason: str) -> dict[str, Any]:
    size = "x".join(map(str, shape))
    return {
        "layer": layer,
        "shape": size,
        "quantized": False,
        "kept_because": reason,
        "values": math.prod(shape),
    }


def quantized_row(layer: str, shape: Sequence[int], energy: Energy, e1m2_share: float) -> dict[str, Any]:
    figures = {"quantized": True, "qsnr_db": energy.qsnr_db, "e1m2_share": e1m2_share}
    return kept_row(layer, shape, "") | figures | energy._asdict()


def layer_report(rows: Sequence[dict[str, Any]]) -> "pd.DataFrame":
    """Return a row for each layer. `signal` and `noise` are sums of squares, so they pool by adding."""
    import pandas as pd

    return pd.DataFrame(rows, columns=[*_COLUMNS, *Energy._fields])


def overall(report: "pd.DataFrame") -> dict[str, float]:
    """Pool the quantized layers of a report."""
    done = report[report["quantized"]]
    return {
        "qsnr_db": Energy(done["signal"].sum(), done["noise"].sum()).qsnr_db,
        "e1m2_share": float((done["e1m2_share"] * done["values"]).sum() / done["values"].sum()),
    }


def require_some(reasons: Sequence[str]) -> None:
    """Refuse a model of which every layer would be kept."""
    if all(reasons):
        why = "; ".join(list(dict.fromkeys(reasons))[:3]) or "there is no weight matrix"
        raise InputError(f"no layer can be quantized: {why}.")
