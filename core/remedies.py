"""What the writer of a scenario most likely meant, for the faults that any study's settings can have."""

import difflib
from typing import Any

from hwbed.core.errors import InputError, Key, dotted
from hwbed.core.io.documents import inline
from hwbed.core.settings import MISSING, UNKNOWN_KEY, Settings, settings_in

_LISTED = {"gpu": "h100-sxm", "model": "qwen3-8b"}
_MISSPELT = 0.85
"""A key this like one beside it is a slip of the pen, even if another place has that very key."""


def remedied(error: InputError, data: Any, model: type[Settings], study: str) -> str:
    """Return the error's message, with the likely remedy if it has none or a less likely one."""
    message, key = error.message, error.key
    if not key or not (key[0] in data or key[0] in model.model_fields):  # It is about some other file.
        return message
    if message.startswith(UNKNOWN_KEY) and (move := _move(model, key)):
        message = f"{UNKNOWN_KEY} {move}"
    elif message == MISSING and dotted(key) in _LISTED:
        message += f" Add a line such as `{key[0]}: {_LISTED[dotted(key)]}`; `hwbed list` has the names."
    elif message == MISSING:
        message += f" Add it; `hwbed show {study}` lists the settings."
    elif sweep := _sweep(data, key, message):
        message += f" To try each value, write `{sweep}` under `sweep`."
    return message


def _inner(model: type[Settings] | None, name: str | int) -> type[Settings] | None:
    field = model.model_fields.get(str(name)) if model else None
    return settings_in(field.annotation) if field else None


def _move(model: type[Settings], key: Key) -> str:
    """Say where a key belongs, if it is known at the top or in just one of the sections there."""
    if not 1 <= len(key) <= 2 or (own := _inner(model, key[0]) if len(key) == 2 else model) is None:
        return ""
    name = str(key[-1])
    if difflib.get_close_matches(name, own.model_fields, cutoff=_MISSPELT):
        return ""
    if name in model.model_fields:
        return f"It belongs at the top of the scenario, not under `{key[0]}`."
    sections = {section: _inner(model, section) for section in model.model_fields}
    homes = [section for section, inner in sections.items() if inner and name in inner.model_fields]
    return f"It belongs under `{homes[0]}`, as {homes[0]}.{name}." if len(homes) == 1 else ""


def _sweep(data: Any, key: Key, message: str) -> str:
    """Return the sweep's line for a list that was given in place of one value."""
    for depth, step in enumerate(key, 1):
        data = data.get(step) if isinstance(data, dict) else None
        if isinstance(data, list) and len(data) > 1 and f"got {inline(data)}" in message:
            return f"{dotted(key[:depth])}: {inline(data)}"
    return ""
