"""A pasted command, as a `serving` scenario."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError, Key, suggest
from hwbed.core.hardware.gpu import shipped_gpus
from hwbed.core.io.documents import Document, yaml_text
from hwbed.core.models.catalog import load_model, shipped_models
from hwbed.core.settings import validate
from hwbed.serving.commands.reading.command import Read, is_there, listed, model_setting, read_command
from hwbed.serving.commands.reading.options import parse_options
from hwbed.serving.commands.reading.pasted import Pasted, read_pasted
from hwbed.serving.simulate.settings import Serving
from hwbed.sim.server.settings import Engine
from hwbed.sim.stacks.stack import ENGINES, load_stack, releases

_HEADER = re.compile(r"(?m)^# Simulated for \S+ (?:of )?([\d.-]+) on (\S+), and not tried")
_FLEET = re.compile(r"(?m)^# Start (\d{1,4}) of these(?:.*? and (\d{1,4}) with)?.*behind a ([a-z-]+) router")
_PREFILL_GPU = re.compile(r"(?m)^# The prefill replicas run on (\S+)\.$")
"""These three read the comments of our own scripts."""
_EXPERTS_IN_NAME = re.compile(
    r"(?i)-a\d+(\.\d+)?b|\dx\d+b|moe|deepseek-(v\d|r1(?!-distill))|kimi|glm-[45]|minimax"
)
_USUAL_GPUS, _AMD_GPUS = ("h100-sxm", "h200-sxm", "b200-sxm"), ("mi300x", "mi355x")
_LOAD = {"requests": 1000, "input_tokens": 1000, "output_tokens": 200, "concurrency": 32}


@dataclass(frozen=True)
class Imported:
    """Made by `import_command`."""

    scenario: dict[str, Any]
    notes: tuple[str, ...]
    """What was assumed, and what is not simulated."""
    problem: str = ""
    """Why the scenario would not run on its GPU. It is empty too where the model is not at hand to check."""

    def text(self) -> str:
        """Return the scenario as YAML, with the notes as comments."""
        comments = "".join(f"# {' '.join(note.split())}\n" for note in self.notes)
        return comments + yaml_text(self.scenario)


def _stack(pasted: Pasted, engine: str, notes: list[str]) -> str:
    header = _HEADER.search(pasted.text)
    if not (release := header[1] if header else pasted.release(engine)):
        notes.append(f"No release is named, so this is {load_stack(engine).title}. Set `stack` for another.")
        return engine
    try:
        return load_stack(f"{engine}-{release}").name
    except InputError as error:
        oldest = "is older than" in error.message
        chosen = load_stack(f"{engine}-{releases(engine)[0]['version']}" if oldest else engine)
        notes.append(f"hwbed has no rules for {ENGINES[engine]} {release}, so this is {chosen.title}.")
        return chosen.name


def _workload(pasted: Pasted, engine: dict[str, Any], stack: str, notes: list[str]) -> dict[str, Any]:
    """Take it from a benchmark of random prompts, if the text has one."""
    options = parse_options(pasted.benchmark())
    with suppress(InputError):
        found = {
            "requests": options.count("num_prompts") or _LOAD["requests"],
            "input_tokens": options.count("random_input_len", "random_input", "input_len"),
            "output_tokens": options.count("random_output_len", "random_output", "output_len"),
        }
        clients, rate = options.count("max_concurrency"), options.number("request_rate")
        if all(found.values()):
            notes.append("The workload is that of the benchmark in the text, at fixed lengths.")
            if rate and rate < float("inf"):
                return found | {"rate": rate}
            return found | ({"concurrency": clients} if clients else {})
    limits = [engine.get("max_model_len"), engine.get("kv_cache_tokens")]
    if not engine.get("enable_chunked_prefill", load_stack(stack).enable_chunked_prefill):
        limits.append(engine.get("max_num_batched_tokens"))
    longest = min(limit for limit in [*limits, 2000] if limit)
    notes.append("The workload is an example. Put your own in its place.")
    return _LOAD | {"input_tokens": max(longest // 2, 1), "output_tokens": max(longest // 10, 1)}


def _prefill_keys(
    own: dict[str, Any], shared: dict[str, Any], stack: str, notes: list[str]
) -> dict[str, Any]:
    """The prefill pool keeps the scenario's keys, so one that only the other pool gives needs its default."""
    keys = {key: value for key, value in own.items() if shared.get(key) != value}
    for key in (key for key in shared if key not in own):
        default = getattr(load_stack(stack), key, Engine.model_fields[key].default)
        if default is None:
            notes.append(f"The prefill pool is simulated with the decode pool's {key}.")
        else:
            keys[key] = default
    return keys


