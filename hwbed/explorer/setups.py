"""Edits of a set-up: a `serving` scenario as nested mappings, with every shorthand written out."""

from collections.abc import Mapping
from typing import Any

Setup = dict[str, Any]

_LOADS = ("rate", "concurrency", "speedup")


def value_at(setup: Mapping[str, Any], dotted: str) -> Any:
    value: Any = setup
    for step in dotted.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def only(setup: Mapping[str, Any], *names: str) -> Setup:
    return {name: setup[name] for name in names if setup.get(name) not in (None, {})}


def without(setup: Mapping[str, Any], *dotted: str) -> Setup:
    """A mapping that this empties goes too."""
    made = dict(setup)
    for first, _, rest in (each.partition(".") for each in dotted):
        if rest and isinstance(made.get(first), dict):
            made[first] = without(made[first], rest)
        if not rest or made.get(first) == {}:
            made.pop(first, None)
    return made


def changed(setup: Mapping[str, Any], changes: Mapping[str, Any]) -> Setup:
    """Apply changes as an option of the `compare` study does. None removes a key."""
    made = dict(setup)
    for name, value in changes.items():
        if isinstance(value, dict) and value:
            made[name] = changed(made.get(name) or {}, value)
        else:
            made[name] = value
    return {name: value for name, value in made.items() if value is not None}


def changes_between(first: Mapping[str, Any], second: Mapping[str, Any]) -> Setup:
    changes: Setup = {}
    for name in {**first, **second}:
        old, new = first.get(name), second.get(name)
        if old != new:
            are_mappings = isinstance(old, dict) and isinstance(new, dict)
            changes[name] = changes_between(old, new) if are_mappings else new  # type: ignore[arg-type]
    return changes


def open_along(setup: Mapping[str, Any], dotted: str) -> Setup:
    """Take out a key that is to be swept, and the keys that would contradict it."""
    group, _, name = dotted.partition(".")
    if group != "workload" or name not in _LOADS:
        return without(setup, dotted)
    rivals = [*_LOADS, *([] if name == "rate" else ["burstiness"])]
    if name != "speedup":
        rivals += ["trace.time_unit", "trace.keep_bursts"]
    return without(setup, *(f"workload.{each}" for each in rivals))
