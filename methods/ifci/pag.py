"""A partial ancestral graph, and how rules fill its circles. There is no selection bias."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.methods.ifci.graphs import bits
from hwbed.methods.ifci.skeleton import Skeleton

NONE, CIRCLE, HEAD, TAIL = range(4)
"""pcalg's codes. In a matrix of marks, [a, b] is the mark at b on the edge between a and b."""
Marks = NDArray[np.int8]


class Arrow(NamedTuple):
    """What a rule concludes: a *-> b, or with `tail`, a --> b."""

    a: int
    b: int
    tail: bool = False


Rule = Callable[["Pag"], Iterator[Arrow]]


class Pag:
    """A partial ancestral graph. At first the F nodes' edges point outwards, and other marks are circles."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, self.design, self.adjacent = skeleton, skeleton.design, skeleton.adjacent
        self.variables = bits(self.design.observed)
        self.heads = [0] * self.design.size
        """By node, the neighbours whose edge has an arrowhead at it."""
        self.parents = [0] * self.design.size
        self.children = [0] * self.design.size
        self.conflicts: set[tuple[int, int]] = set()
        """The edges on which rules disagreed."""
        self._add({Arrow(root, b, True) for root in self.design.targets for b in bits(self.adjacent[root])})

    def circles(self, node: int) -> int:
        """Return the neighbours whose edge has a circle at `node`."""
        return self.adjacent[node] & ~self.heads[node] & ~self.children[node]

    def apart(self, node: int) -> int:
        """Return the other nodes that are not adjacent to `node`."""
        return ~self.adjacent[node] & ~(1 << node)

    def shifts(self) -> Iterator[tuple[int, int]]:
        """Yield T(F) and Y for each edge F --> Y where Y is not a target of F."""
        for root, targets in self.design.targets.items():
            for node in bits(self.adjacent[root] & ~targets):
                yield targets, node

    def _add(self, arrows: set[Arrow]) -> None:
        """Earlier marks stand. Among the new ones, an arrowhead beats a tail, whatever their order."""
        for a, b, _ in [each for each in arrows if not (each.tail and self.heads[each.a] >> each.b & 1)]:
            if self.children[b] >> a & 1:
                self.conflicts.add((min(a, b), max(a, b)))
            else:
                self.heads[b] |= 1 << a
        for a, b, tail in arrows:
            if tail and self.heads[a] >> b & 1:
                self.conflicts.add((min(a, b), max(a, b)))
            elif tail:
                self.children[a] |= 1 << b
                self.parents[b] |= 1 << a

    def apply(self, rule: Rule) -> bool:
        """Add all that the rule concludes from the graph as it stands, and say whether any was new."""
        before = self.heads + self.children
        self._add(set(rule(self)))
        return self.heads + self.children != before

    def close(self, rules: Sequence[Rule]) -> None:
        """Apply the first rule that adds a mark, until none does. Only circles change, so this ends."""
        while any(self.apply(rule) for rule in rules):
            pass

    def marks(self) -> Marks:
        marks = np.zeros((len(self.variables),) * 2, np.int8)
        for b in self.variables:
            for a in bits(self.adjacent[b] & self.design.observed):
                is_head, is_tail = self.heads[b] >> a & 1, self.children[b] >> a & 1
                marks[a, b] = HEAD if is_head else TAIL if is_tail else CIRCLE
        return marks
