"""Reads the published steps, and records each. A recording is kept until the code that made it changes."""

import functools
import hashlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import hwbed.sim.torch_step
from hwbed import load_gpu
from hwbed.core.hardware.gpu import Gpu
from published_steps import adapters, language, mpt, vision

REBUILDERS = {
    "llm-foundry": mpt.mpt_step,
    "peft": adapters.peft_step,
    "qwen2-vl": language.qwen_step,
    "timm": vision.timm_step,
    "torchtitan": language.torchtitan_step,
    "torchtune": language.torchtune_step,
    "transformers-docs": language.attention_step,
}
"""By source. Each one's arguments are columns of its table."""
PEFT_METHODS = (None, "FULL", "IA3", "LN_TUNING", "LOHA", "LORA", "VERA")
"""Those that are rebuilt. PEFT's rows share one GPU and two models, and each takes seconds to record."""
RECORDER = ("as_cuda", "blocks", "operators", "products", "record", "table", "values", "work")


class Step(NamedTuple):
    row: dict[str, Any]
    operations: pd.DataFrame
    gpu: Gpu
    options: dict[str, Any]
    """For `estimate_step`."""


def read_rows(data: Path) -> pd.DataFrame:
    """`line` is a row's in its source's file."""
    tables = [
        pd.read_csv(data / "torch_steps" / source / "runs.csv")
        .convert_dtypes()
        .astype(object)
        .assign(source=source, line=lambda table: table.index + 2)
        for source in REBUILDERS
    ]
    rows = pd.concat(tables, ignore_index=True)
    return rows.where(rows.notna(), None)


@functools.cache
def gpu_of(data: Path, name: str) -> Gpu:
    others = pd.read_csv(data / "torch_steps/gpus.csv", index_col="gpu")
    if name == "h100-96gb-hbm2e":  # Its peak rate is unknown. The H100 NVL has a like memory and power limit.
        return load_gpu("h100-sxm", memory_gb=96, memory_bandwidth_gb_s=2400, tflops={"bf16": 835})
    if name not in others.index:
        return load_gpu({"a100-sxm-40gb": "a100-40gb"}.get(name, name))
    figures = {key: float(others.at[name, key]) for key in ("memory_gb", "memory_bandwidth_gb_s")}
    capability, tflops = (float(others.at[name, key]) for key in ("compute_capability", "bf16_tflops"))
    return Gpu(name=name, tflops={"bf16": tflops}, compute_capability=capability, **figures)


def options_of(row: dict[str, Any]) -> dict[str, Any]:
    options = {"compiled": row["mode"] == "compiled"}
    if row["layout"] == "single":
        return options
    return options | {
        "gpus": row["gpus"],
        "sharding": "gradients" if "SHARD_GRAD_OP" in row["layout"] else "full",
        "accumulation": row["batch"] // (row["gpus"] * row["micro_batch"]),
    }


def _arguments(row: dict[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in inspect.signature(REBUILDERS[row["source"]]).parameters}


def step_of(data: Path, row: dict[str, Any], operations: pd.DataFrame | None = None) -> Step:
    if operations is None:
        operations = REBUILDERS[row["source"]](**_arguments(row))
    return Step(row, operations, gpu_of(data, row["gpu"]), options_of(row))


def _digest(*parts: str) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def code_digest() -> str:
    folder = Path(hwbed.sim.torch_step.__path__[0])
    own = [inspect.getsource(module) for module in (adapters, language, mpt, vision)]
    return _digest(*own, *((folder / f"{name}.py").read_text(encoding="utf-8") for name in RECORDER))


def recorded(data: Path, rows: pd.DataFrame, folder: Path) -> Iterator[Step | dict[str, Any]]:
    """Yield each row's step, or the row with `left_out`, the reason why it could not be rebuilt."""
    folder.mkdir(parents=True, exist_ok=True)
    for row in rows.sort_values(["source", "model", "task"], kind="stable").to_dict("records"):
        if row["method"] not in PEFT_METHODS:
            yield row | {"left_out": "its method is not among those rebuilt"}
            continue
        path = folder / f"{row['source']}-{_digest(repr(_arguments(row)))}.parquet"
        if not path.exists() and not path.with_suffix(".txt").exists():
            try:
                step_of(data, row).operations.to_parquet(path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
            except Exception as error:  # Other people's code, on tensors without values, fails in many ways.
                path.with_suffix(".txt").write_text(f"{type(error).__name__}: {error}".splitlines()[0])
        if path.exists():
            yield step_of(data, row, pd.read_parquet(path))
        else:
            yield row | {"left_out": path.with_suffix(".txt").read_text()}
