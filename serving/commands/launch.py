"""A deployment, as a script that starts its engine."""

import re
from pathlib import Path
from typing import Any

from hwbed.serving.commands.checkpoints import checkpoint_of
from hwbed.serving.commands.writing import sglang, trtllm, vllm
from hwbed.serving.commands.writing.replica import Replica, Role
from hwbed.serving.commands.writing.shell import Code, required, script_text
from hwbed.serving.simulate.settings import Serving
from hwbed.sim import Deployment
from hwbed.sim.deployment import DeploymentSettings
from hwbed.sim.server.kv_layout import longest_request
from hwbed.sim.server.quantization import checkpoint_needed
from hwbed.sim.server.settings import Engine

_WRITERS = {"vllm": vllm, "sglang": sglang, "trtllm": trtllm}
_SURE_KV_SHARE = 0.85
"""A real server may have this little of the KV memory that we predict."""
_TYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_PORTS = {"alone": 8000, "prefill": 8100, "decode": 8200}
_WITH_OWN_CODE = ("kimi", "minimax", "nemotron", "mimo", "step")
"""The beginnings of model types whose checkpoints bring Python code."""


def script_name(serving: Serving) -> str:
    return f"{serving.rules.engine}-serve.sh"


def has_stock_scheduler(serving: Serving) -> bool:
    """Say whether the engine, as released, can schedule as the scenario does."""
    name, stack, engine = serving.scheduler.name, serving.rules, serving.engine
    if name == "mb" and stack.engine == "sglang":  # It turns mixed chunks off, or refuses them, with these.
        method = engine.speculative_config.method if engine.speculative_config else None
        drafts_mix = method is None or (method in ("mtp", "eagle", "eagle3") and stack.reaches("0.5.19"))
        return drafts_mix and (engine.pipeline_parallel_size == 1 or stack.reaches("0.5.13"))
    return name in ("default", "mb", "pd") or (name == "prefill-first" and stack.prefill_first)


def served_checkpoint(settings: DeploymentSettings, notes: list[str]) -> str:
    """Return what the engine is given as the model. Where we cannot know, that is a variable."""
    model, name = settings.model, settings.engine.quantization
    needed, found = checkpoint_needed(settings.gpu, model, settings.rules, name), checkpoint_of(model)
    if name == "mixfp4":
        title, needed = settings.rules.title, "NVFP4"
        notes.append(
            f"MixFP4 is not in stock {title}. The simulation has two FP4 products for each on RTX Blackwell, "
            "and 16-bit ones elsewhere. NVFP4 is the nearest format that it serves."
        )
    elif needed or not found:
        in_format = f" in {needed}" if needed else ""
        notes.append(f"Set MODEL to the folder or Hugging Face id of {model.name}{in_format}.")
    if not found or (needed and name != "mixfp4"):
        return required("MODEL")
    folder = Path(found.name)
    if folder.is_absolute() and not any(path.suffix in (".safetensors", ".bin") for path in folder.glob("*")):
        notes.append("The model's folder has no weights. Put them there, or give its Hugging Face id.")
    return found.name


def _length(pool: DeploymentSettings, server: Deployment, longest_sent: int, notes: list[str]) -> int:
    """vLLM does not start with a length that does not fit, so leave room for our error in KV memory."""
    memory = server.limits.memory
    if pool.engine.max_model_len or not pool.rules.refuses_long_max_model_len:
        return server.max_model_len
    sure = longest_request(memory, int(_SURE_KV_SHARE * memory.pages), server.max_model_len)
    if sure < server.max_model_len:
        notes.append(
            f"The length is limited to fit the KV cache. Your requests have up to {longest_sent:,} tokens."
        )
    return min(max(sure, longest_sent), server.max_model_len)