def _fleet(pasted: Pasted, found: list[tuple[Read, int]], stack: str, notes: list[str]) -> tuple[Read, Any]:
    """Return the command that describes the scenario's replicas, and the keys of its fleet."""
    pools = {role: [each for each in found if each[0].server.role == role] for role in ("prefill", "decode")}
    counts = {role: sum(read.server.replicas * copies for read, copies in own) for role, own in pools.items()}
    stated, keys = _FLEET.search(pasted.text), dict[str, Any]()
    if all(pools.values()):
        read, prefill = pools["decode"][0][0], pools["prefill"][0][0]
        prefills, decodes = (int(stated[1]), int(stated[2])) if stated and stated[2] else counts.values()
        scheduler = {"name": "pd", "prefill_share": round(prefills / max(prefills + decodes, 1), 4)}
        pool: dict[str, Any] = {}
        if (gpu := _PREFILL_GPU.search(pasted.text)) and gpu[1] in shipped_gpus():
            pool["gpu"] = gpu[1]
        if own := _prefill_keys(prefill.server.engine, read.server.engine, stack, notes):
            pool["engine"] = own
        keys = {"scheduler": scheduler | ({"prefill": pool} if pool else {}), "replicas": prefills + decodes}
        notes += prefill.server.notes
    else:
        read, copies = found[0]
        if len(found) > 1:
            notes.append(f"The text starts {len(found)} servers. This is the first, alone.")
        if read.server.role:
            notes.append(f"This is only a {read.server.role} server, and is simulated as one that does both.")
        keys = {"scheduler": "mb"} if read.server.mixes_phases else {}
        if (replicas := int(stated[1]) if stated else read.server.replicas * copies) != 1:
            keys["replicas"] = replicas
    if stated and stated[3] != "least-loaded":
        keys["router"] = stated[3]
    notes += read.server.notes
    return read, keys


def _is_at_hand(model: str, folder: Path | None) -> bool:
    return model in shipped_models() or (folder is not None and is_there(Path(model)))


def _ranks_as_replicas(scenario: dict[str, Any], folder: Path | None, notes: list[str]) -> None:
    """The data-parallel ranks of a model without experts are separate servers."""
    engine, model = scenario["engine"], scenario["model"]
    if "data_parallel_size" not in engine or isinstance(scenario.get("scheduler"), dict):
        return
    if _is_at_hand(model, folder):
        has_experts = load_model(model).expert_count > 0
    else:
        has_experts = bool(engine.get("enable_expert_parallel") or _EXPERTS_IN_NAME.search(model))
        if not has_experts:
            notes.append("If the model has experts, give engine.data_parallel_size in place of `replicas`.")
    if not has_experts:
        scenario["replicas"] = scenario.get("replicas", 1) * engine.pop("data_parallel_size")


def _drop(scenario: dict[str, Any], key: Key) -> bool:
    node: Any = scenario
    for step in key[:-1]:
        node = node.get(step) if isinstance(node, dict) else None
    return isinstance(node, dict) and node.pop(key[-1], None) is not None


