"""The chosen deployment, as a `serving` scenario and as vLLM's command line."""

import json
import shlex
from pathlib import Path
from typing import Any

from hwbed.core.hardware.gpu import Gpu, load_gpu, shipped_gpus
from hwbed.core.io.documents import yaml_text
from hwbed.core.models.catalog import shipped_models
from hwbed.core.models.hub import as_named
from hwbed.core.models.model import Model
from hwbed.serving.plan.trials import STOCK_SCHEDULERS
from hwbed.serving.simulate.settings import Serving

_CONNECTOR = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
_CHECKPOINTS = {
    "fp4": "fp4 needs an NVFP4 checkpoint of the model. Give that as the model.",
    "mixfp4": "MixFP4 is not in stock vLLM, and no shipping GPU multiplies it. NVFP4 is the nearest.",
}


def _gpu(gpu: Gpu) -> str | dict[str, Any]:
    if gpu.base in shipped_gpus() and gpu == load_gpu(gpu.base):
        return gpu.base
    return gpu.model_dump(mode="json", exclude_none=True, exclude={"base", "sources"})


def scenario_text(serving: Serving, seed: int) -> str:
    """Paths are absolute, and a GPU that is not shipped is written out, so the file runs from anywhere."""
    given = serving.model_dump(
        mode="json",
        include={"engine", "scheduler", "workload", "targets"},
        exclude_unset=True,
        exclude_none=True,
    )
    if trace := serving.workload.trace:
        path, reading = str(trace.file.path.resolve()), given["workload"]["trace"]
        given["workload"]["trace"] = reading | {"file": path} if isinstance(reading, dict) else path
    head = {"format_version": 1, "study": "serving", "seed": seed, "gpu": _gpu(serving.gpu)}
    head |= {"model": str(serving.model.source), "stack": serving.stack, "replicas": serving.replicas}
    if serving.replicas > 1 and serving.router != "least-loaded":
        head["router"] = serving.router
    return "# The plan's cheapest deployment. Run it: hwbed run winner.yaml\n" + yaml_text(head | given)


def _served_name(model: Model) -> str:
    if model.source in shipped_models():
        return "MODEL"
    path = Path(model.source)
    if not path.is_absolute():
        return model.source
    return str(path.parent) if path.name == "config.json" else "MODEL"


def vllm_command(serving: Serving) -> str:
    engine, fleet, name = serving.engine, serving.fleet(), _served_name(serving.model)
    chosen = engine.model_dump(exclude_unset=True, exclude_none=True)
    # vLLM's defaults for these differ among its releases, or from ours.
    for key in ("block_size", "gpu_memory_utilization", "enable_prefix_caching"):
        chosen[key] = getattr(engine, key)
    notes = [f"Simulated for {serving.stack} on {serving.gpu.name}, and not tried on a real server."]
    if name == "MODEL":
        notes.append(f"MODEL is the folder or Hugging Face id of {serving.model.name}.")
    if engine.quantization in _CHECKPOINTS:
        notes.append(_CHECKPOINTS[chosen.pop("quantization")])
    if serving.scheduler.name not in STOCK_SCHEDULERS:
        notes.append(f"The scheduler {serving.scheduler.title} is not in stock vLLM. This runs MB instead.")
    if fleet.prefill_replicas:
        chosen["kv_transfer_config"] = json.dumps(_CONNECTOR)
        notes.append(
            f"Of {fleet.replicas} of these, let {fleet.prefill_replicas} prefill and the rest "
            f"decode, behind a {fleet.router} proxy for disaggregated serving."
        )
    elif fleet.replicas > 1:
        notes.append(f"Start {fleet.replicas} of these, behind a {fleet.router} router.")
    served = as_named(name)
    if served.revision:
        chosen["revision"] = served.revision
    lines = [f"vllm serve {shlex.quote(served.name)}"]
    for key, value in chosen.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            lines.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            lines.append(f"--{flag} {shlex.quote(str(value))}")
    return "".join(f"# {' '.join(note.split())}\n" for note in notes) + " \\\n  ".join(lines) + "\n"
