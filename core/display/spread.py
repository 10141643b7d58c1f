"""Chooses the few items that a figure or a table has room for."""

from collections.abc import Mapping
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def spread(items: Mapping[K, V], most: int) -> dict[K, V]:
    """Return at most `most` of the items, evenly spaced, with the first and the last."""
    keys = list(items)
    if len(keys) > most:
        keys = [keys[round(index * (len(keys) - 1) / (most - 1))] for index in range(most)]
    return {key: items[key] for key in keys}
