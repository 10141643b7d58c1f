"""The public serving runs under HWBED_DATA, each as a server, its traffic and what was measured."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.models import precision
from hwbed.core.models.catalog import load_model
from hwbed.core.models.layers import BF16
from hwbed.core.models.model import Model
from hwbed.methods.batching import scheduler
from hwbed.sim import Deployment, Fleet, Run, Traffic, deploy, simulate
from hwbed.sim.cost.factors import Effect
from hwbed.sim.deployment import constants_of, repriced
from hwbed.sim.simulation import pools_of, servable

METRICS = ("throughput", "mean_tpot", "mean_ttft", "mean_e2el", "p99_tpot", "p99_ttft")
"""Under the names of their bands. Throughput is in output tokens a second, and the others in ms."""
MOST_OF_A_FAMILY = 8
_MOST_REQUESTS = 3000
_ROUNDS = 10  # requests for each client, where a source does not say
_PRECISIONS = {
    "bf16": BF16,
    "fp8": precision.FP8,
    "nvfp4": precision.NVFP4,
    "mxfp4": precision.NVFP4,  # Of weights and activations in all layers, unlike gpt-oss's.
    "int4": precision.INT4,
    "int8-weights": replace(precision.INT8, arithmetic="bf16"),
}


@dataclass(frozen=True, eq=False)
class PublicRun:
    name: str
    family: str
    """A model's shape, a GPU and an engine. The errors of its runs go together."""
    deployment: Deployment
    traffic: Traffic
    measured: Mapping[str, float]
    """By metric. NaN where the source has none."""
    medians: bool = False
    """The source gives median latencies, which stand for the means."""
    fleet: Fleet = field(default_factory=Fleet)

    def replay(self, effects: tuple[Effect, ...] | None = None, timeline_rows: int = 2) -> Run:
        """`effects` replace the shipped factors."""
        server, fleet = self.deployment, self.fleet
        if effects is not None:
            server = repriced(server, constants_of(server, effects=effects))
        if effects is not None and fleet.prefill:
            fleet = replace(
                fleet, prefill=repriced(fleet.prefill, constants_of(fleet.prefill, effects=effects))
            )
        return simulate(server, self.traffic, scheduler("default"), fleet=fleet, timeline_rows=timeline_rows)

    def simulated(self, run: Run) -> dict[str, float]:
        metrics, middle = run.metrics(), "median" if self.medians else "mean"
        latencies = {name: metrics[f"{name.replace('mean', middle)}_ms"] for name in METRICS[1:]}
        return {"throughput": metrics["output_throughput"], **latencies}


def read_corpus(data: Path) -> pd.DataFrame:
    path = data / "serving_runs/runs.csv"
    if not path.is_file():
        raise InputError(f"{path} is missing. docs/accuracy.md says how to lay out HWBED_DATA.")
    return pd.read_csv(path, low_memory=False)


