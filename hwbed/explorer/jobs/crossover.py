"""The `crossover` study's map of EB against MB, for the page's set-up or for the paper's."""

from hwbed import catalog
from hwbed.core.display import plotting
from hwbed.core.io.documents import read_yaml
from hwbed.core.winners import is_tie
from hwbed.explorer.job import Answer, Job
from hwbed.explorer.jobs import overview
from hwbed.explorer.setups import Setup, only, without
from hwbed.methods.batching.study.crossover.claims import Findings
from hwbed.methods.batching.study.crossover.summary import summarize
from hwbed.sim.traffic.workload import Workload

_MOST_REQUESTS = 4000
_CLIENTS = [2**power for power in range(3, 12)]
_REQUESTS_A_CLIENT = 1.5


def scenario(job: Job) -> Setup:
    """The map sets the load and the scheduler itself, on one replica, and takes only the lengths."""
    if job.request.get("paper"):
        paper: Setup = read_yaml(catalog.shipped_scenarios()["crossover"]).data
        return without(paper, "models")
    setup = overview.setup_in(job)
    settings = job.sweep(overview.scenario(job)).points[0].settings
    workload: Workload = dict(settings)["workload"]
    requests = min(workload.request_count(), _MOST_REQUESTS)
    lengths = only(setup["workload"], "trace", "input_tokens", "output_tokens")
    lengths = without(lengths, "trace.time_unit", "trace.keep_bursts", "trace.conversation_column")
    if workload.trace and workload.trace.tokenizer:  # This study has several models, so it takes none's.
        lengths["trace"] = {"tokenizer": setup["model"]} | lengths["trace"]
    return {
        "study": "crossover",
        "gpus": [setup["gpu"]],
        "stack": setup.get("stack", "vllm"),
        **only(without(setup, "engine.kv_offloading_size"), "seed", "repeats", "model", "engine"),
        "workload": {**lengths, "requests": requests},
        "concurrency": [each for each in _CLIENTS if each * _REQUESTS_A_CLIENT <= max(requests, 24)],
    }


def _map(found: Findings, gpu: str) -> Answer:
    gains = found.gains("map", gpu).mean(axis=1).unstack("concurrency")
    cells = found.rows("map", gpu).groupby(["decode_share", "concurrency"])
    bands = cells["throughput_difference_band"].max().unstack("concurrency").reindex_like(gains)
    return {
        "gpu": gpu,
        "clients": gains.columns.to_numpy(),
        "decode_shares": gains.index.to_numpy(),
        "gains": gains.to_numpy(),
        "ties": is_tie(gains.to_numpy(), bands.to_numpy()),
    }


def answer(job: Job) -> Answer:
    made = scenario(job)
    outcomes = job.run(made)
    found = Findings(outcomes)
    with plotting.style():
        summary = summarize(outcomes)
    mean_input, mean_output = found.mean_lengths
    return {
        "yaml": job.gate.exported(made),
        "headline": summary.headline,
        "conclusion": summary.conclusion,
        "maps": [_map(found, gpu) for gpu in found.gpus],
        "own_share": mean_output / (mean_input + mean_output),
        "warnings": job.warnings([], *summary.warnings),
    }
