"""GuideLLM's `benchmarks.json`: a benchmark for each load of a sweep.

Its time per output token includes the first token, so it is not vLLM's TPOT. Its inter-token latency is,
for one request, but the mean weighs requests by their lengths. We take the plain mean where it lists them.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import AliasChoices, Field

from hwbed.core.errors import suggest
from hwbed.core.settings import Count, NonNegative, Positive
from hwbed.serving.calibrate.results.lengths import Spread, ascending, redrawn
from hwbed.serving.calibrate.results.load import EVEN, Load, Sent
from hwbed.serving.calibrate.results.record import (
    BenchResult,
    Fields,
    Origin,
    Record,
    Requests,
    Tokens,
    lacking,
    latency,
    none_completed,
    note_failures,
)
from hwbed.sim.calibration.source import Unusable

MARKS = ("benchmarks",)
_PERCENTS = {"p001": 0.1, "p01": 1, "p05": 5, "p999": 99.9} | {
    f"p{n}": n for n in (10, 25, 50, 75, 90, 95, 99)
}
_OLD_LIMIT, _NEW_LIMIT = 512, 10_240
"""GuideLLM's own limit on the requests in flight, in 0.5 and in 0.8."""
_STRATEGIES = ("synchronous", "throughput", "concurrent", "constant", "poisson", "trace")
_CUT_OFF_SHARE = 0.05
"""Requests cut off by the end of a run are replayed if they made this share of its tokens."""
_WRITTEN = "GuideLLM writes it to benchmarks.json."
_ALL_REQUESTS = "run it without --sample-requests, --output-sampling or a sample_size."


class _Distribution(Fields):
    mean: Tokens = 0
    median: NonNegative | None = None
    min: Tokens | None = None
    max: Tokens | None = None
    count: NonNegative = 0
    percentiles: dict[str, NonNegative] = Field(default_factory=dict)

    def spread(self) -> Spread:
        known: dict[float, float | None] = {0: self.min, 100: self.max}
        return Spread(
            self.mean, known | {percent: self.percentiles.get(key) for key, percent in _PERCENTS.items()}
        )

    def latency(self, name: str, ms_per_unit: float = 1) -> dict[str, float]:
        found = latency(name, self.mean, self.median, self.percentiles.get("p99"))
        return {key: value * ms_per_unit for key, value in found.items()}


class _ByStatus(Fields):
    successful: _Distribution = Field(default_factory=_Distribution)
    incomplete: _Distribution = Field(default_factory=_Distribution)
    total: _Distribution = Field(default_factory=_Distribution)


class _Totals(Fields):
    successful: Requests
    errored: Requests = 0
    incomplete: Requests = 0


class _Metrics(Fields):
    request_totals: _Totals | None = None
    requests_per_second: _ByStatus = Field(default_factory=_ByStatus)
    request_concurrency: _ByStatus = Field(default_factory=_ByStatus)
    request_latency: _ByStatus = Field(default_factory=_ByStatus)
    prompt_token_count: _ByStatus = Field(default_factory=_ByStatus)
    output_token_count: _ByStatus = Field(default_factory=_ByStatus)
    time_to_first_token_ms: _ByStatus = Field(default_factory=_ByStatus)
    inter_token_latency_ms: _ByStatus = Field(default_factory=_ByStatus)


class _Request(Fields):
    start_s: float | None = Field(None, validation_alias=AliasChoices("request_start_time", "start_time"))
    end_s: float | None = Field(None, validation_alias=AliasChoices("request_end_time", "end_time"))
    prompt_tokens: Tokens = 0
    output_tokens: Tokens = 0
    inter_token_latency_ms: NonNegative = 0


class _Listed(Fields):
    successful: list[_Request] = Field(default_factory=list)
    incomplete: list[_Request] = Field(default_factory=list)


class _Strategy(Fields):
    type_: str
    streams: Count | None = None
    rate: Positive | None = None
    max_concurrency: Count | None = None
    rampup_duration: NonNegative = 0
    initial_burst: bool = False


class _Backend(Fields):
    model: str = Field(default="", validation_alias=AliasChoices("model", "backend_model"))
    kind: str = ""


class _Config(Fields):
    strategy: _Strategy | None = None
    backend: _Backend = Field(default_factory=_Backend)


class _Benchmark(Fields):
    """Up to 0.3, the settings are in `args`, the model in `worker`, and the totals outside `metrics`."""

    config: _Config = Field(default_factory=_Config, validation_alias=AliasChoices("config", "args"))
    worker: _Backend = Field(default_factory=_Backend)
    request_totals: _Totals | None = None
    metrics: _Metrics = Field(default_factory=_Metrics)
    requests: _Listed = Field(default_factory=_Listed)
    start_time: float = -np.inf
    end_time: float = np.inf

    def in_window(self, requests: list[_Request]) -> list[_Request]:
        """Leave out those wholly in the warm-up or the cool-down, as the statistics do."""
        return [
            each
            for each in requests
            if each.start_s is not None
            and each.start_s <= self.end_time
            and (each.end_s is None or each.end_s >= self.start_time)
        ]


def benchmarks(record: Record) -> list[dict[str, Any]]:
    """Return the benchmarks of a report, or none if the record is another tool's."""
    found = record.get("benchmarks")
    if not isinstance(found, list):
        return []
    return [each for each in found if isinstance(each, dict) and recognises(each)]


