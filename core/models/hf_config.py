"""Checked access to the keys of a Hugging Face `config.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.io.documents import Document, inline


@dataclass(frozen=True)
class Config:
    """One level of a config. `defaults` stand for keys that are absent, as in transformers."""

    document: Document
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def get(self, key: str, otherwise: Any = None) -> Any:
        value = self.document.data.get(key, self.defaults.get(key))
        return otherwise if value is None else value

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
            return int(value)
        if otherwise is None:
            raise self.error(keys[0], "this is required, and missing.")
        return otherwise

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        if not isinstance(value, bool):
            raise self.error(key, f"expected true or false, got {inline(value)}.")
        return value

    def items(self, key: str) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list):
            raise self.error(key, f"expected a list, got {inline(value)}.")
        return value

    def section(self, key: str) -> "Config | None":
        if self.get(key) is None:
            return None
        if not isinstance(self.get(key), dict):
            raise self.error(key, f"expected a mapping, got {inline(self.get(key))}.")
        return Config(self.document.part(key))

    def error(self, key: str, message: str) -> InputError:
        return InputError(message, where=self.document.place((key,)), key=(key,))
