"""The chosen deployment, as a script that starts its engine."""

import json
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hwbed.core.models.catalog import shipped_models
from hwbed.core.models.hub import as_named
from hwbed.core.models.model import Model
from hwbed.serving.plan.trials import has_stock_scheduler
from hwbed.serving.simulate.settings import Serving
from hwbed.sim import Deployment
from hwbed.sim.server.kv_layout import longest_request
from hwbed.sim.server.quantization import ONLINE
from hwbed.sim.server.sizing import GIB
from hwbed.sim.server.speculation import SpeculativeConfig

_SURE_KV_SHARE = 0.85
"""A real server may have this little of the KV memory that we predict."""
_CONNECTOR = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
_TYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_SGLANG_NAMES = {
    "pipeline_parallel_size": "pp_size",
    "max_model_len": "context_length",
    "gpu_memory_utilization": "mem_fraction_static",
    "block_size": "page_size",
    "api_server_count": "tokenizer_worker_num",
    **{name: name for name in ("quantization", "dtype", "stream_interval", "revision")},
}
_SGLANG_DRAFTERS = {"mtp": "NEXTN", "draft_model": "STANDALONE"}
_TRTLLM_NAMES = {
    "pipeline_parallel_size": "pp_size",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "max_model_len": "max_seq_len",
}
_TRTLLM_CACHE = {
    "gpu_memory_utilization": "free_gpu_memory_fraction",
    "block_size": "tokens_per_block",
    "enable_prefix_caching": "enable_block_reuse",
}


@dataclass
class _Script:
    serving: Serving
    server: Deployment
    model: str
    settings: dict[str, Any]
    """Under vLLM's names. An engine takes out those that it has a name for."""
    notes: list[str] = field(default_factory=list)

    def take(self, names: dict[str, str]) -> dict[str, Any]:
        return {theirs: self.settings.pop(ours) for ours, theirs in names.items() if ours in self.settings}

    def drafter(self, config: SpeculativeConfig) -> str | None:
        """Return the checkpoint that drafts, if the method needs one."""
        if config.method in ("mtp", "ngram"):
            return None
        name = _checkpoint(config.model) if config.model else None
        if name is None:
            what = config.model.name if config.model else f"an {config.method} head for this model"
            self.notes.append(f"DRAFTER is the folder or Hugging Face id of {what}.")
        return as_named(name).name if name else "DRAFTER"


def _checkpoint(model: Model) -> str | None:
    """Return the model's folder or Hugging Face id, if hwbed was given one."""
    if model.source in shipped_models():
        return None
    path = Path(model.source)
    if not path.is_absolute():
        return model.source
    return str(path.parent) if path.name == "config.json" else None


def _command(start: str, flags: dict[str, Any], *, dashes: bool = True) -> str:
    lines = [start]
    for key, value in flags.items():
        flag = key.replace("_", "-") if dashes else key
        if isinstance(value, bool):
            lines.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            lines.append(
                f"--{flag} {shlex.quote(json.dumps(value) if isinstance(value, dict) else str(value))}"
            )
    return " \\\n  ".join(lines)


def _vllm(script: _Script) -> str:
    flags = script.take({name: name for name in script.settings})
    start = "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 " if flags.pop("allow_long_max_model_len", False) else ""
    if config := flags.get("speculative_config"):
        own = {"method": config.method, "num_speculative_tokens": config.num_speculative_tokens}
        drafter = script.drafter(config)
        flags["speculative_config"] = own | ({"model": drafter} if drafter else {})
    if script.serving.scheduler.name == "pd":
        flags["kv_transfer_config"] = _CONNECTOR
    return _command(f"{start}vllm serve {shlex.quote(script.model)}", flags)


