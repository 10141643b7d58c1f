"""What a plan leaves: each finalist's scenario and script, and the benchmark that settles a doubt."""

from collections.abc import Sequence
from typing import Any

from hwbed.core.io.documents import yaml_text
from hwbed.serving.commands import bench_script, launch_script, script_name
from hwbed.serving.plan.decision import MIGHT_WORK, RECOMMENDED
from hwbed.serving.plan.finalists import Finalist
from hwbed.serving.search.labels import described, gpu_keys, server_keys
from hwbed.serving.simulate.settings import Serving

WINNER, SETTLE = "winner.yaml", "settle.sh"


def _workload_keys(serving: Serving) -> dict[str, Any]:
    keys = serving.workload.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    if trace := serving.workload.trace:
        path, reading = str(trace.file.path.resolve()), keys["trace"]
        keys["trace"] = reading | {"file": path} if isinstance(reading, dict) else path
    for key, _ in serving.unused():  # Such as a shared prefix, where this server has its cache off.
        if key[0] == "workload" and len(key) == 2:
            keys.pop(str(key[1]), None)
    return keys


def scenario_text(serving: Serving, seed: int) -> str:
    """Paths are absolute, and a GPU that is not shipped is written out, so the file runs from anywhere."""
    head = {"format_version": 1, "study": "serving", "seed": seed}
    head |= {"gpu": gpu_keys(serving.gpu), "model": str(serving.model.source)}
    keys = (
        head | server_keys(serving) | {"workload": _workload_keys(serving), "targets": dict(serving.targets)}
    )
    return f"# {' '.join(described(serving).split())}. Simulate it with `hwbed run`.\n" + yaml_text(keys)


def _settling(finalist: Finalist, launch: str) -> str:
    """Measure at the contexts and batches that the plan reaches, so that the calibration covers them."""
    run, serving = finalist.run, finalist.candidate.serving
    outputs = max(round(run.traffic.output_tokens[run.served].mean()), 2)
    inputs = max(run.extent().context_tokens - outputs, 1)
    concurrencies = sorted({1, *(max(run.peak_running // part, 1) for part in (8, 3, 1))})
    return bench_script(
        serving, input_tokens=inputs, output_tokens=outputs, concurrencies=concurrencies, launch=launch
    )


def script_path(place: int, serving: Serving) -> str:
    return f"finalists/{place}-{script_name(serving)}" if place > 1 else script_name(serving)


def plan_files(finalists: Sequence[Finalist], seed: int) -> dict[str, bytes]:
    """The first finalist is the recommended one."""
    texts = {}
    for place, finalist in enumerate(finalists, start=1):
        serving, run = finalist.candidate.serving, finalist.run
        longest = int((run.traffic.input_tokens + run.traffic.output_tokens)[run.served].max())
        texts[f"finalists/{place}.yaml" if place > 1 else WINNER] = scenario_text(serving, seed)
        texts[script_path(place, serving)] = launch_script(serving, longest)
        is_in_doubt = finalist.row["role"] in (RECOMMENDED, MIGHT_WORK) and finalist.row["verdict"] != "safe"
        if is_in_doubt:
            texts[SETTLE] = _settling(finalist, script_path(place, serving))
    return {name: text.encode() for name, text in texts.items()}
