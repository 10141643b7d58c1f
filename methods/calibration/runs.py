"""Whole runs of a real server, and the result files of `vllm bench serve`."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from hwbed.core.documents import Document
from hwbed.core.errors import InputError
from hwbed.core.files import read_text
from hwbed.core.gpu import Gpu
from hwbed.core.model import Model
from hwbed.core.model_catalog import load_model, shipped_models
from hwbed.core.settings import Count, NonNegative, Positive, Whole, validate
from hwbed.core.study import Context
from hwbed.core.tables import is_json, is_parquet, json_records
from hwbed.methods.batching import scheduler
from hwbed.methods.calibration import samples
from hwbed.methods.calibration.samples import Floats, Samples
from hwbed.methods.calibration.settings import Measurement, Server
from hwbed.sim.constants import Constants
from hwbed.sim.cost import step_cost
from hwbed.sim.deployment import DeploymentSettings, Engine
from hwbed.sim.policy import Policy
from hwbed.sim.run import Run
from hwbed.sim.simulation import servable, simulate
from hwbed.sim.traffic import Traffic
from hwbed.sim.workload import Workload

# How much each metric counts in a fit. TTFT also holds tokenizing and the network, which we do not model.
_FITTED = {"throughput": 1.0, "mean_tpot": 1.0, "mean_ttft": 0.1}


@dataclass(frozen=True)
class RealRun:
    label: str
    server: DeploymentSettings
    traffic: Traffic
    measured: Mapping[str, float]
    """Under the metrics' names in `summary.csv`."""
    policy: Policy = field(default_factory=lambda: scheduler("mb"))

    def replay(self, gpu: Gpu | None = None) -> Run:
        server = self.server.model_copy(update={"gpu": gpu or self.server.gpu})
        return simulate(server.deployment(), self.traffic, self.policy, timeline_rows=2)


class _Result(BaseModel):
    """The keys of a result file that a replay needs."""

    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False)

    completed: Count = Field(le=10_000_000)
    duration: Positive
    total_input_tokens: Count
    total_output_tokens: Count
    mean_ttft_ms: NonNegative = 0
    mean_tpot_ms: NonNegative = 0
    mean_e2el_ms: NonNegative = 0
    p99_ttft_ms: NonNegative = 0
    p99_tpot_ms: NonNegative = 0
    model_id: str | None = None
    num_prompts: Count | None = None
    request_rate: Positive | None = None
    burstiness: Positive = Field(default=1, ge=0.001)
    max_concurrency: Count | None = None
    input_lens: list[Whole] | None = None
    output_lens: list[Whole] | None = None
    start_times: list[float] | None = None


def is_bench_result(path: Path) -> bool:
    if is_parquet(path):
        return False
    text = read_text(path)
    return is_json(text) and any(f'"{key}"' in text for key in ("total_output_tokens", "mean_tpot_ms"))


def read_bench(entry: Measurement, defaults: Server, gpu: Gpu, notes: list[str]) -> Iterator[RealRun]:
    """Read each result in a file: one, or several from `--append-result`."""
    path = entry.file.path
    records = list(json_records(path, read_text(path)))
    for line, record in records:
        label, where = path.name + (f", line {line}" if len(records) > 1 else ""), f"{path}, line {line}"
        if str(record.get("request_rate")).lower() in ("inf", "infinity"):
            record["request_rate"] = None
        if str(record.get("burstiness")).lower() in ("inf", "infinity"):
            record["burstiness"] = 1e6  # even gaps
        result, engine = (_part(kind, record, where) for kind in (_Result, Engine))
        with Document({}, {(): where}).blamed():
            own = _model(result.model_id) if result.model_id and not (entry.model or defaults.model) else None
            server = defaults.under(entry, gpu, own, engine)
            traffic = _traffic(result, label, notes)
            if failures := servable(server.deployment(), traffic)[1]:
                raise InputError(
                    f"vLLM served requests that have {' or '.join(failures)}. Check the GPU, model and "
                    "engine."
                )
        if not {"max_num_seqs", "max_num_batched_tokens"} & server.engine.model_fields_set:
            notes.append(
                "A result does not record max_num_seqs or max_num_batched_tokens, so vLLM's defaults are "
                "assumed. Set engine.max_num_seqs and the like if yours differ."
            )
        if (result.num_prompts or 0) > result.completed:
            notes.append(
                f"{label}: only {result.completed:,} of {result.num_prompts:,} requests completed. The "
                "others are not replayed."
            )
        measured = {name: value for name, value in result if name.endswith("_ms") and value}
        yield RealRun(
            label, server, traffic, measured | {"request_throughput": result.completed / result.duration}
        )


