"""Whole runs of a real server: replaying one, and fitting to one."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import Document
from hwbed.core.models.catalog import load_model, shipped_models
from hwbed.core.settings import validate
from hwbed.methods.batching import scheduler
from hwbed.sim.calibration import samples
from hwbed.sim.calibration.samples import Samples, served_with
from hwbed.sim.calibration.settings import MeasuredServer, Measurement
from hwbed.sim.calibration.source import Unusable
from hwbed.sim.cost.constants import Constants
from hwbed.sim.cost.step import StepCost
from hwbed.sim.deployment import DeploymentSettings
from hwbed.sim.engine.policy import Policy
from hwbed.sim.results.run import Run
from hwbed.sim.server.settings import Engine
from hwbed.sim.server.speculation import SpeculativeConfig
from hwbed.sim.simulation import servable, simulate
from hwbed.sim.stacks.stack import ENGINES, load_stack, releases
from hwbed.sim.traffic.requests import Traffic

# What a fit takes, the first of each that a run has, and how much it counts. TTFT swings with how the
# requests happen to bunch.
_FITTED = {
    ("throughput",): 0.5,
    ("mean_tpot", "median_tpot", "mean_e2el"): 1.0,
    ("mean_ttft", "median_ttft"): 0.03,
}
_SKETCH_ROUNDS, _LEAST_SKETCHED = 3, 16
_TUNING_MARKS = r"^meta-|(-instruct(-2507)?)?(-v0\.1)?$"
_IDEAL = {
    name: float(name.endswith(("efficiency", "overlap", "clock")))
    for name, value in vars(Constants()).items()
    if isinstance(value, float) and name not in ("mixed_tile_rows", "resident_tiles")
}


@dataclass(frozen=True)
class RealRun:
    label: str
    server: DeploymentSettings
    traffic: Traffic
    measured: Mapping[str, float]
    """Under the metrics' names in `summary.csv`."""
    policy: Policy = field(default_factory=lambda: scheduler("default"))
    not_for_fits: str | None = None

    def replay(self, gpu: Gpu | None = None) -> Run:
        server = self.server.model_copy(update={"gpu": gpu or self.server.gpu})
        return simulate(server.deployment(), self.traffic, self.policy, timeline_rows=2)

    def past_roofline(self) -> bool:
        """Say if it beat a server at peak rates, with no overhead, no idle time and an FP8 KV cache."""
        if "request_throughput" not in self.measured:
            return False
        server = self.server.with_engine(kv_cache_dtype="fp8").deployment()
        server = served_with(server, server.gpu, Constants().changed(_IDEAL))
        real = self.traffic
        traffic = Traffic(real.input_tokens, real.output_tokens, concurrency=real.concurrency)
        ideal = simulate(server, traffic, self.policy, timeline_rows=2).metrics()
        return self.measured["request_throughput"] > ideal["request_throughput"]


def recorded_server(
    entry: Measurement,
    defaults: MeasuredServer,
    gpu: Gpu,
    model_id: str | None,
    engine: Mapping[str, Any],
    notes: list[str],
    stack: str | None = None,
) -> DeploymentSettings:
    """Return a run's server, as its file records it, but for what the user sets."""
    given, own = entry.model or defaults.model, None
    name = re.sub(_TUNING_MARKS, "", (model_id or "").rstrip("/").rpartition("/")[2].lower())
    if model_id and not given:
        try:
            own = load_model(name if name in shipped_models() else model_id)
        except InputError as error:
            raise InputError(f"{error.message} Or give --model.", key=("model_id",)) from error
    elif given and name in shipped_models() and load_model(name).active_parameters != given.active_parameters:
        notes.append(f"{entry.file.path.name} records {model_id}, but is replayed with {given.name}.")
    keys = {key: engine[key] for key in Engine.model_fields if engine.get(key) is not None}
    speculation = keys.pop("speculative_config", None)
    recorded = validate(Engine, Document(keys, {(): f"the engine recorded for {entry.file.path}"}))
    stack = stack and _recorded_stack(stack, entry.stack or defaults.stack)
    server = defaults.under(entry, gpu, own, recorded, stack)
    if recorded.enable_prefix_caching and server.prefix_caching:
        notes.append(f"{entry.file.path.name} had prefix caching on, but is replayed with no hits.")
    if speculation:
        config = _speculation(speculation, server, entry.file.path.name, notes)
        server = server.with_engine(speculative_config=config)
    return server


def _recorded_stack(recorded: str, given: str | None) -> str:
    """Return the stack to replay under: the user's, if that is a release of the recorded engine."""
    engine = recorded.partition("-")[0]
    if given and load_stack(given).engine != engine:
        raise InputError(
            f"it was measured on {ENGINES[engine]}, and the stack is set to {given}. Leave `stack` out, or "
            f"give a release of {engine}."
        )
    try:
        return given or load_stack(recorded).name
    except InputError as error:
        oldest = f"{engine}-{releases(engine)[0]['version']}"
        raise Unusable(
            f"{error.message} To replay it as a known release, set `stack`, as in {oldest}."
        ) from error


