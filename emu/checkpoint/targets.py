"""The names and patterns by which a config picks layers out, in readers that rename them as they load."""

import re
from collections.abc import Collection, Mapping, Sequence

from hwbed.emu.checkpoint.plan import Layer

_ANY_PARENTS = r"(.*\.)?"
_NUMBERED = re.compile(r"((?:[^.]+\.)*?)([^.]+\.\d+\..+)")

Aliases = Mapping[str, Sequence[str]]
"""By layer, what transformers calls it."""


def anywhere(name: str) -> str:
    return f"re:{_ANY_PARENTS}{re.escape(name)}$"


def targets(chosen: Collection[Layer], others: Collection[Layer], aliases: Aliases) -> list[str]:
    """Return entries that match each of `chosen`, and none of `others`."""
    rivals: dict[str, list[str]] = {}
    for unit in {layer.unit for layer in others}:
        rivals.setdefault(unit.rpartition(".")[2], []).append(unit)
    names, patterns = [], []
    for unit, layer in {layer.unit: layer for layer in chosen}.items():
        alike = rivals.get(unit.rpartition(".")[2], [])
        safe = (form for form in _forms(unit) if not any(re.fullmatch(form, rival) for rival in alike))
        inside = "" if unit == layer.name else r"(\..*)?"
        names += [unit, *aliases.get(layer.name, ())]
        patterns.append(f"re:{next(safe, re.escape(unit))}{inside}$")
    return list(dict.fromkeys(names + patterns))


def _forms(name: str) -> list[str]:
    """Return patterns for a name, the loosest first.

    Readers shuffle the modules above the numbered layers: `language_model.model.layers.0` in a file is
    `model.language_model.layers.0` in transformers.
    """
    whole = _ANY_PARENTS + re.escape(name)
    if (numbered := _NUMBERED.fullmatch(name)) is None:
        return [whole]
    tail = _ANY_PARENTS + re.escape(numbered[2])
    towers = [part for part in numbered[1].split(".") if part not in ("model", "")]
    return [tail, *(rf"{_ANY_PARENTS}{re.escape(tower)}\.{tail}" for tower in towers), whole]
