"""The few benchmark runs whose results calibrate a deployment."""

import json
from collections.abc import Sequence
from typing import Any

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import shipped_gpus
from hwbed.serving.commands.launch import script_name, served_checkpoint
from hwbed.serving.commands.writing.shell import Code, command, script_text, word
from hwbed.serving.simulate.settings import Serving

_FOLDER = "bench"
_REQUESTS_PER_CLIENT, _LONE_REQUESTS = 8, 16


def _vllm_run(serving: Serving, flags: dict[str, Any], name: str) -> str:
    """It drives any OpenAI-compatible server, and so TensorRT-LLM's too."""
    flags |= {
        "dataset_name": "random",
        "ignore_eos": True,
        "save_result": True,
        "save_detailed": True,
        "result_dir": _FOLDER,
        "result_filename": Code(f'"{name}.json"'),
        "metadata": f"stack={serving.stack}",
    }
    return command("vllm bench serve", {"backend": "openai"} | flags)


def _sglang_run(serving: Serving, flags: dict[str, Any], name: str) -> str:
    flags |= {
        "dataset_name": "random-ids",
        "random_range_ratio": 1,
        "output_details": True,
        "output_file": Code(f'"{_FOLDER}/{name}.jsonl"'),
    }
    module = "benchmark.server_traffic" if serving.rules.reaches("1.0") else "bench_serving"
    return command(f"python3 -m sglang.{module}", {"backend": "sglang"} | flags)


def _calibration(serving: Serving) -> str:
    """Return the command that fits a profile to the results. Few tools record the server's settings."""
    engine = serving.engine.model_dump(mode="json", exclude_defaults=True)
    if config := serving.engine.speculative_config:  # The results have the real acceptance.
        drafter = {"model": str(config.model.source)} if config.model else {}
        own = {"method": config.method, "num_speculative_tokens": config.num_speculative_tokens}
        engine["speculative_config"] = own | drafter
    gpu = serving.gpu.base if serving.gpu.base in shipped_gpus() else "YOUR_PROFILE.yaml"
    parts = [f"hwbed calibrate {_FOLDER} --gpu {gpu} --model {word(serving.model.source)}"]
    parts.append(f"--stack {serving.stack}")
    parts += [f"--set {word(f'engine.{key}={json.dumps(value)}')}" for key, value in engine.items()]
    return " ".join(parts)


def bench_script(
    serving: Serving, *, input_tokens: int, output_tokens: int, concurrencies: Sequence[int], launch: str = ""
) -> str:
    """Return a bash script that benchmarks one replica at each concurrency, for `hwbed calibrate` to read.

    `launch` is the path of the script that starts the replica, if that does not have its usual name.
    """
    require_count("input_tokens", input_tokens)
    require_count("output_tokens", output_tokens)
    if not len(concurrencies):
        raise InputError("concurrencies must have at least one number of clients.")
    for clients in concurrencies:
        require_count("each of concurrencies", clients)
    stack, alone = serving.rules, " alone" if serving.scheduler.name == "pd" else ""
    notes = [
        f"Start one replica with `{launch or script_name(serving)}{alone}`, and run this on its first host."
    ]
    if stack.engine == "trtllm":
        notes.append("The client is vLLM's: `pip install vllm`, in an environment of its own.")
    model, is_sglang = served_checkpoint(serving, notes), stack.engine == "sglang"
    port = 30000 if is_sglang and serving.replicas == 1 else 8000
    flags = {
        "model": model,
        "port": Code(f'"${{PORT:-{port}}}"'),
        "random_input_len": input_tokens,
        "random_output_len": output_tokens,
        "max_concurrency": Code('"$clients"'),
        "num_prompts": Code(f"$((clients > 1 ? {_REQUESTS_PER_CLIENT} * clients : {_LONE_REQUESTS}))"),
        "seed": Code("$RANDOM"),  # Repeated prompts would be found in the prefix cache.
    }
    run = (_sglang_run if is_sglang else _vllm_run)(
        serving, flags, f"{input_tokens}-{output_tokens}-$clients"
    )
    loads = " ".join(str(clients) for clients in dict.fromkeys(concurrencies))
    lines = ["set -e", f"mkdir -p {_FOLDER}", f"for clients in {loads}; do", run, "done"]
    lines.append(f"echo {word(f'Next: {_calibration(serving)}')}")
    return script_text(notes, lines)
