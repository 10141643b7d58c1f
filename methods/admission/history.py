"""What a gate knows of one configuration: its latest requests, and how wrong their estimates proved."""

import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from hwbed.core.settings import NonNegative, Whole

_TRUST = 32
"""After this many settled requests, half of the estimates' error is believed."""
_LEAST_SCALE = 0.01


class Ring:
    """The latest requests, each as its reward and then its consumption."""

    def __init__(self, width: int, requests: int, oldest_first: Sequence[float] = ()) -> None:
        self._width, self._size = width, width * requests
        self._values, self._oldest = array("d", oldest_first), 0

    def __len__(self) -> int:
        return len(self._values) // self._width

    def add(self, reward: float, consumption: list[float]) -> None:
        row = array("d", [reward, *consumption])
        if len(self._values) < self._size:
            self._values += row
        else:
            self._values[self._oldest : self._oldest + self._width] = row
            self._oldest = (self._oldest + self._width) % self._size

    def oldest_first(self) -> "array[float]":
        """Return a copy."""
        return self._values[self._oldest :] + self._values[: self._oldest]


@dataclass(slots=True)
class Errors:
    """Sums over settled requests: of the reward, and then of each resource.

    Only admitted requests are settled, and they were admitted on their estimates. So the truth corrects
    all of a configuration's samples by a factor, and never replaces single ones.
    """

    estimated: list[float]
    actual: list[float]
    settled: NonNegative = 0.0
    faded_at: Whole = 0

    def add(self, estimated: Sequence[float], actual: Sequence[float]) -> None:
        self.estimated = list(map(operator.add, self.estimated, estimated))
        self.actual = list(map(operator.add, self.actual, actual))
        self.settled += 1

    def fade(self, period: int, half_life: float) -> None:
        """Old errors are forgiven, so that a configuration that once did badly is tried again."""
        kept, self.faded_at = 0.5 ** ((period - self.faded_at) / half_life), period
        self.estimated = [kept * total for total in self.estimated]
        self.actual = [kept * total for total in self.actual]
        self.settled *= kept

    def scales(self) -> list[float]:
        belief = self.settled / (self.settled + _TRUST)
        return [
            max(1 + belief * (actual / estimated - 1), _LEAST_SCALE) if estimated > 0 else 1.0
            for estimated, actual in zip(self.estimated, self.actual, strict=True)
        ]
