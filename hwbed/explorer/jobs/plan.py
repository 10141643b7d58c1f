"""The `plan` study on the page's model, traffic and targets, with each deployment ready to be loaded."""

import json
from typing import Any

import pandas as pd

from hwbed.core.display import plotting
from hwbed.core.io.documents import parse_yaml
from hwbed.explorer.allowed import PLAN, SETUP, written_out
from hwbed.explorer.job import Answer, Job
from hwbed.explorer.jobs.overview import setup_in
from hwbed.explorer.setups import Setup, changed, only, open_along, value_at, without
from hwbed.report.page import cell_text
from hwbed.serving.plan.decision import RECOMMENDED

SEARCHED = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel"),
    *("max_num_batched_tokens", "max_num_seqs"),
)
"""The plan chooses these engine keys, whatever the form says. The form's others hold, unless searched."""
_DRAFT_MODEL = "engine.speculative_config.model"


def scenario(job: Job) -> Setup:
    plan = job.gate.checked(PLAN, job.request.get("plan") or {})
    search = plan.get("search") or {}
    chosen = (f"engine.{name}" for name in (*SEARCHED, "kv_cache_tokens", *search))
    setup = without(setup_in(job), *chosen, *only(search, "stack"))
    return {"study": "plan", **only(setup, "seed", "model", "stack", "engine", "workload", "targets"), **plan}


def _setup(job: Job, made: Setup, gpu: Any, row: dict[Any, Any]) -> Setup:
    """Return the set-up that a row stands for. The study's paths become the page's names again."""
    setup: Setup = written_out(SETUP, json.loads(row["scenario"]))
    if value_at(setup, _DRAFT_MODEL) and (draft := value_at(made, _DRAFT_MODEL)):
        setup["engine"]["speculative_config"]["model"] = draft
    for name, path in job.gate.schedulers.items():
        if value_at(setup, "scheduler.name") == path:
            setup["scheduler"]["name"] = name
    setup = {**only(made, "seed", "model", "workload", "targets"), "gpu": gpu, **only(setup, *setup)}
    if "concurrency" in row and "phases" not in setup["workload"]:  # A point of the frontier.
        clients = {"workload": {"concurrency": row["concurrency"]}}
        return changed(open_along(setup, "workload.concurrency"), clients)
    return setup


def _shown(table: pd.DataFrame) -> Answer:
    rows = [list(map(cell_text, row)) for row in table.itertuples(index=False)]
    return {"columns": list(table.columns), "rows": rows}


def answer(job: Job) -> Answer:
    made = scenario(job)
    sweep = job.sweep(made)
    outcomes = job.outcomes(sweep)
    with plotting.style():
        summary = sweep.scenario.study.summarize(outcomes)
    result, offers = outcomes[0].result, zip(outcomes[0].settings.gpus, made["gpus"], strict=True)
    gpus = {offer.name: written["gpu"] for offer, written in offers}
    changes = result.tables.get("changes", pd.DataFrame(columns=["search"]))

    def loadable(name: str) -> list[Answer]:
        rows: list[dict[Any, Any]] = result.tables.get(name, pd.DataFrame()).to_dict("records")
        return [
            without(row, "scenario") | {"setup": _setup(job, made, gpus[row["gpu"]], row)} for row in rows
        ]

    return {
        "yaml": job.gate.exported(made),
        "headline": summary.headline,
        "conclusion": summary.conclusion,
        "card": list(summary.card.items()),
        "has_winner": result.metrics["role"] == RECOMMENDED,
        "tables": {name: _shown(table) for name, table in summary.tables.items()},
        "finalists": loadable("finalist_details"),
        "frontier": loadable("frontier"),
        "changes": [parse_yaml(f"{{{keys}}}", "a change").data for keys in changes["search"]],
        "scripts": {
            name: job.gate.without_paths(text.decode())
            for name, text in result.files.items()
            if name.endswith(".sh")
        },
        "warnings": job.warnings(outcomes, *summary.warnings),
        "assumptions": job.warnings([], *summary.assumptions),
    }
