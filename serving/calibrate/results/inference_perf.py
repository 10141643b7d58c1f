"""The lifecycle reports of inference-perf: one for each stage, and a summary of them all.

Times are in seconds. Its `constant` load draws exponential gaps, as its `poisson` load does. The model and
the server are in the `config.yaml` that it writes beside the reports.
"""

import math
import re
from pathlib import Path

from pydantic import AliasChoices, Field

from hwbed.core.io.documents import read_yaml
from hwbed.core.io.files import read_text
from hwbed.core.settings import Count, NonNegative, Positive
from hwbed.serving.calibrate.results.lengths import Spread, redrawn
from hwbed.serving.calibrate.results.load import Load, Sent, in_flight
from hwbed.serving.calibrate.results.record import (
    BenchResult,
    Fields,
    Origin,
    Record,
    Requests,
    lacking,
    latency,
    none_completed,
    note_cache_hits,
    note_failures,
)
from hwbed.sim.calibration.companions import config_beside
from hwbed.sim.calibration.source import Unusable

MARKS = ("load_summary", "end_time")
_PER_STAGE = (
    "inference-perf writes it to stage_N_lifecycle_metrics.json, with "
    "report.request_lifecycle.per_stage: true."
)
_LATE_S = 1.0
"""Requests sent this late on average were waiting for a free client."""
Statistics = dict[str, NonNegative]


class _Latencies(Fields):
    request_latency: Statistics = Field(default_factory=dict)
    time_to_first_token: Statistics = Field(default_factory=dict)
    time_per_output_token: Statistics = Field(default_factory=dict)
    inter_token_latency: Statistics = Field(default_factory=dict)


class _Throughput(Fields):
    requests_per_sec: NonNegative = 0
    output_tokens_per_sec: NonNegative = 0


class _Successes(Fields):
    count: Requests | None = None
    latency: _Latencies = Field(default_factory=_Latencies)
    throughput: _Throughput = Field(default_factory=_Throughput)
    prompt_len: Statistics = Field(default_factory=dict)
    prompt_tokens: Statistics = Field(default_factory=dict)
    output_len: Statistics = Field(default_factory=dict)
    output_tokens: Statistics = Field(default_factory=dict)
    """The server's own count. `output_len` is the client's, from tokenizing the text again."""


class _Failures(Fields):
    count: Requests = 0


class _Stage(Fields):
    rate: Positive | None = Field(default=None, validation_alias=AliasChoices("rate", "requested_rate"))
    concurrency: Count | None = Field(
        default=None, validation_alias=AliasChoices("concurrency", "concurrency_level")
    )


class _Sending(_Stage):
    achieved_rate: NonNegative = 0
    schedule_delay: dict[str, float] = Field(default_factory=dict)


class _Report(Fields):
    load_summary: _Sending = Field(default_factory=_Sending)
    successes: _Successes = Field(default_factory=_Successes)
    failures: _Failures = Field(default_factory=_Failures)


class _Plan(Fields):
    type: str = ""
    stages: list[_Stage] = Field(default_factory=list)


class _Server(Fields):
    type: str | None = None
    model_name: str | None = None


class _Config(Fields):
    load: _Plan = Field(default_factory=_Plan)
    server: _Server = Field(default_factory=_Server)


def recognises(record: Record) -> bool:
    return "load_summary" in record


def is_request(record: Record) -> bool:
    return {"start_time", "end_time", "info", "error"} <= record.keys()


