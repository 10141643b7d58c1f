"""One command, as a model and `engine` settings, with notes on all that is left out."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hwbed.core.errors import InputError
from hwbed.core.io.documents import MOST_YAML_BYTES, Document, parse_yaml
from hwbed.core.io.files import read_text
from hwbed.core.models.catalog import shipped_models
from hwbed.core.models.hub import is_hub_id
from hwbed.core.settings import validate
from hwbed.serving.commands.checkpoints import guessed_from, shipped_as
from hwbed.serving.commands.reading import sglang, trtllm, vllm
from hwbed.serving.commands.reading.options import Options, flag_text, parse_options
from hwbed.serving.commands.reading.pasted import Served
from hwbed.serving.commands.reading.script import SECRET, unknown_in
from hwbed.serving.commands.reading.server import Server
from hwbed.sim.server.settings import Engine
from hwbed.sim.server.speculation import SpeculativeConfig
from hwbed.sim.stacks.flags import affects_speed, nearest_flag, real_flag
from hwbed.sim.stacks.stack import ENGINES

_READERS = {"vllm": vllm.read, "sglang": sglang.read, "trtllm": trtllm.read}
_FILES = ("config", "extra_llm_api_options", "extra_engine_args")
_LONGER = ("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
_STRETCHES = re.compile(r"(hf_overrides\.|json_model_override_args\.|)(\w+\.)?rope_(scaling|parameters)\..*")
_ENGINES_VARIABLE = re.compile(r"(VLLM|SGLANG|SGL|TRTLLM|TLLM|NCCL)_\w+")
_HARMLESS_VARIABLE = re.compile(
    r"LOG|DEBUG|HOST|PORT$|_IP$|IFNAME|_DIR|_ROOT|_PATH|TIMEOUT|USAGE|TRACK|MULTIPROC|MODELSCOPE|VERSION|USE_V1"
)


class Read(NamedTuple):
    model: str | None
    """As the command names it."""
    server: Server


def listed(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def _include_file(options: Options, served: Served, folder: Path | None, notes: list[str]) -> None:
    flag, name = options.raw(*_FILES)
    if not isinstance(name, str):
        return
    written = {Path(path).name: text for path, text in served.command.files.items()}
    text = served.command.files.get(name, written.get(Path(name).name))
    if text is None and folder is not None:
        places = (folder / Path(name).expanduser(), Path(name), folder / Path(name).name)
        if path := next((each for each in places if is_there(each) and each.is_file()), None):
            text = read_text(path, most_bytes=MOST_YAML_BYTES)
    if text is None:
        notes.append(
            f"The file of {flag_text(flag)} was not read, so its settings are missing. Paste it above the "
            "command, as in `cat > FILE <<EOF`."
        )
        return
    data = parse_yaml(text, f"the file of {flag_text(flag)}").data or {}
    if not isinstance(data, dict):
        raise InputError(f"the file of {flag_text(flag)} must be a mapping of keys to values.")
    options.include(data, wins=served.engine == "trtllm")


def is_there(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # as from a name that is too long
        return False


def model_setting(name: str, folder: Path | None, notes: list[str]) -> str:
    """Return what a scenario gives for a command's model. A shipped one needs no network."""
    if unknown := unknown_in(name):
        remedy = f"Add a line {unknown}=... above the command" if unknown.isidentifier() else "Write its name"
        raise InputError(f"the model is {unknown}, whose value is not in the text. {remedy}.")
    if "://" in name:  # An address may hold a password or a signature.
        name = "/" + name.partition("?")[0].rstrip("/").rpartition("/")[2].rpartition("@")[2]
    if name.lower() in shipped_models():
        return name.lower()
    for path in (folder / Path(name).expanduser(), Path(name)) if folder is not None else ():
        if is_there(path / "config.json") or (path.suffix == ".json" and is_there(path)):
            return str(path.resolve())
    if is_hub_id(name) and not name.startswith(("models/", "data/")):
        if shipped := shipped_as(name):
            notes.append(f"{name} has the shapes of the shipped {shipped}.")
        return shipped or name
    if guess := guessed_from(name):
        notes.append(f"The model's folder is taken to hold {guess}, by its name.")
        return guess
    notes.append(f"`model` must be a folder with a config.json, or a Hugging Face id. Check {name}.")
    return name


