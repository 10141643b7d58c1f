"""One set-up: its figures, its memory and its steps. It draws nothing, and so can follow a slider."""

from typing import Any

from hwbed.explorer.allowed import SETUP
from hwbed.explorer.job import Answer, Job
from hwbed.explorer.jobs.figures import checked_price, figures_of
from hwbed.explorer.setups import Setup
from hwbed.methods.shared.serving_notes import assumptions
from hwbed.serving.simulate import breakdown, opening, targets
from hwbed.serving.simulate.settings import Serving
from hwbed.serving.simulate.summary import rows_and_means


def setup_in(job: Job) -> Setup:
    setup: Setup = job.gate.checked(SETUP, job.request.get("setup") or {})
    return setup


def scenario(job: Job) -> Setup:
    return {"study": "serving", **setup_in(job)}


def price_for(settings: Serving, price: Any) -> float | None:
    """One price cannot stand for two kinds of GPU."""
    return checked_price(price) if settings.prefiller().gpu == settings.gpu else None


def _in_effect(settings: Serving, requests: float) -> dict[str, Any]:
    """Return the values that the run had, for fields that were left empty."""
    server, gpu = settings.deployment(), settings.gpu
    limits = server.limits
    return {
        "engine.max_num_seqs": limits.max_num_seqs,
        "engine.max_num_batched_tokens": limits.max_num_batched_tokens,
        "engine.max_model_len": server.max_model_len,
        "engine.gpu_memory_utilization": settings.rules.gpu_memory_utilization,
        "engine.enable_prefix_caching": server.prefix_caching,
        "engine.enable_chunked_prefill": limits.chunked_prefill,
        "engine.async_scheduling": limits.async_scheduling,
        "engine.stream_interval": limits.stream_interval,
        "gpu.memory_gb": gpu.memory_gb,
        "gpu.memory_bandwidth_gb_s": gpu.memory_bandwidth_gb_s,
        "gpu.tflops.bf16": gpu.tflops.bf16,
        "gpu.tflops.fp8": gpu.tflops.fp8,
        "gpu.tflops.fp4": gpu.tflops.fp4,
        "gpu.link.bandwidth_gb_s": gpu.link.bandwidth_gb_s if gpu.link else None,
        "gpu.link.between_nodes_gb_s": gpu.link.between_nodes_gb_s if gpu.link else None,
        "workload.requests": requests,
    }


def answer(job: Job) -> Answer:
    outcomes = job.run(scenario(job))
    settings: Serving = outcomes[0].settings
    means = rows_and_means(outcomes)[1]
    metrics: dict[Any, Any] = means.to_dict("records")[0]
    return {
        "headline": opening.of_one(means, settings),
        "stack": settings.rules.title,
        "metrics": metrics,
        "figures": figures_of(metrics, price_for(settings, job.request.get("price"))),
        "targets": settings.targets,
        "close_to_target": [
            name for name, limit in settings.targets.items() if targets.is_close(metrics, name, limit)
        ],
        "memory": breakdown.gpu_memory(outcomes[:1]).to_dict("records"),
        "steps": [
            {"steps": row.pop("steps"), "share": row.pop(breakdown.SHARE), "parts": row}
            for row in breakdown.step_time(outcomes[:1])
            .drop(columns="cell", errors="ignore")
            .to_dict("records")
        ],
        "in_effect": _in_effect(settings, metrics["completed"] + metrics["failed"]),
        "warnings": job.warnings(outcomes[:1]),
        "assumptions": [job.gate.without_paths(text) for text in assumptions([settings.deployment()])],
    }