def read(record: Record, origin: Origin) -> BenchResult:
    if not record["load_summary"]:
        raise Unusable(f"it holds the server's Prometheus metrics, and not the load. {_PER_STAGE}")
    if re.search(r"adapter_.*_lifecycle_metrics", origin.path.name):
        raise Unusable("it holds one adapter's part of a run. Give the stage's own report.")
    report, config = _Report.read(record, origin.where), _config(origin.path)
    done, notes = report.successes, list[str]()
    label = f"{origin.path.resolve().parent.name}/{origin.label}"  # Every run's files have the same names.
    if done.count == 0:
        raise none_completed()
    if done.count is None:
        raise lacking("successes.count", _PER_STAGE)
    stage, served = _stage(report.load_summary, config.load, origin.path), done.throughput.requests_per_sec
    is_late = report.load_summary.schedule_delay.get("mean", 0) > _LATE_S and not stage.concurrency
    if is_late and not served:
        raise lacking("successes.throughput.requests_per_sec", _PER_STAGE)
    note_failures(label, done.count, done.count + report.failures.count, notes)
    note_cache_hits(
        label, done.prompt_tokens.get("cached", 0) / (done.prompt_tokens.get("total") or 1), notes
    )
    inputs = _spread("prompt_len", done.prompt_tokens, done.prompt_len)
    outputs = _spread("output_len", done.output_tokens, done.output_len)
    sent = Sent(*redrawn(inputs, outputs, done.count, label, "", notes))
    measured = {"request_throughput": served} if served else {}
    measured |= _latency("ttft", done.latency.time_to_first_token)
    scale = _tpot_scale(done, outputs.mean)
    measured |= {key: ms * scale for key, ms in _latency("tpot", done.latency.time_per_output_token).items()}
    measured |= _latency("e2el", done.latency.request_latency)
    if not done.latency.time_to_first_token:
        notes.append(f"{label} has no time_to_first_token. Run it with api.streaming: true.")
    if config.server.type == "mock":
        raise Unusable("its server was a mock, so it is no measurement.")
    if not measured:
        raise lacking("successes.latency", _PER_STAGE)
    not_for_fits = None
    if stage.concurrency:
        load = Load(stage.concurrency)
    elif is_late:
        load = Load(max(round(min(in_flight(sent, measured), done.count)), 1))
        notes.append(
            f"{label} sent its requests late, so it is replayed as a closed loop of {load.concurrency:,}."
        )
    elif rate := report.load_summary.achieved_rate or stage.rate:
        load = Load(rate=rate)
    elif served:
        load = Load(rate=served)
        notes.append(
            f"{label} has no load_summary.requested_rate, so it is replayed as one stage at the rate that it "
            f"served. {_PER_STAGE}"
        )
    else:
        load, lack = Load(1), f"has {done.count:,} requests, but not how fast they were sent or served"
        notes.append(
            f"{label} {lack}. It is replayed one request at a time, so the simulated latencies are the least "
            f"that any load gives. {_PER_STAGE}"
        )
        not_for_fits = (
            f"it {lack}. A fit needs load_summary.requested_rate or successes.throughput.requests_per_sec. "
            f"{_PER_STAGE}"
        )
    return BenchResult(
        label,
        origin.where,
        "inference-perf",
        config.server.model_name,
        load.traffic(sent, measured, label, notes),
        measured,
        stack=config.server.type,
        stack_is_presumed=config.server.type is not None,
        notes=tuple(note.strip() for note in notes),
        not_for_fits=not_for_fits,
    )


def _config(report: Path) -> _Config:
    path = config_beside(report)
    # Another program's config.yaml may lie in the same folder.
    if not path.is_file() or not re.search(r"(?m)^load:", read_text(path)):
        return _Config()
    return _Config.read(read_yaml(path).data, str(path))


def _stage(sending: _Sending, plan: _Plan, path: Path) -> _Stage:
    """Return the load that was asked for: from the report, or else from the configuration."""
    if plan.type.startswith("trace"):
        raise Unusable("it followed a trace's times, and does not record them. Use another load.type.")
    if sending.concurrency or (sending.rate and plan.type != "concurrent"):
        return sending
    number = re.search(r"stage_(\d+)_lifecycle", path.name)
    if number and int(number[1]) < len(plan.stages):
        return plan.stages[int(number[1])]
    if len({(stage.rate, stage.concurrency) for stage in plan.stages}) > 1:
        raise lacking(f"the load of each of its {len(plan.stages)} stages", _PER_STAGE)
    return plan.stages[0] if plan.stages else sending


def _spread(key: str, *choices: Statistics) -> Spread:
    given = next((each for each in choices if each.get("mean")), None)
    if given is None:
        raise lacking(f"successes.{key}.mean", _PER_STAGE)
    if max(given["mean"], given.get("max", 0)) > 1e9:
        raise Unusable("a length is at most 1e9 tokens.", key=("successes", key))
    known = {float(name[1:]): given.get(name) for name in given if re.fullmatch(r"p\d\d?(\.\d+)?", name)}
    known.setdefault(50, given.get("median"))
    return Spread(given["mean"], known | {0: given.get("min"), 100: given.get("max")})


def _tpot_scale(done: _Successes, mean_output: float) -> float:
    """Return the factor from its time per output token to vLLM's TPOT, which divides by the server's tokens.

    Older releases divide by the streamed chunks, which hold several tokens under speculation. Newer ones
    divide by the tokens in their throughput, which by default come from tokenizing the text again.
    """
    if mean_output <= 1:
        return 1.0
    times = done.latency
    whole_s, first_s, reported_s, chunk_s = (
        each.get("mean", 0.0)
        for each in (
            times.request_latency,
            times.time_to_first_token,
            times.time_per_output_token,
            times.inter_token_latency,
        )
    )
    token_s = (whole_s - first_s) / (mean_output - 1)
    if 0 < 1.1 * token_s < chunk_s and abs(reported_s - chunk_s) < abs(reported_s - token_s):
        return token_s / chunk_s
    counted = done.throughput.output_tokens_per_sec / (done.throughput.requests_per_sec or math.inf)
    return (counted - 1) / (mean_output - 1) if counted > 1 else 1.0


def _latency(name: str, seconds: Statistics) -> dict[str, float]:
    found = latency(name, seconds.get("mean"), seconds.get("median", seconds.get("p50")), seconds.get("p99"))
    return {key: 1e3 * value for key, value in found.items()}