def evenly_spaced(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """Keep at most so many runs of each family, so that no large family decides."""
    kept = []
    for _, family in rows.groupby("family"):
        kept.append(family.iloc[np.unique(np.linspace(0, len(family) - 1, most).round().astype(int))])
    return pd.concat(kept)


@functools.cache
def _model(folder: Path, weights: str) -> Model:
    """A folder may hold another checkpoint of the same shapes, so the row's precision decides."""
    model = load_model(folder)
    stored = {matrix.precision.name for matrix in model.matrices()}
    published = next((name for name in ("nvfp4", "mxfp4", "int4", "fp8") if name in stored), "bf16")
    if published == weights:
        return model
    return replace(precision.with_precision(model, _PRECISIONS[weights]), fp8_kv=False)


def _engine(row: Any) -> dict[str, Any]:
    counts = {
        "tensor_parallel_size": row.tp,
        "pipeline_parallel_size": row.pp,
        "data_parallel_size": row.dp,
        "max_num_seqs": row.max_num_seqs,
        "max_num_batched_tokens": row.max_num_batched_tokens,
        "stream_interval": row.stream_interval,
    }
    keys: dict[str, Any] = {name: int(value) for name, value in counts.items() if pd.notna(value)}
    if row.ep > 1:
        keys["enable_expert_parallel"] = True
    if row.kv_dtype == "fp8":
        keys["kv_cache_dtype"] = "fp8"
    if pd.notna(row.prefix_caching):
        keys["enable_prefix_caching"] = bool(row.prefix_caching)
    if row.engine == "vllm" and pd.notna(row.gpu_memory_utilization):
        keys["gpu_memory_utilization"] = row.gpu_memory_utilization
    if row.async_scheduling == 1:
        keys["async_scheduling"] = True
    if found := re.fullmatch(r"(\w+):(\d+)", str(row.speculative)):
        keys["speculative_config"] = {"method": found[1], "num_speculative_tokens": int(found[2])}
        if row.engine == "sglang" and row.concurrency > 48:  # Their TTFT shows that they raised its default.
            keys.setdefault("max_num_seqs", int(row.concurrency))
    return keys


def _lengths(spread: str, mean: float, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    if spread.startswith("uniform"):
        return rng.integers(int(0.8 * mean), int(mean) + 1, count)
    lengths = np.full(count, mean)
    if spread == "sharegpt":  # Only the mean is known. The tail is cut where vLLM's benchmark cuts it.
        lengths = rng.lognormal(0, 1.1, count)
        for _ in range(20):
            lengths = np.clip(lengths * mean / lengths.mean(), 4, 1024)
    return np.asarray(np.maximum(np.rint(lengths), 1), np.int64)


def _traffic(row: Any) -> Traffic:
    rng, count = np.random.default_rng(0), int(row.requests) if pd.notna(row.requests) else _MOST_REQUESTS
    clients = int(row.concurrency) if pd.notna(row.concurrency) else None
    if clients:
        count = min(count if pd.notna(row.requests) else _ROUNDS * clients, max(_MOST_REQUESTS, 3 * clients))
    means = (float(row.input_tokens), float(row.output_tokens))
    inputs, outputs = (_lengths(str(row.length_spread), mean, count, rng) for mean in means)
    return Traffic(inputs, outputs, concurrency=clients)


def _pool(layout: str) -> tuple[int, dict[str, Any]]:
    """Return the workers and the engine keys of one side of a disaggregated run."""
    sizes = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", layout)}
    keys = {"tensor_parallel_size": sizes["tp"], "data_parallel_size": sizes.get("dp", 1)}
    return sizes["workers"], keys | {"enable_expert_parallel": sizes.get("ep", 1) > 1}


def public_run(row: Any, data: Path) -> PublicRun:
    """Raise `InputError` for a run that hwbed refuses."""
    model, keys, fleet = _model(data / "model-folders" / row.config, row.weights), _engine(row), Fleet()
    if row.disaggregated:
        (prefillers, first), (decoders, second) = _pool(row.prefill_layout), _pool(row.decode_layout)
        prefill = deploy(row.gpu, model, stack=row.stack, **keys | first)
        keys, fleet = (
            keys | second,
            Fleet(prefillers + decoders, prefill_replicas=prefillers, prefill=prefill),
        )
    medians = bool(pd.isna(row.mean_tpot_ms))
    columns = [f"{name.replace('mean', 'median' if medians else 'mean')}_ms" for name in METRICS[1:]]
    figures = (getattr(row, column, np.nan) for column in ("output_throughput", *columns))
    measured = dict(zip(METRICS, figures, strict=True))
    server = deploy(row.gpu, model, stack=row.stack, **keys)
    return PublicRun(row.run_id, row.family, server, _traffic(row), measured, medians, fleet)


def accepted(rows: pd.DataFrame, data: Path) -> Iterator[tuple[Any, PublicRun]]:
    """Yield the rows that hwbed can serve whole, each with its run."""
    for row in rows.itertuples():
        try:
            run = public_run(row, data)
            pools_of(run.deployment, run.fleet)
        except InputError:
            continue
        if not servable(run.deployment, run.traffic, run.fleet)[1]:
            yield row, run
