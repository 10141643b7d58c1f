"""Whole runs of a real server: replaying one, and fitting to one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from pydantic import BaseModel

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import Document
from hwbed.core.models.catalog import load_model, shipped_models
from hwbed.core.settings import validate
from hwbed.methods.batching import scheduler
from hwbed.sim.calibration import samples
from hwbed.sim.calibration.samples import Samples
from hwbed.sim.calibration.settings import MeasuredServer, Measurement
from hwbed.sim.cost.constants import Constants
from hwbed.sim.cost.step import step_cost
from hwbed.sim.deployment import DeploymentSettings, Engine
from hwbed.sim.engine.policy import Policy
from hwbed.sim.results.run import Run
from hwbed.sim.simulation import servable, simulate
from hwbed.sim.traffic.requests import Traffic

# How much each metric counts in a fit. TTFT also holds tokenizing and the network, which we do not model.
_FITTED = {"throughput": 1.0, "mean_tpot": 1.0, "mean_ttft": 0.1}
_TUNING_MARKS = r"^meta-|(-instruct(-2507)?)?(-v0\.1)?$"
_IDEAL = {
    name: float(name.endswith(("efficiency", "overlap", "clock")))
    for name in vars(Constants())
    if name not in ("attention_kernel", "mixed_tile_rows", "resident_tiles")
}
Keys = TypeVar("Keys", bound=BaseModel)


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

    def past_roofline(self) -> bool:
        """Say if it beat a server at peak rates, with no overhead, no idle time and an FP8 KV cache."""
        engine = self.server.engine.model_copy(update={"kv_cache_dtype": "fp8"})
        server = self.server.model_copy(update={"engine": engine, "gpu": self.server.gpu.changed(**_IDEAL)})
        real = self.traffic
        traffic = Traffic(real.input_tokens, real.output_tokens, concurrency=real.concurrency)
        ideal = replace(self, server=server, traffic=traffic).replay().metrics()
        return self.measured["request_throughput"] > ideal["request_throughput"]


def known_keys(kind: type[Keys], record: Mapping[str, object], where: str) -> Keys:
    """Validate those keys of a record that `kind` has."""
    given = {key: record[key] for key in kind.model_fields if record.get(key) is not None}
    return validate(kind, Document(given, {(): where}))


def recorded_server(
    entry: Measurement,
    defaults: MeasuredServer,
    gpu: Gpu,
    model_id: str | None,
    engine: Engine,
    notes: list[str],
) -> DeploymentSettings:
    """Return a run's server, from what its file records and what the user says."""
    given, own = entry.model or defaults.model, None
    name = re.sub(_TUNING_MARKS, "", (model_id or "").rstrip("/").rpartition("/")[2].lower())
    if model_id and not given:
        try:
            own = load_model(name if name in shipped_models() else model_id)
        except InputError as error:
            raise InputError(f"{error.message} Or give --model.", key=("model_id",)) from error
    elif given and name in shipped_models() and load_model(name).active_parameters != given.active_parameters:
        notes.append(f"{entry.file.path.name} records {model_id}, but is replayed with {given.name}.")
    if engine.enable_prefix_caching:
        notes.append(f"{entry.file.path.name} had prefix caching on, but is replayed with no hits.")
        engine = engine.model_copy(update={"enable_prefix_caching": False})
    return defaults.under(entry, gpu, own, engine)


def check_run(run: RealRun, notes: list[str]) -> None:
    """Refuse a run that its server could not have served, and note what casts doubt on one."""
    if failures := servable(run.server.deployment(), run.traffic)[1]:
        raise InputError(
            f"vLLM served requests that have {' or '.join(failures)}. Check the GPU, model and engine."
        )
    if not {"max_num_seqs", "max_num_batched_tokens"} & run.server.engine.model_fields_set:
        notes.append(
            "A result does not record max_num_seqs or max_num_batched_tokens, so vLLM's defaults are "
            "assumed. Set engine.max_num_seqs and the like if yours differ."
        )
    if run.past_roofline():
        notes.append(
            f"{run.label} is faster than {run.server.gpu.name}'s datasheet allows. Check the GPU, model and "
            "engine. A replay has no prefix hits and no speculative decoding."
        )


def _seconds(metrics: Mapping[str, float], name: str) -> float:
    return 1 / metrics["request_throughput"] if name == "throughput" else metrics[f"{name}_ms"] / 1e3


def as_samples(run: RealRun, replayed: Run) -> Samples:
    deployment, simulated = replayed.deployment, replayed.metrics()
    names = tuple(
        name
        for name in _FITTED
        if name == "throughput" or (f"{name}_ms" in run.measured and simulated[f"{name}_ms"] > 0)
    )

    def predict(gpu: Gpu, constants: Constants) -> Floats:
        changed = replace(deployment, cost=step_cost(gpu, deployment.model, constants, deployment.placement))
        metrics = simulate(changed, run.traffic, run.policy, timeline_rows=2).metrics()
        return np.array([_seconds(metrics, name) for name in names])

    extent = replayed.extent()
    lengths = run.traffic.input_tokens.mean(), run.traffic.output_tokens.mean()
    shape = (extent.active_parameters_b, extent.gpus, extent.decodes, *lengths)
    return Samples(
        samples.RUN,
        np.array([_seconds(run.measured, name) for name in names]),
        predict,
        weights=np.array([_FITTED[name] for name in names]),
        extent=extent,
        stack=deployment.stack,
        labels=names,
        workload=tuple(np.rint(np.log2(shape))),
    )
