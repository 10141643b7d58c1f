"""A server that a search chose: in words, and as the keys of a `serving` scenario."""

from typing import Any

from hwbed.core.hardware.gpu import Gpu, load_gpu, shipped_gpus
from hwbed.serving.search.layouts import replica_gpus
from hwbed.serving.simulate.settings import Serving
from hwbed.sim.deployment import DeploymentSettings
from hwbed.sim.stacks.stack import ENGINES


def hosts_of(gpu: Gpu, gpus: int) -> int:
    return -(-gpus // gpu.link.gpus_per_node) if gpu.link else gpus


def layout_words(layout: DeploymentSettings) -> list[str]:
    """Name what sets a layout apart from one GPU under vLLM, with the checkpoint as it is."""
    engine, speculation = layout.engine, layout.engine.speculative_config
    splits = {
        "TP": engine.tensor_parallel_size,
        "PP": engine.pipeline_parallel_size,
        "DP": engine.data_parallel_size,
    }
    words = [
        "" if layout.rules.engine == "vllm" else ENGINES[layout.rules.engine],
        *(f"{name}{size}" for name, size in splits.items() if size > 1),
        "EP" if engine.enable_expert_parallel else "",
        engine.quantization or "",
        "" if engine.kv_cache_dtype == "auto" else f"{engine.kv_cache_dtype} KV",
        f"{speculation.method} {speculation.num_speculative_tokens}" if speculation else "",
    ]
    return [word for word in words if word]


def described(serving: Serving) -> str:
    """Name a deployment by its GPUs in all, as in "16 × h100-sxm (2 replicas, TP8)"."""
    each, replicas, scheduler = replica_gpus(serving.engine), serving.replicas, serving.scheduler
    words = layout_words(serving)
    if (hosts := hosts_of(serving.gpu, each)) > 1:
        words.append(f"{hosts} hosts" if replicas == 1 else f"{hosts} hosts each")
    if scheduler.name == "pd":
        prefills = scheduler.prefill_replicas(replicas)
        words.insert(0, f"{prefills} prefill + {replicas - prefills} decode")
    elif replicas > 1 and each > 1:
        words.insert(0, f"{replicas} replicas")
    if scheduler.name not in ("default", "pd"):
        words.append(scheduler.title)
    return f"{replicas * each} × {serving.gpu.name}" + (f" ({', '.join(words)})" if words else "")


def gpu_keys(gpu: Gpu) -> str | dict[str, Any]:
    """Write out a GPU that is not shipped."""
    if gpu.base in shipped_gpus() and gpu == load_gpu(gpu.base):
        return gpu.base
    return gpu.model_dump(mode="json", exclude_none=True, exclude={"base", "sources"})


def server_keys(serving: Serving) -> dict[str, Any]:
    """Return the scenario's keys for the servers, less the GPU and the model."""
    keys: dict[str, Any] = {"stack": serving.stack, "replicas": serving.replicas}
    keys |= serving.model_dump(
        mode="json", include={"engine", "scheduler"}, exclude_unset=True, exclude_none=True
    )
    if (speculation := serving.engine.speculative_config) and speculation.model:
        keys["engine"]["speculative_config"]["model"] = str(speculation.model.source)
    if serving.replicas * serving.engine.data_parallel_size > 1 and serving.router != "least-loaded":
        keys["router"] = serving.router
    return keys
