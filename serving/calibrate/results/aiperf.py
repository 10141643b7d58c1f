"""The summaries of AIPerf and of GenAI-Perf, whose layout it kept.

Their inter-token latency is a mean over requests of (latency - TTFT) / (output - 1), which is vLLM's TPOT.
Warm-up and failed requests are in none of the statistics.
"""

import math
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field

from hwbed.core.errors import InputError
from hwbed.core.settings import NonNegative
from hwbed.serving.calibrate.results import aiperf_requests
from hwbed.serving.calibrate.results.aiperf_config import Config
from hwbed.serving.calibrate.results.lengths import Spread, redrawn
from hwbed.serving.calibrate.results.load import Sent
from hwbed.serving.calibrate.results.record import (
    MOST_REQUESTS,
    BenchResult,
    Fields,
    Origin,
    Record,
    lacking,
    latency,
    none_completed,
    note_cache_hits,
    note_failures,
)
from hwbed.sim.calibration.source import Unusable

MARKS = ("input_config", "aiperf_version", "request_start_ns", "request_throughput")
_MS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "sec": 1e3, "s": 1e3}
_PERCENTS = (1, 5, 10, 25, 50, 75, 90, 95, 99)
_SUMMARY = "`aiperf profile` writes it to profile_export_aiperf.json."


class _Metric(Fields):
    unit: str = ""
    avg: NonNegative = 0
    min: NonNegative | None = None
    max: NonNegative | None = None
    p1: NonNegative | None = None
    p5: NonNegative | None = None
    p10: NonNegative | None = None
    p25: NonNegative | None = None
    p50: NonNegative | None = None
    p75: NonNegative | None = None
    p90: NonNegative | None = None
    p95: NonNegative | None = None
    p99: NonNegative | None = None


def _metric(*names: str) -> Any:
    return Field(default_factory=_Metric, validation_alias=AliasChoices(*names) if names else None)


class _Summary(Fields):
    request_throughput: _Metric = _metric()
    request_count: _Metric = _metric()
    error_request_count: _Metric = _metric()
    request_latency: _Metric = _metric()
    time_to_first_token: _Metric = _metric("time_to_first_token", "ttft")
    inter_token_latency: _Metric = _metric()
    input_sequence_length: _Metric = _metric()
    output_sequence_length: _Metric = _metric()
    total_isl: _Metric = _metric()
    total_osl: _Metric = _metric()
    overall_usage_prompt_cache_read_pct: _Metric = _metric()
    spec_decode_token_weighted_acceptance_length: _Metric = _metric()
    total_spec_decode_steps: _Metric = _metric()
    total_draft_tokens: _Metric = _metric()
    was_cancelled: bool = False
    input_config: Config | None = None


def recognises(record: Record) -> bool:
    if "input_config" in record or "aiperf_version" in record or aiperf_requests.is_request(record):
        return True
    return isinstance(record.get("request_throughput"), dict)


def read(record: Record, origin: Origin) -> BenchResult:
    first_layout = record.get("records")  # AIPerf 0.1 kept the metrics under this key.
    summary = _Summary.read(
        {**first_layout, **record} if isinstance(first_layout, dict) else record, origin.where
    )
    count, config = _count(summary), summary.input_config
    if config is None:
        raise lacking("input_config", _SUMMARY)
    # Every run's file has the same name, in a folder of its own.
    origin = replace(origin, label=f"{origin.path.resolve().parent.name}/{origin.label}")
    label, notes = origin.label, list[str]()
    note_failures(label, count, count + round(summary.error_request_count.avg), notes)
    note_cache_hits(label, summary.overall_usage_prompt_cache_read_pct.avg / 100, notes)
    if summary.was_cancelled:
        notes.append(f"{label} was cancelled. The requests then in flight are not replayed.")
    inputs = _spread(summary.input_sequence_length, summary.total_isl, count, "input_sequence_length")
    outputs = _spread(summary.output_sequence_length, summary.total_osl, count, "output_sequence_length")
    sent = aiperf_requests.beside(origin, count, outputs.mean, notes)
    if sent is None:
        remedy = f"To replay the real ones, {aiperf_requests.REMEDY}"
        sent = Sent(*redrawn(inputs, outputs, count, label, remedy, notes))
    measured = {"request_throughput": summary.request_throughput.avg}
    measured |= _latency("ttft", summary.time_to_first_token, "time_to_first_token")
    measured |= _latency("tpot", summary.inter_token_latency, "inter_token_latency")
    measured |= _latency("e2el", summary.request_latency, "request_latency")
    if not summary.time_to_first_token.avg:
        notes.append(f"{label} has no time_to_first_token or inter_token_latency. Run it with --streaming.")
    return BenchResult(
        label,
        origin.where,
        config.tool,
        config.model_id(),
        config.load().traffic(sent, measured, label, notes),
        measured,
        stack=config.stack(),
        engine=_engine(summary),
        notes=tuple(notes),
    )


def _count(summary: _Summary) -> int:
    if summary.error_request_count.avg and not summary.request_count.avg:
        raise none_completed()
    if not summary.request_throughput.avg:
        raise lacking("request_throughput", _SUMMARY)
    if summary.request_throughput.unit not in ("", "requests/sec"):
        problem = f"expected requests/sec; got {summary.request_throughput.unit}."
        raise InputError(problem, key=("request_throughput", "unit"))
    if (count := round(summary.request_count.avg)) < 1:
        raise lacking("request_count", "AIPerf writes it, and so does GenAI-Perf 0.0.10 or later.")
    if count > MOST_REQUESTS:
        raise InputError(f"the limit is {MOST_REQUESTS:,}; got {count:,}.", key=("request_count",))
    return count


def _spread(each: _Metric, total: _Metric, count: int, key: str) -> Spread:
    if not (mean := each.avg or total.avg / count):
        raise lacking(key, "AIPerf writes it with --endpoint-type chat or completions.")
    if max(mean, each.max or 0) > 1e9:
        raise Unusable("a length is at most 1e9 tokens.", key=(key,))
    percentiles: dict[float, float | None] = {percent: getattr(each, f"p{percent}") for percent in _PERCENTS}
    return Spread(mean, percentiles | {0: each.min, 100: each.max})


def _latency(name: str, metric: _Metric, key: str) -> dict[str, float]:
    found = latency(name, metric.avg, metric.p50, metric.p99)
    if found and metric.unit not in _MS:
        raise InputError(f"expected one of {', '.join(_MS)}; got '{metric.unit}'.", key=(key, "unit"))
    return {statistic: value * _MS[metric.unit] for statistic, value in found.items()}


def _engine(summary: _Summary) -> dict[str, Any]:
    if not (accepted := summary.spec_decode_token_weighted_acceptance_length.avg):
        return {}
    speculation: dict[str, Any] = {"acceptance_length": accepted}
    if steps := summary.total_spec_decode_steps.avg:
        speculation["num_speculative_tokens"] = math.ceil(summary.total_draft_tokens.avg / steps)
    return {"speculative_config": speculation}