def _drafting(config: dict[str, Any], folder: Path | None, notes: list[str]) -> dict[str, Any]:
    """Return the config as a scenario has it. Only a separate draft model is named there."""
    given = {key: value for key, value in config.items() if value is not None}
    config = SpeculativeConfig.spelled(given)
    if config.get("method") == "draft_model" and "model" in config:
        config["model"] = model_setting(str(config["model"]), folder, notes)
    return config


def _settings(server: Server, folder: Path | None) -> dict[str, Any]:
    """Keep what differs from the defaults, and what hwbed can simulate."""
    kept = {}
    for key, value in server.engine.items():
        if value is None or value == Engine.model_fields[key].default:
            continue
        trial = value
        if key == "speculative_config":
            value = _drafting(value, folder, server.notes)
            trial = value | ({"model": shipped_models()[0]} if "model" in value else {})  # It loads no file.
        try:
            validate(Engine, Document({key: trial}))
        except InputError as error:
            if "simulate" not in error.message:
                raise
            server.notes.append(f"{key} is left out: {error.message}")
        else:
            kept[key] = value
    return kept


def _left_out(options: Options, served: Served) -> Iterable[str]:
    """Name what was not understood. No value is repeated, since it may be a secret."""
    real, unknown = [], []
    for key in options.values:
        top = key.partition(".")[0]
        if not affects_speed(key) or SECRET.search(top):
            continue
        is_partly_read = top in ("speculative_config", "kv_cache_config")
        name = key if is_partly_read else top
        (real if real_flag(top) else unknown).append(name)
    variables = served.command.variables
    named = [flag_text(name) for name in real] + [
        name
        for name in variables
        if _ENGINES_VARIABLE.fullmatch(name)
        and not (name in _LONGER or _HARMLESS_VARIABLE.search(name) or SECRET.search(name))
    ]
    if named:
        yield f"Not simulated, though they may affect speed or memory: {listed(named)}."
    for name in dict.fromkeys(unknown):
        nearest = nearest_flag(name)
        hint = f" Did you mean {flag_text(nearest)}?" if nearest else ""
        yield f"{flag_text(name)} is no flag that hwbed knows, and is left out.{hint}"
    if unset := [name for name in map(unknown_in, options.positional) if name]:
        yield f"Any flags in {listed(unset)} are left out, since the text gives no value."
    if doubtful := sorted(served.command.doubtful):
        yield f"The script sets {listed(doubtful)} under a condition. The last value in it was taken."


def read_command(served: Served, folder: Path | None) -> Read:
    """With no `folder`, no file is read."""
    options, notes = parse_options(served.arguments, served.engine), list[str]()
    if served.is_guess:
        notes.append(f"The text names no engine. By its flags, it is taken to be {ENGINES[served.engine]}.")
    _include_file(options, served, folder, notes)
    _, model = options.raw("model", "model_path", "model_tag")
    first = options.positional[0] if options.positional else None
    if first and (model is None or (first == served.arguments[0] and not unknown_in(first))):
        model = options.positional.pop(0)
    _, revision = options.raw("revision")
    if isinstance(model, str) and isinstance(revision, str) and not shipped_as(model):
        model = f"{model}@{revision}" if is_hub_id(f"{model}@{revision}") else model
    server = _READERS[served.engine](options)
    if served.command.label in ("prefill", "decode"):
        server.role = served.command.label
    is_longer = any(served.command.variables.get(name, "0").lower() in ("1", "true") for name in _LONGER)
    for key in list(filter(_STRETCHES.fullmatch, options.values)):  # YaRN and its kin cost no time.
        is_longer = True
        options.raw(key)
    server.engine["allow_long_max_model_len"] = is_longer and bool(server.engine["max_model_len"])
    server.engine = _settings(server, folder)
    server.notes = [*notes, *server.notes, *_left_out(options, served)]
    return Read(model if isinstance(model, str) and model else None, server)