def _problem(scenario: dict[str, Any], folder: Path | None, notes: list[str]) -> str:
    """Drop the keys that would have no effect, and say why the rest would not start.

    A model that is not at hand is stood in for by a shipped one, and only the keys are checked.
    """
    data = {key: value for key, value in scenario.items() if key != "study"}
    drafting = scenario["engine"].get("speculative_config", {})
    models = [scenario["model"], *([drafting["model"]] if "model" in drafting else [])]
    is_at_hand = all(_is_at_hand(model, folder) for model in models)
    if not is_at_hand:
        notes.append("The model was not fetched, so only `hwbed run` will tell whether it fits and starts.")
        engine = {key: value for key, value in data["engine"].items() if key != "speculative_config"}
        data |= {"model": "qwen3-30b-a3b", "engine": engine}
        if isinstance(data.get("scheduler"), dict):
            data["scheduler"] = "pd"
    serving = validate(Serving, Document(data))
    for key, why in list(serving.unused()):
        if _drop(scenario, key):
            notes.append(f"{key[-1]} is left out, since {why}.")
    try:
        if is_at_hand:
            serving.checked_deployment()
    except InputError as error:
        if error.key == ("engine", "kv_cache_tokens") and _drop(scenario, error.key):  # It is only a cap.
            return _problem(scenario, folder, notes)
        return str(error)
    return ""


def _gpus(pasted: Pasted, engine: str, gpu: str | None, folder: Path | None) -> tuple[str, ...]:
    """Return the GPUs to try, in order."""
    if gpu and gpu.lower() in shipped_gpus():
        return (gpu.lower(),)
    if gpu and folder is not None and is_there(Path(gpu)):
        return (str(Path(gpu).resolve()),)
    if gpu:
        raise InputError(f"unknown GPU '{gpu}'. {suggest(gpu, shipped_gpus())}")
    if (header := _HEADER.search(pasted.text)) and header[2] in shipped_gpus():
        return (header[2],)
    is_amd = any(re.search(r"rocm|mi3\d", image) for image in pasted.images(engine))
    return _AMD_GPUS if is_amd or "VLLM_ROCM_" in pasted.text else _USUAL_GPUS


def import_command(
    text: str, gpu: str | None = None, *, model: str | None = None, folder: Path | None = None
) -> Imported:
    """Turn a command of vLLM, SGLang or TensorRT-LLM into a `serving` scenario. It is parsed, and never run.

    `model` replaces the command's. Only with a `folder` are files read: a config file, a model's folder or a
    GPU's profile, with the command's paths starting there. The network is never used.
    """
    pasted, notes = read_pasted(text), list[str]()
    engine = pasted.servers[0].engine
    every = [(read_command(each, folder), each.copies) for each in pasted.servers if each.engine == engine]
    stack = _stack(pasted, engine, notes)
    read, fleet = _fleet(
        pasted, [each for each in every if not each[0].server.is_follower] or every, stack, notes
    )
    if not (name := model or read.model):
        raise InputError(
            "the command names no model, or only in a file that is not here. Add the model to it."
        )
    gpus, settings = _gpus(pasted, engine, gpu, folder), read.server.engine
    scenario = {
        "study": "serving",
        "gpu": gpus[0],
        "model": model_setting(name, folder, notes),
        "stack": stack,
    }
    keys: dict[str, Any] = scenario | {"engine": settings} | fleet
    _ranks_as_replicas(keys, folder, notes)
    keys["workload"] = _workload(pasted, settings, stack, notes)
    problem = _problem(keys, folder, notes)
    for other in gpus[1:] if problem else ():
        if not _problem(keys | {"gpu": other}, folder, notes):
            keys["gpu"], problem = other, ""
            break
    if len(gpus) > 1:
        tried = f", the first of {listed(gpus)} on which it starts" if keys["gpu"] != gpus[0] else ""
        notes.append(f"No GPU was given, so this is {keys['gpu']}{tried}.")
    keys = {key: value for key, value in keys.items() if value != {}}
    return Imported(keys, tuple(dict.fromkeys(notes)), problem)
