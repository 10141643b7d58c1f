"""Tells an engine's real flags from typos, and reads values as the engines spell them."""

import difflib
import functools
import re
from importlib import resources
from typing import Any, NamedTuple

from hwbed.core.errors import InputError
from hwbed.core.io.documents import inline, parse_yaml
from hwbed.sim.stacks.stack import ENGINES

_MULTIPLIERS = {
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "K": 2**10,
    "M": 2**20,
    "G": 2**30,
    "T": 2**40,
}
_MODEL_FLAGS = ("model", "model_path")


class _Flag(NamedTuple):
    kind: str
    """"ours", or a heading of flags.yaml."""
    engines: tuple[str, ...] = ()
    setting: str = ""
    """The `engine` key that does its work, if one does."""


@functools.cache
def _flags() -> dict[str, _Flag]:
    text = resources.files("hwbed.sim.stacks").joinpath("flags.yaml").read_text(encoding="utf-8")
    data = parse_yaml(text, "flags.yaml").data
    flags = {name: _Flag("ours", setting=name) for name in data["ours"].split()}
    for engine, title in ENGINES.items():
        for kind, names in data[engine].items():
            settings = names if isinstance(names, dict) else dict.fromkeys(names.split(), "")
            for name, setting in settings.items():
                flag = flags.get(name, _Flag(kind, setting=setting))
                flags[name] = flag._replace(engines=(*flag.engines, title))
    return flags


def _plain(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def _find(key: str) -> tuple[_Flag | None, bool]:
    """Return the flag, and whether the key negates it. vLLM pairs `--enable-x` with `--disable-x`."""
    flags, name = _flags(), _plain(key)
    for candidate in (name, name.partition(".")[0]):
        if candidate in flags:
            return flags[candidate], False
    if name.startswith("no_"):
        return flags.get(name.removeprefix("no_")), True
    for prefix, inverse in (("disable_", "enable_"), ("enable_", "disable_")):
        if name.startswith(prefix):
            return flags.get(inverse + name.removeprefix(prefix)), True
    return None, False


def real_flag(key: str) -> str | None:
    """Return a sentence on a key that `engine` lacks, if some engine has such a flag. For a typo, None."""
    if _plain(key) in _MODEL_FLAGS:
        return "the model is not an `engine` key. Give it as `model`, beside `engine`."
    flag, negated = _find(key)
    if flag is None:
        return None
    if flag.kind == "ours":
        return f"write it as `{flag.setting}{': false' if negated else ''}`."
    *others, last = flag.engines
    engines = f"{', '.join(others)} and {last}" if others else last
    if flag.kind == "harmless":
        return f"this is a real flag of {engines}, which has no bearing on speed. Leave it out."
    if flag.kind == "others":
        return f"this is a real flag of {engines}, which hwbed does not simulate."
    if flag.kind == "related":
        return f"this is a real flag of {engines}. The nearest that hwbed has is `{flag.setting}`."
    opposite = "the opposite of " if (flag.kind == "opposite") != negated else ""
    return f"this is the name in {engines} for {opposite}`{flag.setting}`. Use that, on every stack."


def affects_speed(key: str) -> bool:
    """Say whether a flag may bear on a running server's speed or memory. An unknown one may."""
    flag, _ = _find(key)
    return flag is None or flag.kind != "harmless"


def nearest_flag(key: str) -> str | None:
    """Return the real flag that a typo is closest to, if any is close."""
    return next(iter(difflib.get_close_matches(_plain(key), _flags(), n=1, cutoff=0.8)), None)


def unabbreviated(key: str, engine: str) -> str:
    """vLLM and SGLang take any beginning of a flag that no other flag shares."""
    if engine == "trtllm" or real_flag(key):
        return key
    own = (name for name, flag in _flags().items() if flag.kind == "ours" or ENGINES[engine] in flag.engines)
    whole = [name for name in own if name.startswith(key)]
    return whole[0] if len(whole) == 1 else key


def human_count(value: Any) -> int:
    """Read a whole number as vLLM does: 32k is 32,000, 32K is 32,768, and 25.6k is 25,600."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    text = str(value).strip()
    match = re.fullmatch(r"(\d{1,30}(?:\.\d{1,30})?)([kmgtKMGT])", text)
    if match is None:
        try:
            return int(text)
        except ValueError:
            raise InputError(
                f"expected a whole number, such as 32768, 32K or 32k; got {inline(value)}."
            ) from None
    number, suffix = match.groups()
    if suffix.islower():
        return int(float(number) * _MULTIPLIERS[suffix])
    if "." in number:
        raise InputError(
            f"{suffix} is a power of two, and takes no decimals. Did you mean {number}{suffix.lower()}?"
        )
    return int(number) * _MULTIPLIERS[suffix]
