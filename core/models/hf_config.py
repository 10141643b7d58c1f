"""Checked access to the keys of a Hugging Face `config.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.io.documents import Document, inline

MOST_SIZE = 10**10


@dataclass(frozen=True)
class Config:
    """One level of a config."""

    document: Document
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What stands for keys that are absent, as in transformers."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """A family's own name for a usual key."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Values that hold whatever the file says, such as those of one layer."""

    def _spelled(self, key: str) -> str:
        alias = self.aliases.get(key)
        return alias if alias is not None and alias in self.document.data else key

    def get(self, key: str, otherwise: Any = None) -> Any:
        if key in self.fixed:
            value = self.fixed[key]
        else:
            value = self.document.data.get(self._spelled(key), self.defaults.get(key))
        return otherwise if value is None else value

    def fixing(self, **values: Any) -> "Config":
        return Config(self.document, self.defaults, self.aliases, {**self.fixed, **values})

    def size(self, *keys: str, otherwise: int | None = None) -> int:
        """Return the whole number under the first of `keys` that is set.

        It must be positive, unless `otherwise` is 0, which marks a part that a model may lack.
        """
        for key in keys:
            value = self.get(key)
            if value is None:
                continue
            whole = type(value) is int or (type(value) is float and value.is_integer())
            if not whole or value < (0 if otherwise == 0 else 1):
                raise self.error(key, f"expected a positive whole number, got {json.dumps(value)}.")
            if value > MOST_SIZE:
                raise self.error(key, f"expected at most {MOST_SIZE:,}.")
            return int(value)
        if otherwise is None:
            raise self.error(keys[0], "this is required, and missing.")
        return otherwise

    def number(self, key: str, otherwise: float | None = None) -> float:
        value = self.get(key, otherwise)
        if type(value) not in (int, float) or not 0 < value <= MOST_SIZE:
            raise self.error(key, f"expected a positive number, got {json.dumps(value)}.")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        if not isinstance(value, bool):
            raise self.error(key, f"expected true or false, got {json.dumps(value)}.")
        return value

    def text(self, key: str, otherwise: str = "") -> str:
        value = self.get(key, otherwise)
        if not isinstance(value, str):
            raise self.error(key, f"expected text, got {inline(value)}.")
        return value

    def items(self, key: str) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list):
            raise self.error(key, f"expected a list, got {inline(value)}.")
        return value

    def texts(self, key: str) -> list[str]:
        for item in self.items(key):
            if not isinstance(item, str):
                raise self.error(key, f"expected a list of names, and it holds {inline(item)}.")
        return self.items(key)

    def of_layer(self, key: str, index: int) -> Any:
        """Return a layer's entry in a list, or else the one value that all layers have."""
        value = self.get(key)
        if not isinstance(value, list):
            return value
        if index >= len(value):
            raise self.error(key, f"{len(value)} entries are too few for the model's layers.")
        return value[index]

    def section(self, key: str) -> "Config | None":
        return None if self.get(key) is None else self.part(key)

    def part(self, key: str, defaults: Mapping[str, Any] | None = None) -> "Config":
        """Return the mapping under `key`, which is empty if the key is not set."""
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, f"expected a mapping, got {inline(value)}.")
        if self.document.data.get(key) is value:
            return Config(self.document.part(key), defaults or {})
        return Config(Document(value, {(): self.document.place((key,))}), defaults or {})

    def written(self) -> list[str]:
        return list(self.document.data)

    def error(self, key: str, message: str) -> InputError:
        key = self._spelled(key)
        return InputError(message, where=self.document.place((key,)), key=(key,))