def _settings(pool: DeploymentSettings) -> dict[str, Any]:
    """Return what differs from the engine's defaults, in the engines' spelling."""
    engine, settings = pool.engine, {}
    for name, field in Engine.model_fields.items():
        value = getattr(engine, name)
        if value != field.default:
            settings[name] = _TYPES.get(value, value) if isinstance(value, str) else value
    if pool.model.quantization or checkpoint_needed(pool.gpu, pool.model, pool.rules, engine.quantization):
        settings.pop("quantization", None)  # The checkpoint says it.
    if not pool.model.expert_count:
        settings.pop("enable_expert_parallel", None)
    return settings


def _replica_lines(serving: Serving, role: Role, longest_sent: int, notes: list[str]) -> list[str]:
    pool = serving.prefiller() if role == "prefill" else serving
    server, model = pool.deployment(), served_checkpoint(pool, notes)
    settings = _settings(pool) | {
        "max_model_len": _length(pool, server, longest_sent, notes),
        "enable_prefix_caching": server.prefix_caching,
    }
    if not isinstance(model, Code) and (found := checkpoint_of(pool.model)) and found.revision:
        settings["revision"] = found.revision
    port = Code(f'"${{PORT:-{_PORTS[role]}}}"') if serving.replicas > 1 else None
    mixes_phases = serving.scheduler.name == "mb" and has_stock_scheduler(serving)
    replica = Replica(serving.rules, server, model, settings, notes, role, port, mixes_phases)
    lines: list[str] = _WRITERS[serving.rules.engine].lines(replica)
    if settings:
        notes.append(f"This leaves out {', '.join(settings)}, for which {serving.rules.title} has no flag.")
    return lines


def _both_pools(serving: Serving, longest_sent: int, notes: list[str]) -> list[str]:
    fleet, writer, name = serving.fleet(), _WRITERS[serving.rules.engine], script_name(serving)
    notes += [
        f"Start {fleet.prefill_replicas} of these with `{name} prefill`, and "
        f"{fleet.replicas - fleet.prefill_replicas} with `{name} decode`, behind a {fleet.router} router.",
        f"`{name} router` starts that. List their URLs in PREFILL_URLS and DECODE_URLS, between spaces.",
        f"`{name} alone` starts a decode replica that also prefills, to benchmark.",
        writer.PD_NOTE,
    ]
    if (gpu := serving.prefiller().gpu).name != serving.gpu.name:
        notes.append(f"The prefill replicas run on {gpu.name}.")
    roles: tuple[Role, ...] = ("prefill", "decode", "alone")
    arms = {str(role): _replica_lines(serving, role, longest_sent, notes) for role in roles}
    arms["router"] = writer.router(fleet.router)
    arms["*"] = ['echo "Give one of: prefill, decode, router, alone." >&2', "exit 2"]
    lines = ['case "$1" in']
    for label, own in arms.items():
        lines += [
            f"{label})",
            *("  " + re.sub(r" \\\n  (?=--|\"\$)", r"\g<0>  ", line) for line in own),
            "  ;;",
        ]
    return [*lines, "esac"]


def launch_script(serving: Serving, longest_sent: int) -> str:
    """Return a bash script that starts one replica. Its comments say what to set, and how many to start.

    `longest_sent` is the most tokens, input and output, of a request that the server must take.
    """
    title = serving.rules.title
    serving.checked_deployment()
    notes = [f"Simulated for {title} on {serving.gpu.name}, and not tried on a real server."]
    if not has_stock_scheduler(serving):
        notes.append(f"The scheduler {serving.scheduler.title} is not in stock {title}. This runs its own.")
    if serving.model.model_type.startswith(_WITH_OWN_CODE):
        notes.append(
            "If the engine asks to run the checkpoint's code, and you trust it, add the flag it names."
        )
    if serving.scheduler.name == "pd":
        lines = _both_pools(serving, longest_sent, notes)
    else:
        if serving.replicas > 1:
            notes.append(f"Start {serving.replicas} of these, behind a {serving.router} router.")
        lines = _replica_lines(serving, "alone", longest_sent, notes)
    if serving.replicas > 1:
        notes.append("Replicas that share a host each need their own PORT and CUDA_VISIBLE_DEVICES.")
    return script_text(notes, lines)