def _speculation(
    recorded: dict[str, Any], server: DeploymentSettings, label: str, notes: list[str]
) -> SpeculativeConfig:
    """Complete what a file records of speculation, which is often only its acceptance."""
    config = server.engine.speculative_config
    given = {name: getattr(config, name) for name in config.model_fields_set} if config else {}
    given = {name: value for name, value in given.items() if value is not None}
    keys = dict(recorded)
    rates = keys.get("acceptance_rates")
    if rates and given.get("num_speculative_tokens", len(rates)) != len(rates):
        keys["acceptance_length"] = 1 + sum(keys.pop("acceptance_rates"))
    if given.keys() & {"acceptance_length", "acceptance_rates"}:
        keys = {key: value for key, value in keys.items() if not key.startswith("acceptance")}
    keys |= given
    if not keys.keys() & {"method", "model"}:
        if not server.model.mtp:
            raise InputError(
                "it ran with speculative decoding, but does not record the method. Set "
                "engine.speculative_config.method to eagle, eagle3, draft_model or ngram."
            )
        keys["method"] = "mtp"
        notes.append(
            f"{label} ran with speculative decoding, which is taken to use {server.model.name}'s MTP layers. "
            "Set engine.speculative_config.method if not."
        )
    if "num_speculative_tokens" not in keys and (length := keys.get("acceptance_length")):
        keys["num_speculative_tokens"] = drafts = max(math.ceil(length) - 1, 1)
        notes.append(
            f"{label} does not record the tokens drafted in a step, so {drafts} is assumed, the fewest that "
            "fit. Set engine.speculative_config.num_speculative_tokens if not."
        )
    return validate(SpeculativeConfig, Document(keys))


def check_run(run: RealRun, notes: list[str]) -> None:
    """Refuse a run that its server could not have served, and note what casts doubt on one."""
    title = ENGINES[run.server.rules.engine]
    if failures := servable(run.server.deployment(), run.traffic)[1]:
        raise InputError(
            f"{title} served requests that have {' or '.join(failures)}. Check the GPU, model and engine."
        )
    if not {"max_num_seqs", "max_num_batched_tokens"} & run.server.engine.model_fields_set:
        notes.append(
            f"A result does not record max_num_seqs or max_num_batched_tokens, so {title}'s defaults are "
            "assumed. Set engine.max_num_seqs and the like if yours differ."
        )
    if run.past_roofline():
        notes.append(
            f"{run.label} is faster than {run.server.gpu.name}'s datasheet allows. Check the GPU, model and "
            "engine. A replay has no prefix hits, and speculation only if it is recorded or set."
        )


def _seconds(metrics: Mapping[str, float], name: str) -> float:
    return 1 / metrics["request_throughput"] if name == "throughput" else metrics[f"{name}_ms"] / 1e3


def as_samples(run: RealRun, replayed: Run) -> Samples:
    with Document({}, {(): run.label}).blamed():
        return run_samples(replayed, run.measured, run.policy)


def run_samples(replayed: Run, measured: Mapping[str, float], policy: Policy) -> Samples:
    """Return what a fit takes of a real run, given one replay of it."""
    deployment, simulated = replayed.deployment, replayed.metrics()
    known = {
        key.removesuffix("_ms").removeprefix("request_") for key in measured if simulated.get(key, 0) > 0
    }
    weights = {
        next(name for name in choices if name in known): weight
        for choices, weight in _FITTED.items()
        if known.intersection(choices)
    }
    names = tuple(weights)
    if not names:
        raise Unusable("it has neither a throughput nor a latency to fit.")

    def predictor(traffic: Traffic) -> Callable[[Gpu, Constants], Floats]:
        @functools.lru_cache(maxsize=4)
        def replay(cost: StepCost) -> Floats:
            metrics = simulate(replace(deployment, cost=cost), traffic, policy, timeline_rows=2).metrics()
            return np.array([_seconds(metrics, name) for name in names])

        return lambda gpu, constants: replay(served_with(deployment, gpu, constants).cost).copy()

    # A closed loop settles within a few rounds. A queue that grows throughout a run does not.
    clients = replayed.traffic.concurrency
    sketched = (
        len(replayed.traffic)
        if clients is None
        else max(_SKETCH_ROUNDS * int(clients.max()), _LEAST_SKETCHED)
    )
    extent = replayed.extent()
    lengths = replayed.traffic.input_tokens.mean(), replayed.traffic.output_tokens.mean()
    shape = (extent.active_parameters_b, extent.gpus, extent.decodes, *lengths)
    return Samples(
        samples.RUN,
        np.array([_seconds(measured, name) for name in names]),
        predictor(replayed.traffic),
        sketch_s=predictor(replayed.traffic[:sketched]) if 2 * sketched < len(replayed.traffic) else None,
        weights=np.array(list(weights.values())),
        extent=extent,
        stack=deployment.stack,
        labels=names,
        deployment=deployment,
        workload=tuple(np.rint(np.log2(shape))),
    )
