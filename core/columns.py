"""A table's column of text, held in about a byte a character."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

BATCH_ROWS = 512
"""Larger batches live long enough to set off Python's garbage collector, and read more slowly."""
END = "\0"
"""Stands before, between and after the cells of a packed batch."""


class Texts:
    """Each batch of cells is one string. A list would add some 60 bytes to every cell."""

    def __init__(self) -> None:
        self._packed: list[str] = []
        self._starts = [0]
        self._unpacked: dict[int, Sequence[str]] = {}  # Batches whose cells hold END, as JSON's can.
        self._latest: tuple[int, Sequence[str]] = (-1, ())

    @classmethod
    def of(cls, cells: Iterable[str]) -> Self:
        texts, rest = cls(), iter(cells)
        while batch := list(itertools.islice(rest, BATCH_ROWS)):
            texts.extend(batch)
        return texts

    def extend(self, cells: Sequence[str]) -> None:
        if not cells:
            return
        joined = END.join(cells)
        if joined.count(END) >= len(cells):
            self._unpacked[len(self._packed)] = cells
            joined = END.join(cell.replace(END, "\ufffd") for cell in cells)
        self._packed.append(f"{END}{joined}{END}")
        self._starts.append(len(self) + len(cells))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> str:
        if not 0 <= row < len(self):
            raise IndexError(row)
        at = bisect.bisect_right(self._starts, row) - 1
        if at != self._latest[0]:
            self._latest = at, self._batch(at)
        return self._latest[1][row - self._starts[at]]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(self._batch, range(len(self._packed))))

    def _batch(self, at: int) -> Sequence[str]:
        return self._unpacked.get(at) or self._packed[at][1:-1].split(END)

    def batches(self) -> Iterator[tuple[slice, str]]:
        """Yield each batch's rows, and its cells as one packed string."""
        return zip(map(slice, self._starts, self._starts[1:]), self._packed, strict=True)

    def find(self, pattern: str, *, having: str) -> int | None:
        """Return the first row that is all `pattern`. Any such has one of the characters in `having`."""
        whole = re.compile(f"{END}(?:{pattern}){END}")
        for rows, packed in self.batches():
            if any(each in packed for each in having) and (found := whole.search(packed)):
                return int(rows.start) + packed.count(END, 0, found.start())
        return None
