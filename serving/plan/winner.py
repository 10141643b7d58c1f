"""The chosen deployment, as a `serving` scenario."""

from typing import Any

from hwbed.core.hardware.gpu import Gpu, load_gpu, shipped_gpus
from hwbed.core.io.documents import yaml_text
from hwbed.serving.simulate.settings import Serving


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
    if (speculation := serving.engine.speculative_config) and speculation.model:
        given["engine"]["speculative_config"]["model"] = str(speculation.model.source)
    head = {"format_version": 1, "study": "serving", "seed": seed, "gpu": _gpu(serving.gpu)}
    head |= {"model": str(serving.model.source), "stack": serving.stack, "replicas": serving.replicas}
    if serving.replicas * serving.engine.data_parallel_size > 1 and serving.router != "least-loaded":
        head["router"] = serving.router
    return "# The plan's cheapest deployment. Run it: hwbed run winner.yaml\n" + yaml_text(head | given)