def recognises(record: Record) -> bool:
    metrics = record.get("metrics")
    return record.get("type_") == "generative_benchmark" or (
        isinstance(metrics, dict) and "requests_per_second" in metrics
    )


def read(record: Record, origin: Origin) -> BenchResult:
    benchmark, label, notes = _Benchmark.read(record, origin.where), origin.label, list[str]()
    metrics = benchmark.metrics
    totals = _totals(benchmark, origin)
    note_failures(label, totals.successful, totals.successful + totals.errored, notes)
    measured = {"request_throughput": metrics.requests_per_second.successful.mean}
    measured |= metrics.time_to_first_token_ms.successful.latency("ttft")
    measured |= metrics.inter_token_latency_ms.successful.latency("tpot")
    measured |= metrics.request_latency.successful.latency("e2el", ms_per_unit=1e3)
    listed = benchmark.in_window(benchmark.requests.successful)
    if len(listed) == totals.successful:
        if gaps_ms := [each.inter_token_latency_ms for each in listed if each.inter_token_latency_ms]:
            measured |= latency("tpot", float(np.mean(gaps_ms)), None, float(np.percentile(gaps_ms, 99)))
        sent = _as_listed(listed, benchmark.in_window(benchmark.requests.incomplete))
    else:
        sent = _as_summarised(metrics, totals, label, notes)
    if cut_off := len(sent.inputs) - totals.successful:
        measured["request_throughput"] *= len(sent.inputs) / totals.successful
        notes.append(
            f"{label} ended with {cut_off:,} requests part done. They are replayed as far as they got, and "
            "count in its throughput."
        )
    backend = benchmark.config.backend
    load = _load(benchmark.config.strategy, metrics.request_concurrency.total.max or 0)
    return BenchResult(
        label,
        origin.where,
        "GuideLLM",
        backend.model or benchmark.worker.model or None,
        load.traffic(sent, measured, label, notes),
        measured,
        stack="vllm" if backend.kind.startswith("vllm") else None,
        notes=tuple(notes),
    )


def _totals(benchmark: _Benchmark, origin: Origin) -> _Totals:
    metrics = benchmark.metrics
    totals = metrics.request_totals or benchmark.request_totals
    if totals and not totals.successful:
        raise none_completed()
    for key in ("requests_per_second", "prompt_token_count", "output_token_count"):
        if not getattr(metrics, key).successful.mean:
            raise lacking(f"metrics.{key}.successful.mean", _WRITTEN)
    if totals:
        return totals
    if (count := round(metrics.prompt_token_count.successful.count)) < 1:
        raise lacking("metrics.request_totals", _WRITTEN)
    return _Totals.read({"successful": count}, origin.where)


def _as_listed(done: list[_Request], cut_off: list[_Request]) -> Sent:
    begun = [each for each in cut_off if each.output_tokens]
    if sum(each.output_tokens for each in begun) < _CUT_OFF_SHARE * sum(each.output_tokens for each in done):
        begun = []
    # The server's count of a prompt comes with the last token, so a request cut off may lack it.
    typical = round(sum(each.prompt_tokens for each in done) / len(done))
    return Sent.in_order(
        [(each.start_s or 0, each.prompt_tokens or typical, each.output_tokens) for each in done + begun]
    )


def _as_summarised(metrics: _Metrics, totals: _Totals, label: str, notes: list[str]) -> Sent:
    prompts, answers = metrics.prompt_token_count.successful, metrics.output_token_count.successful
    remedy = f"To replay the real ones, {_ALL_REQUESTS}"
    inputs, outputs = redrawn(prompts.spread(), answers.spread(), totals.successful, label, remedy, notes)
    if answers.min != answers.max:
        notes.append(f"{label} gives TPOT only as a mean over tokens, in which long requests count for more.")
    partial = metrics.output_token_count.incomplete
    count = min(round(partial.count), totals.incomplete)
    if not partial.spread().has_range or count * partial.mean < _CUT_OFF_SHARE * outputs.sum():
        return Sent(inputs, outputs)
    begun = ascending(partial.spread(), count)[::-1]  # The last to be sent got the least far.
    begun = begun[begun > 0]
    return Sent(np.append(inputs, np.resize(inputs, len(begun))), np.append(outputs, begun))


def _load(strategy: _Strategy | None, peak_in_flight: float) -> Load:
    if strategy is None:
        raise lacking("config.strategy", _WRITTEN)
    most = strategy.max_concurrency or (_OLD_LIMIT if peak_in_flight <= _OLD_LIMIT else _NEW_LIMIT)
    unsteady = Load(
        irregular=f"its load ({strategy.type_}) varies, so a replay needs every request: {_ALL_REQUESTS}"
    )
    if strategy.rampup_duration or strategy.type_ == "trace":
        return unsteady
    match strategy.type_:
        case "synchronous":
            return Load(1)
        case "throughput":
            return Load(most)
        case "concurrent":
            if strategy.streams is None:
                raise lacking("strategy.streams", _WRITTEN)
            return Load(strategy.streams)
        case "constant" | "poisson":
            if strategy.rate is None:
                raise lacking("strategy.rate", _WRITTEN)
            load = Load(most, strategy.rate, EVEN if strategy.type_ == "constant" else 1)
            return replace(load, head_start_s=1.0) if strategy.initial_burst else load
    raise Unusable(f"unknown strategy '{strategy.type_}'. {suggest(strategy.type_, _STRATEGIES)}")
