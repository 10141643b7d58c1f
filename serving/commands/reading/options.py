"""A command's flags, by name. Each engine's reader takes out those that it understands."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.io.documents import parse_yaml
from hwbed.serving.commands.reading.script import SECRET, unknown_in
from hwbed.sim.stacks.flags import human_count, real_flag, unabbreviated

_FLAG = re.compile(r"--?([A-Za-z][\w.+-]*)(?:=(.*))?", re.DOTALL)
_SWITCH = re.compile(
    r"(enable|disable|no|use|skip|trust|enforce|allow|is)_.*|ep|headless|async_scheduling|language_model_only"
    r"|scheduler_reserve_full_isl"
)
_SHORT_IN_VLLM = {
    **{"cc": "compilation_config", "ac": "attention_config", "dc": "diffusion_config"},
    **{"dcp": "decode_context_parallel_size", "pcp": "prefill_context_parallel_size"},
    **{"dpn": "data_parallel_rank", "dph": "data_parallel_hybrid_lb", "dpe": "data_parallel_external_lb"},
    **{"dpm": "data_parallel_multi_port_external_lb"},
    **dict.fromkeys(("O", "O0", "O1", "O2", "O3"), "optimization_level"),
}
"""Those that no reader takes. They are named in full, as not simulated."""
_TRUTHS = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False}


def flag_text(name: str) -> str:
    return name if "." in name else f"--{name.replace('_', '-')}"


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict) or not value:
        yield name, value
        return
    for key, inner in value.items():
        yield from _flattened(f"{name}.{key}".lstrip(".").replace("-", "_"), inner)


def _mapping(name: str, text: str) -> Any:
    """JSON, or what is left of it once a shell has taken its quotes."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        try:
            return parse_yaml(re.sub(r":(?=\S)", ": ", text), name).data
        except InputError:
            return text


@dataclass
class Options:
    """A key within a JSON value or a file has a dotted name."""

    values: dict[str, Any] = field(default_factory=dict)
    positional: list[str] = field(default_factory=list)

    def put(self, name: str, value: Any) -> None:
        """As on a command line, the last of two values wins."""
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = _mapping(name, value)
        for key, inner in _flattened(name, value):
            self.values.pop(key, None)
            self.values[key] = inner

    def include(self, data: Mapping[str, Any], *, wins: bool) -> None:
        """Add a file's settings, over or under the flags."""
        other = Options()
        for name, value in data.items():
            other.put(str(name).lstrip("-").replace("-", "_"), value)
        self.values = self.values | other.values if wins else other.values | self.values

    def raw(self, *names: str) -> tuple[str, Any]:
        """Remove these spellings of one flag. Return the last one given, with its value."""
        given = [(name, self.values.pop(name)) for name in list(self.values) if name in names]
        return given[-1] if given else (names[0], None)

    def _known(self, *names: str) -> tuple[str, Any]:
        name, value = self.raw(*names)
        if unknown := unknown_in(value):
            is_variable = unknown.isidentifier()
            remedy = f"Add a line {unknown}=... above the command" if is_variable else "Write the value there"
            raise InputError(
                f"{flag_text(name)} is given {unknown}, whose value is not in the text. {remedy}."
            )
        return name, value

    def text(self, *names: str) -> str | None:
        name, value = self._known(*names)
        if isinstance(value, bool):
            raise InputError(f"{flag_text(name)} needs a value.")
        return None if value in (None, "None") else str(value)

    def count(self, *names: str) -> int | None:
        name = next((each for each in reversed(self.values) if each in names), names[0])
        if (value := self.text(*names)) is None:
            return None
        try:
            return human_count(value)
        except InputError as error:
            raise InputError(f"{flag_text(name)}: {error.message}") from None

    def number(self, *names: str) -> float | None:
        if (value := self.text(*names)) is None:
            return None
        try:
            return float(value)
        except ValueError:
            raise InputError(f"{flag_text(names[0])} needs a number, such as 0.9.") from None

    def switch(self, *names: str) -> bool | None:
        """Read a switch, or its --no- form."""
        name, value = self._known(*names, *(f"no_{each}" for each in names))
        if value is None:
            return None
        if str(value).lower() not in _TRUTHS:
            raise InputError(f"{flag_text(name)} takes no value, or true or false.")
        return _TRUTHS[str(value).lower()] == (name in names)

    def within(self, *names: str) -> "Options":
        """Remove a flag that holds a mapping, and return its keys."""
        name, whole = self._known(*names)
        if whole not in (None, {}):
            raise InputError(f"{flag_text(name)} needs JSON. Are its quotes and brackets whole?")
        keys = [key for key in self.values if key.partition(".")[0] in names]
        return Options({key.partition(".")[2]: self.values.pop(key) for key in keys})


def _is_flag(word: str, previous: str) -> bool:
    """A secret may begin with a dash."""
    found = _FLAG.fullmatch(word)
    return found is not None and (not SECRET.search(previous) or real_flag(found[1]) is not None)


def _whole_name(word: str, flag: str, engine: str | None) -> str:
    name, dot, inner = flag.replace("-", "_").partition(".")
    if engine == "vllm":
        name = _SHORT_IN_VLLM.get(name, name)
    if engine and word.startswith("--"):
        name = unabbreviated(name, engine)
    return name + dot + inner


def parse_options(words: list[str], engine: str | None = None) -> Options:
    """`engine` is given for a server's command."""
    options, name, is_waiting = Options(), "", False
    for word in words:
        found = _FLAG.fullmatch(word)
        if found and _is_flag(word, name if is_waiting else ""):
            name, is_waiting = _whole_name(word, found[1], engine), found[2] is None
            options.put(name, True if is_waiting else found[2])
        elif is_waiting and (not _SWITCH.fullmatch(name) or word.lower() in _TRUTHS or word.isdecimal()):
            options.values.pop(name, None)
            options.put(name, word)
            is_waiting = False
        elif not SECRET.search(name) or unknown_in(word):  # --api-key takes several.
            options.positional.append(word)
    return options