def _sglang(script: _Script) -> str:
    """Its tensor size, slots and budget are those of all ranks together."""
    settings, placement, limits = script.settings, script.server.placement, script.server.limits
    has_new_flags = not script.serving.rules.version.startswith("0.")
    for name in ("tensor_parallel_size", "data_parallel_size", "max_num_seqs", "max_num_batched_tokens"):
        settings.pop(name, None)
    flags: dict[str, Any] = {
        "model_path": script.model,
        "tp_size": placement.stage_gpus,
        "max_running_requests": limits.max_num_seqs * placement.data,
        "chunked_prefill_size": limits.max_num_batched_tokens * placement.data,
        **script.take(_SGLANG_NAMES),
    }
    if placement.data > 1 and has_new_flags:
        flags["attn_dp_size"] = placement.data
    elif placement.data > 1:
        flags |= {"dp_size": placement.data, "enable_dp_attention": True}
    if settings.pop("enable_expert_parallel", False):
        flags["ep_size"] = placement.stage_gpus
    if (kind := settings.pop("kv_cache_dtype", "auto")) != "auto":
        fp8 = kind if kind == "fp8_e5m2" else "fp8_e4m3"
        flags["kv_cache_dtype"] = fp8 if placement.kv_bytes == 1 else "bfloat16"
    if gib := settings.pop("kv_offloading_size", None):
        flags |= {
            "enable_hierarchical_cache": True,
            "hicache_size": math.ceil(gib * GIB / 1e9 / placement.tensor),
        }
    graphs = ("decode_cuda_graph", "prefill_cuda_graph") if has_new_flags else ("cuda_graph",)
    switches = {
        **dict.fromkeys((f"disable_{name}" for name in graphs), settings.pop("enforce_eager", False)),
        "disable_radix_cache": not settings.pop("enable_prefix_caching"),
        "disable_overlap_schedule": not settings.pop("async_scheduling", True),
        "language_model_only": has_new_flags and settings.pop("language_model_only", False),
        "enable_mixed_chunk": script.serving.scheduler.name == "mb",
    }
    flags |= {name: True for name, is_on in switches.items() if is_on}
    if config := settings.pop("speculative_config", None):
        flags |= {
            "speculative_algorithm": _SGLANG_DRAFTERS.get(config.method, config.method.upper()),
            "speculative_draft_model_path": script.drafter(config),
            "speculative_num_draft_tokens": config.num_speculative_tokens + 1,
        }
        if config.method != "ngram":
            flags |= {"speculative_num_steps": config.num_speculative_tokens, "speculative_eagle_topk": 1}
    if script.serving.scheduler.name == "pd":
        script.notes.append("Add --disaggregation-mode prefill to the first kind, and decode to the second.")
    start = (
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 " if settings.pop("allow_long_max_model_len", 0) else ""
    )
    return _command(f"{start}python -m sglang.launch_server", flags)


def _trtllm(script: _Script) -> str:
    """What has no flag goes in a file of options. Its tensor size is that of all ranks together."""
    settings, placement = script.settings, script.server.placement
    for name in ("tensor_parallel_size", "data_parallel_size"):
        settings.pop(name, None)
    flags = {"backend": "pytorch", "tp_size": placement.stage_gpus, **script.take(_TRTLLM_NAMES)}
    if settings.pop("enable_expert_parallel", False):
        flags["ep_size"] = placement.stage_gpus
    cache = script.take(_TRTLLM_CACHE)
    if settings.pop("kv_cache_dtype", "auto") != "auto":
        cache["dtype"] = "fp8" if placement.kv_bytes == 1 else "auto"
    if gib := settings.pop("kv_offloading_size", None):
        cache["host_cache_size"] = int(gib * GIB / placement.tensor)
    options = {
        "kv_cache_config": cache,
        **script.take({n: n for n in ("enable_chunked_prefill", "stream_interval")}),
    }
    if placement.data > 1:
        options["enable_attention_dp"] = True
    if "async_scheduling" in settings:
        options["disable_overlap_scheduler"] = not settings.pop("async_scheduling")
    if settings.pop("enforce_eager", False):
        options["cuda_graph_config"] = None
    if (config := settings.get("speculative_config")) and config.method == "mtp":
        drafts = settings.pop("speculative_config").num_speculative_tokens
        options["speculative_config"] = {"decoding_type": "MTP", "num_nextn_predict_layers": drafts}
    if script.serving.scheduler.name == "pd":
        options["cache_transceiver_config"] = {"backend": "DEFAULT"}
    command = _command(f"trtllm-serve {shlex.quote(script.model)}", flags, dashes=False)
    written = f'options=$(mktemp)\necho {shlex.quote(json.dumps(options))} > "$options"'
    return f'{written}\n{command} \\\n  --extra_llm_api_options "$options"'


