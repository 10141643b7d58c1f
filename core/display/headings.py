"""Turns the names of tables and columns into headings."""

import re

_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9.]+)*")
_CAPITALS = (
    *("GPU", "GPUs", "CPU", "KV", "TTFT", "TPOT", "ITL", "E2EL", "MB", "BF16", "GFLOP", "GB"),
    *("KL", "AUROC", "SHD", "F1", "MAE", "mIoU", "CRPS", "VI", "L2", "ADMGs"),
)
_WORDS = {word.lower(): word for word in _CAPITALS} | {"ifci": "I-FCI", "imags": "I-MAGs"}
_UNITS = {
    "gb_s": "GB/s",
    "mev_atom": "meV/atom",
    "mev_a": "meV/Å",
    "percent": "%",
    "gib": "GiB",
    "gb": "GB",
    "us": "µs",
} | {unit: unit for unit in ("ms", "s", "m", "rad")}
_RATE = re.compile(r"per_(s|second)$")


def column_heading(name: str) -> str:
    """Write `p99_ttft_ms` as "p99 TTFT (ms)". What is not such a name is someone's wording, and stays."""
    if not _NAME.fullmatch(name) or name == "mb":  # It names a scheduler, as the user types it.
        return name
    name, unit = _RATE.sub("per_second", name), ""
    if ending := next((each for each in _UNITS if name.endswith(f"_{each}")), ""):
        name = name.removesuffix(f"_{ending}")
        unit = "%" if ending == "percent" and name[-1].isdigit() else f" ({_UNITS[ending]})"
    return " ".join(_WORDS.get(word, word) for word in name.split("_")) + unit


def title(name: str) -> str:
    """Write a table's name, such as `gpu_memory_gib`, as "GPU memory (GiB)"."""
    text = column_heading(name).replace("_", " ")
    return text[:1].upper() + text[1:]
