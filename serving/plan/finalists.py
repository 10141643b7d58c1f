"""A candidate's row in the tables, and what more is found out about a finalist."""

import json
import math
from dataclasses import dataclass
from typing import Any

from hwbed.serving.plan.search import is_stock
from hwbed.serving.plan.space import Candidate
from hwbed.serving.plan.trials import Trials, sameness, serve
from hwbed.serving.search.labels import described, hosts_of, server_keys
from hwbed.serving.simulate import targets
from hwbed.sim import Run

HOURS_A_MONTH = 730
_RATE_PRECISION = 1.02
_FIRST_STEP = 0.85
_SLOWEST = 1 / 64


def candidate_row(candidate: Candidate, trials: Trials) -> dict[str, Any]:
    serving, trial, offer = candidate.serving, trials.of(candidate), candidate.shape.layout.offer
    engine, server, speculation = (
        serving.engine,
        candidate.shape.layout.server,
        serving.engine.speculative_config,
    )
    shares = trials.shares(candidate)
    return {
        "deployment": described(serving),
        "gpu": offer.name,
        "stack": serving.stack,
        "replicas": candidate.replicas,
        "gpus_in_all": candidate.gpus,
        "gpus_rented": offer.rented(candidate.gpus),
        "hosts_a_replica": hosts_of(serving.gpu, server.gpus),
        "tensor_parallel_size": engine.tensor_parallel_size,
        "pipeline_parallel_size": engine.pipeline_parallel_size,
        "data_parallel_size": engine.data_parallel_size,
        "enable_expert_parallel": engine.enable_expert_parallel,
        "quantization": engine.quantization or "none",
        "kv_cache_dtype": engine.kv_cache_dtype,
        "speculation": f"{speculation.method} {speculation.num_speculative_tokens}"
        if speculation
        else "none",
        "enable_prefix_caching": server.prefix_caching,
        "scheduler": serving.scheduler.title,
        "prefill_replicas": serving.scheduler.prefill_replicas(candidate.replicas),
        "max_num_batched_tokens": engine.max_num_batched_tokens,
        "max_num_seqs": engine.max_num_seqs,
        "cost_per_hour": candidate.cost,
        **trial.values,
        "refused": trial.refused,
        "strain": max(shares.values()),
        "binding": max(shares, key=shares.__getitem__),
        "meets_targets": max(shares.values()) <= 1,
        "chance": trials.chances.get(sameness(candidate), math.nan),
    }


def _fastest_speed(candidate: Candidate, trials: Trials) -> float:
    """Return how much faster the same traffic can come, and still meet the targets as simulated.

    A short trace can meet them while its queue grows, so the rate is at most the saturated one.
    """
    draw, trial = trials.draws[0], trials.of(candidate)
    if trial.is_hopeless:
        return 0.0

    def meets(speed: float) -> bool:
        return trials.judged(candidate, draw.faster(speed), bands=trial.bands).is_within(trials.limits)

    least = 1.0 if max(trials.shares(candidate).values()) <= 1 else _SLOWEST
    low = high = trials.capacity(candidate) / draw.rate
    step = _FIRST_STEP
    while low > least and not meets(low):
        low, high, step = max(low * step, least), low, step * step
    if low == _SLOWEST and not meets(low):
        return 0.0
    while high > low * _RATE_PRECISION:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if meets(middle) else (low, middle)
    return low


@dataclass(frozen=True)
class Finalist:
    candidate: Candidate
    run: Run
    row: dict[str, Any]


def examine(candidate: Candidate, role: str, trials: Trials) -> Finalist:
    chance, run = trials.chance(candidate), serve(candidate, trials.draws[0].traffic)
    row, metrics, speed = candidate_row(candidate, trials), run.metrics(), _fastest_speed(candidate, trials)
    spent, outputs = candidate.cost * run.duration_s / 3600, metrics["total_output_tokens"]
    tokens, rate = metrics["total_input_tokens"] + outputs, trials.draws[0].rate
    verdict = "marginal" if row["meets_targets"] else "failing"
    more = {
        "cost_per_month": HOURS_A_MONTH * candidate.cost,
        "cost_per_million_tokens": 1e6 * spent / tokens if tokens else math.nan,
        "cost_per_million_output_tokens": 1e6 * spent / outputs if tokens else math.nan,
        "load": math.nan if row["refused"] else rate / trials.capacity(candidate),
        "sustainable_rate": speed * rate,
        "headroom": speed - 1,
        "request_goodput": targets.goodput(run, trials.limits),
        "in_stock_vllm": is_stock(candidate),
        **run.trust().columns(),
        "scenario": json.dumps(server_keys(candidate.serving)),
    }
    head = {"role": role, "verdict": "safe" if chance >= trials.confidence else verdict}
    return Finalist(candidate, run, head | row | more)