_ENGINES: dict[str, Callable[[_Script], str]] = {"vllm": _vllm, "sglang": _sglang, "trtllm": _trtllm}
_QUANTIZES = {"vllm": ONLINE, "sglang": ("fp8",), "trtllm": ()}


def _length(script: _Script, longest_sent: int) -> int:
    """An engine may not start with a length that does not fit, so leave room for our error in KV memory."""
    server, memory = script.server, script.server.limits.memory
    if script.serving.engine.max_model_len:
        return server.max_model_len
    sure = longest_request(memory, int(_SURE_KV_SHARE * memory.pages), server.max_model_len)
    if sure < server.max_model_len:
        script.notes.append(
            f"The length is limited to fit the KV cache. Your requests have up to {longest_sent:,} tokens."
        )
    return max(sure, longest_sent)


def _notes(script: _Script) -> list[str]:
    serving, fleet, title = script.serving, script.serving.fleet(), script.serving.rules.title
    notes = [f"Simulated for {title} on {serving.gpu.name}, and not tried on a real server."]
    if script.model == "MODEL":
        notes.append(f"MODEL is the folder or Hugging Face id of {serving.model.name}.")
    if (name := serving.engine.quantization) and name not in _QUANTIZES[serving.rules.engine]:
        del script.settings["quantization"]
        if name == "mixfp4":
            notes.append(f"MixFP4 is not in stock {title}, and no GPU multiplies it. NVFP4 is the nearest.")
        else:
            notes.append(
                f"This needs a checkpoint in {'NVFP4' if name == 'fp4' else name}. Give that as the model."
            )
    if not has_stock_scheduler(serving):
        notes.append(f"The scheduler {serving.scheduler.title} is not in stock {title}. This runs its own.")
    if fleet.prefill_replicas:
        notes.append(
            f"Of {fleet.replicas} of these, let {fleet.prefill_replicas} prefill and the rest "
            f"decode, behind a {fleet.router} proxy for disaggregated serving."
        )
    elif fleet.replicas > 1:
        notes.append(f"Start {fleet.replicas} of these, behind a {fleet.router} router.")
    if script.server.hosts > 1:
        notes.append(f"A replica spans {script.server.hosts} hosts. Add the engine's flags that join them.")
    return notes


def launch_script(serving: Serving, longest_sent: int) -> str:
    """`longest_sent` is the most tokens, input and output, of a request that the server must take."""
    served, server = as_named(_checkpoint(serving.model) or "MODEL"), serving.deployment()
    given = serving.engine.given()
    settings = {
        name: given[name] for name in type(serving.engine).model_fields if given.get(name) is not None
    }
    settings |= {
        name: _TYPES[settings[name]] for name in ("dtype", "kv_cache_dtype") if settings.get(name) in _TYPES
    }
    script = _Script(serving, server, served.name, settings)
    script.notes += _notes(script)
    settings |= {
        "max_model_len": _length(script, longest_sent),
        "enable_prefix_caching": server.prefix_caching,
    }
    if served.revision:
        settings["revision"] = served.revision
    command = _ENGINES[serving.rules.engine](script)
    if settings:
        script.notes.append(f"This leaves out {', '.join(settings)}. Set that by the engine's own manual.")
    return "".join(f"# {' '.join(note.split())}\n" for note in script.notes) + command + "\n"
