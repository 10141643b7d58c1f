"""The `plan` study on the page's model, traffic and targets, with each deployment ready to be loaded."""

import json
from typing import Any

import pandas as pd

from hwbed.core.display import plotting
from hwbed.explorer.allowed import PLAN, SETUP
from hwbed.explorer.job import Answer, Job
from hwbed.explorer.jobs.overview import setup_in
from hwbed.explorer.setups import Setup, only, value_at, without
from hwbed.report.page import cell_text

_CHOSEN = (
    "tensor_parallel_size",
    "quantization",
    "max_num_batched_tokens",
    "max_num_seqs",
    "kv_cache_tokens",
)
_DEPLOYMENT = ("stack", "engine", "scheduler", "replicas", "router")


def scenario(job: Job) -> Setup:
    setup = without(setup_in(job), *(f"engine.{name}" for name in _CHOSEN))
    kept = only(setup, "seed", "model", "stack", "engine", "workload", "targets")
    return {"study": "plan", **kept, **job.gate.checked(PLAN, job.request.get("plan") or {})}


def _loadable(job: Job, made: Setup, gpus: dict[str, Any], row: dict[Any, Any]) -> Answer:
    """Return a row with the whole set-up that it stands for. The study's paths become the page's names."""
    deployment = only(json.loads(row.pop("scenario")), *_DEPLOYMENT)
    if value_at(deployment, "engine.speculative_config"):
        deployment["engine"]["speculative_config"] = made["engine"]["speculative_config"]
    own = {path: name for name, path in job.gate.schedulers.items()}
    if scheduler := deployment.get("scheduler"):
        scheduler = scheduler if isinstance(scheduler, dict) else {"name": scheduler}
        name = scheduler.get("name", "default")
        deployment["scheduler"] = scheduler | {"name": own.get(name, name)}
    setup = {"gpu": gpus[row["gpu"]], **only(made, "seed", "model", "workload", "targets"), **deployment}
    return row | {"setup": job.gate.checked(SETUP, setup)}


def answer(job: Job) -> Answer:
    made = scenario(job)
    sweep = job.sweep(made)
    outcomes = job.outcomes(sweep)
    with plotting.style():
        summary = sweep.scenario.study.summarize(outcomes)
    offers = zip(outcomes[0].settings.gpus, made["gpus"], strict=True)
    gpus = {offer.name: written["gpu"] for offer, written in offers}

    def rows(name: str) -> list[Answer]:
        table = outcomes[0].result.tables.get(name, pd.DataFrame())
        return [_loadable(job, made, gpus, row) for row in table.to_dict("records")]

    finalists = summary.tables.get("finalists", pd.DataFrame())
    return {
        "yaml": job.gate.exported(made),
        "headline": summary.headline,
        "conclusion": summary.conclusion,
        "card": list(summary.card.items()),
        "table": {
            "columns": list(finalists.columns),
            "rows": [list(map(cell_text, row)) for row in finalists.itertuples(index=False)],
        },
        "finalists": rows("finalist_details"),
        "frontier": rows("frontier"),
        "warnings": job.warnings(outcomes, *summary.warnings),
    }