def _part(kind: Any, record: dict[str, object], where: str) -> Any:
    """Validate the keys of one model. Those of the engine are there if `--metadata` recorded them."""
    return validate(
        kind,
        Document({key: record[key] for key in kind.model_fields if record.get(key) is not None}, {(): where}),
    )


def _model(model_id: str) -> Model:
    name = re.sub(r"^meta-|-instruct.*$|-v0\.1$", "", model_id.rstrip("/").rpartition("/")[2].lower())
    plain = not re.search(r"fp\d|awq|gptq|int\d|w\da\d", model_id.lower())
    try:
        return load_model(name if name in shipped_models() and plain else model_id)
    except InputError as error:
        raise InputError(f"{error.message} Or give --model.", key=("model_id",)) from error


def _traffic(result: _Result, label: str, notes: list[str]) -> Traffic:
    count, starts = result.completed, None
    if result.input_lens and result.output_lens:
        lists: list[Any] = [
            result.input_lens,
            result.output_lens,
            *([result.start_times] if result.start_times else []),
        ]
        if len(set(map(len, lists))) > 1:
            raise InputError("input_lens, output_lens and start_times differ in length.")
        inputs, outputs = np.array(result.input_lens), np.array(result.output_lens)
        order = np.argsort(result.start_times or np.arange(len(inputs)), kind="stable")
        order = order[outputs[order] > 0]  # A failed request has no output.
        if len(order) != count:
            raise InputError(
                f"{len(order):,} requests have output, but {count:,} completed.", key=("output_lens",)
            )
        inputs, outputs = inputs[order], outputs[order]
        starts = np.array(result.start_times)[order] if result.start_times else None
    else:
        # Whole means come from fixed lengths, the default of vLLM's random data set.
        spread = 0.5 if result.total_output_tokens % count else 0.0
        if spread:
            notes.append(
                f"{label} has only totals, so lengths are drawn within 50% of their means. Save it with "
                "--save-detailed to replay the real ones."
            )
        inputs, outputs = (
            _drawn(getattr(result, name), count, spread, name)
            for name in ("total_input_tokens", "total_output_tokens")
        )
    rate = result.request_rate or math.inf
    # With both limits, the clients set the pace if the run fell clearly short of its rate.
    if result.max_concurrency and count / result.duration < 0.8 * rate:
        return Traffic(inputs, outputs, concurrency=result.max_concurrency)
    if starts is not None:
        return Traffic(inputs, outputs, arrival_s=starts - starts[0])
    if result.request_rate is None:
        return Traffic(inputs, outputs)
    gaps = Workload.model_validate(
        {
            "requests": count,
            "input_tokens": 1,
            "output_tokens": 1,
            "rate": rate,
            "burstiness": result.burstiness,
        }
    )
    return Traffic(inputs, outputs, arrival_s=gaps.traffic(Context()).arrival_s)


def _drawn(total: int, count: int, spread: float, purpose: str) -> Floats:
    shares = Context().rng(purpose).uniform(1 - spread, 1 + spread, count)
    ends = np.rint(np.cumsum(shares) * total / shares.sum())
    return np.asarray(np.maximum(np.diff(ends, prepend=0), 1))


def _seconds(metrics: Mapping[str, float], name: str) -> float:
    return 1 / metrics["request_throughput"] if name == "throughput" else metrics[f"{name}_ms"] / 1e3


def as_samples(run: RealRun) -> Samples:
    deployment = run.server.deployment()
    first = run.replay()
    names = tuple(
        name
        for name in _FITTED
        if name == "throughput" or (f"{name}_ms" in run.measured and first.metrics()[f"{name}_ms"] > 0)
    )

    def predict(gpu: Gpu, constants: Constants) -> Floats:
        changed = replace(deployment, cost=step_cost(gpu, deployment.model, constants, deployment.placement))
        metrics = simulate(changed, run.traffic, run.policy, timeline_rows=2).metrics()
        return np.array([_seconds(metrics, name) for name in names])

    return Samples(
        samples.RUN,
        np.array([_seconds(run.measured, name) for name in names]),
        predict,
        weights=np.array([_FITTED[name] for name in names]),
        extent=first.extent(),
        stack=deployment.stack,
        labels=names,
    )
