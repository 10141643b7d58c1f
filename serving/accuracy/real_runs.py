"""The vLLM runs on the two calibrated GPUs, each as a server, its traffic and what was measured."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import load_gpu
from hwbed.core.io.documents import Document
from hwbed.core.io.tables.number_column import is_number
from hwbed.core.io.tables.reader import ANY_COLUMNS, read_table
from hwbed.core.settings import Sources, validate
from hwbed.methods.batching import scheduler
from hwbed.serving.calibrate.readers import read_runs
from hwbed.serving.calibrate.runs import RealRun
from hwbed.sim.calibration.published import AUTHORS_LABELS, FITTED_BUDGET, FITTED_SLOTS, FITTED_TRACES
from hwbed.sim.calibration.settings import MeasuredServer, Measurement
from hwbed.sim.deployment import DeploymentSettings
from hwbed.sim.traffic.requests import Traffic

_GPUS = {label: name for name, label in AUTHORS_LABELS.items()}
_MEASURED = ("request_throughput", "mean_ttft_ms", "mean_tpot_ms", "p99_ttft_ms", "p99_tpot_ms")


@dataclass(frozen=True)
class Published:
    run: RealRun
    family: str
    """Runs of one GPU and model in one set, whose errors go together."""
    fitted: bool = False
    """Its step trace was among the data that the shipped profile was fitted to."""
    setting: str = ""
    """Shared by runs that differ only in their scheduler."""
    scheduler: str = "mb"


def _server(sources: Sources, gpu: str, model: str, stack: str, **engine: Any) -> DeploymentSettings:
    data = {"gpu": gpu, "model": model, "stack": stack, "engine": engine}
    return validate(DeploymentSettings, Document(data), sources)


def _authors_server(sources: Sources, gpu_label: str, **engine: Any) -> DeploymentSettings:
    return _server(sources, _GPUS[gpu_label], "qwen3-8b", "vllm-2025-12", **engine)


def _present(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{path} is missing. docs/accuracy.md says how to lay out HWBED_DATA.")
    return path


def _rows(path: Path) -> Iterator[Any]:
    """Return named tuples. A column is text, integers or floats, as it was written. An empty cell is NaN."""
    table, columns = read_table(_present(path), [ANY_COLUMNS]), dict[str, Any]()
    for name, texts in table.columns.items():
        filled = np.array([bool(text) for text in texts])
        values: Any = [text for text in texts if text]
        if all(map(str.isdecimal, values)):
            values = list(map(int, values))
        elif all(map(is_number, values)):
            values = replace(table, columns={name: texts}).where(filled).numbers(name)
        columns[name] = pd.Series(values, index=np.flatnonzero(filled))
    return pd.DataFrame(columns, index=range(len(table.lines))).itertuples()


def _measured(row: Any) -> dict[str, float]:
    gaps = row.total_output_tokens / row.completed - 1
    e2el_ms = row.mean_ttft_ms + gaps * row.mean_itl_ms
    return {name: getattr(row, name) for name in _MEASURED} | {"mean_e2el_ms": e2el_ms}


def _authors_traffic(row: Any) -> Traffic:
    """Draw lengths within 50% of their means. For runs of 4,000 requests these are the authors' own draws."""
    rng = np.random.default_rng(0)
    inputs, outputs = (
        rng.integers(mean // 2, mean * 3 // 2 + 1, row.completed) for mean in (row.mean_in, row.mean_out)
    )
    return Traffic(inputs, outputs, concurrency=row.concurrency)


def grid(data: Path) -> Iterator[Published]:
    sources = Sources()
    for row in _rows(data / "eb_authors/e2e_grid.csv"):
        gpu, slots, budget = _GPUS[row.gpu], row.max_num_seqs, row.token_budget
        server = _authors_server(sources, row.gpu, max_num_seqs=slots, max_num_batched_tokens=budget)
        policy = scheduler("mb") if row.scheduler == "MB" else scheduler("eb", theta=row.theta)
        setting = f"{gpu}, {row.mean_in}/{row.mean_out}, budget {budget}, {slots} slots"
        is_fitted_engine = (budget, slots) == (FITTED_BUDGET, FITTED_SLOTS)
        traced = is_fitted_engine and (row.scheduler, row.mean_in, row.mean_out) in FITTED_TRACES
        run = RealRun(f"{row.scheduler}, {setting}", server, _authors_traffic(row), _measured(row), policy)
        yield Published(run, f"{gpu}, qwen3-8b", traced, setting, row.scheduler.lower())


def thresholds(data: Path) -> Iterator[Published]:
    sources = Sources()
    for row in _rows(data / "eb_authors/e2e_k_sweep.csv"):
        engine, policy, label = {}, scheduler("mb"), "MB"
        if row.scheduler == "EB":
            engine = {"max_num_seqs": int(row.N), "max_num_batched_tokens": int(row.token_budget)}
            policy, label = scheduler("eb", theta=min(row.k / row.N, 0.9999)), f"EB at k = {row.k:.0f}"
        server = _authors_server(sources, row.gpu, **engine)
        label += f", {row.mean_in}/{row.mean_out}, {row.run}"
        run = RealRun(label, server, _authors_traffic(row), _measured(row), policy)
        yield Published(run, f"{server.gpu.name}, qwen3-8b", scheduler=row.scheduler.lower())


def concurrency(data: Path) -> Iterator[Published]:
    """Their lengths were not published, so these are drawn from the same range."""
    gpu = _GPUS["RTXPRO6000"]
    for row in _rows(data / "eb_authors/e2e_concurrency.csv"):
        engine = {"max_num_seqs": row.max_num_seqs, "max_num_batched_tokens": row.token_budget}
        count = int(row.completed)
        outputs = np.random.default_rng(0).integers(192, 321, count)
        inputs = np.full(count, round(row.total_input_tokens / count))
        traffic = Traffic(inputs, outputs, concurrency=row.concurrency)
        policy = scheduler(row.scheduler, **({} if row.scheduler == "MB" else {"theta_min": 0.7}))
        server, setting = _authors_server(Sources(), "RTXPRO6000", **engine), f"{row.concurrency} clients"
        run = RealRun(f"{row.scheduler}, {setting}", server, traffic, _measured(row), policy)
        yield Published(run, f"{gpu}, qwen3-8b", setting=setting, scheduler=row.scheduler.lower())


def request_logs(data: Path) -> Iterator[Published]:
    gpu = load_gpu(_GPUS["RTXPRO6000"])
    for name in ("Llama-3.1-8B", "Qwen3-32B", "Qwen3-30B-A3B-Instruct-2507"):
        file = _present(data / "llmservingsim/vllm_runs/RTXPRO6000" / name / "requests.jsonl")
        (run,) = read_runs(validate(Measurement, Document({"file": file})), MeasuredServer(), gpu, []) or []
        model = run.server.model.name
        yield Published(replace(run, label=model), f"{gpu.name}, {model}")


SETS: dict[str, Callable[[Path], Iterator[Published]]] = {
    "e2e_grid": grid,
    "e2e_k_sweep": thresholds,
    "e2e_concurrency": concurrency,
    "request_logs": request_logs,
}
