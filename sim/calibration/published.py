"""Which published measurements each shipped profile is fitted to. `docs/accuracy.md` has their sources."""

import os
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError

_KERNEL_TABLES = (
    "gemm.parquet",
    "context_attention.parquet",
    "generation_attention.parquet",
    "moe.parquet",
    "all_reduce.csv",
)
MEASURED_GPUS = ("a100-sxm", "b200-sxm", "h100-sxm", "h200-sxm", "l40s", "rtx-pro-6000-server")
AUTHORS_LABELS = {"h200-sxm": "H200", "rtx-pro-6000-server": "RTXPRO6000"}
AUTHORS_STACK = "vllm-2025-12"
GRID_SERIES = {"h200-sxm": "results", "rtx-pro-6000-server": "results_surfi2"}
FITTED_TRACES = (("MB", 512, 512), ("MB", 1024, 128), ("EB", 1024, 128))
"""Scheduler, mean input and mean output. All have the budget and the slots below."""
FITTED_BUDGET, FITTED_SLOTS = 10240, 512


def data_folder() -> Path | None:
    if not (name := os.environ.get("HWBED_DATA")):
        return None
    if not Path(name).is_dir():
        raise InputError(f"HWBED_DATA names {name}, which is not a folder.")
    return Path(name).resolve()


def kernel_tables(data: Path) -> list[dict[str, Any]]:
    return [{"file": data / "aiconfigurator" / name} for name in _KERNEL_TABLES]


def step_grid(data: Path, gpu: str) -> dict[str, Any]:
    file, select = data / "eb_authors/step_grid_qwen3_4b.csv", {"series": GRID_SERIES[gpu]}
    return {
        "file": file,
        "model": "qwen3-4b",
        "engine": {"enforce_eager": True},
        "select": select,
        "stack": AUTHORS_STACK,
    }


def recipe(gpu: Any) -> dict[str, Any]:
    """Return the settings that reproduce a shipped profile. No whole run is among them."""
    data = data_folder()
    if gpu not in MEASURED_GPUS or data is None:
        published = f"Those published for {', '.join(MEASURED_GPUS)} need HWBED_DATA; see docs/accuracy.md."
        raise InputError(f"name the files to fit. {published}", key=("measurements",))
    files = kernel_tables(data)
    if gpu in AUTHORS_LABELS:
        files.append(step_grid(data, gpu))
        engine = {"max_num_seqs": FITTED_SLOTS, "max_num_batched_tokens": FITTED_BUDGET}
        for scheduler, inputs, outputs in FITTED_TRACES:
            workload = f"in{inputs}_out{outputs}_B{FITTED_BUDGET}_N{FITTED_SLOTS}"
            name = f"{AUTHORS_LABELS[gpu]}_{scheduler}_{workload}.csv"
            files.append(
                {
                    "file": data / "eb_authors/step_traces" / name,
                    "model": "qwen3-8b",
                    "stack": AUTHORS_STACK,
                    "engine": engine,
                }
            )
    if gpu == "rtx-pro-6000-server":
        layers = sorted((data / "llmservingsim/profiles/RTXPRO6000").glob("*/tp*/*.csv"))
        if not layers:
            raise InputError(f"{data} has no llmservingsim/profiles/RTXPRO6000; see docs/accuracy.md.")
        files += [{"file": file, "stack": "vllm-0.19"} for file in layers]
    return {
        "measurements": files,
        "start": "datasheet",
        "name": gpu,
        "stack": AUTHORS_STACK,
        "slowdowns": "neutral",
    }
