"""Graphs with directed and bidirected edges, and m-separation. A set of nodes is the bits of an int."""

import graphlib
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any

from hwbed.core.errors import InputError


@lru_cache(maxsize=1 << 14)
def bits(nodes: int) -> tuple[int, ...]:
    return tuple(node for node in range(nodes.bit_length()) if nodes >> node & 1)


def union(sets: Sequence[int], nodes: int) -> int:
    """Return the union of the sets that belong to `nodes`."""
    found = 0
    for node in bits(nodes):
        found |= sets[node]
    return found


@dataclass(slots=True)
class Mixed:
    """A mixed graph: by node, its parents, its children, and its spouses across a bidirected edge."""

    parents: list[int]
    children: list[int]
    spouses: list[int]

    def copy(self) -> "Mixed":
        return Mixed(self.parents[:], self.children[:], self.spouses[:])

    def direct(self, a: int, b: int) -> None:
        self.children[a] |= 1 << b
        self.parents[b] |= 1 << a

    def confound(self, a: int, b: int) -> None:
        self.spouses[a] |= 1 << b
        self.spouses[b] |= 1 << a

    def ancestors(self, node: int) -> int:
        """A node is its own ancestor only if it lies on a cycle."""
        found = new = self.parents[node]
        while new:
            new = union(self.parents, new) & ~found
            found |= new
        return found

    def connected(self, node: int, given: int) -> int:
        """Return the nodes that a walk from `node` reaches, if `given` holds its colliders and no others."""
        by_head, by_tail = 0, 1 << node
        new_head, new_tail = by_head, by_tail
        while new_head or new_tail:
            down = (new_head | new_tail) & ~given
            up = new_head & given | new_tail & ~given
            new_head = (union(self.children, down) | union(self.spouses, up)) & ~by_head
            new_tail = union(self.parents, up) & ~by_tail
            by_head |= new_head
            by_tail |= new_tail
        return by_head | by_tail


def names_of(names: Any) -> tuple[str, ...]:
    """Read a collection of names, or one name, or None."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        return () if names is None else (str(names),)
    return tuple(dict.fromkeys(map(str, names)))


def _edges(kind: str, edges: Iterable[Any]) -> tuple[tuple[str, str], ...]:
    found = []
    for edge in edges:
        if len(ends := names_of(edge)) != 2:
            raise InputError(f"a {kind} edge is a pair of different names, such as ('A', 'B'); got {edge!r}.")
        found.append((ends[0], ends[1]))
    return tuple(found)


@dataclass(frozen=True)
class Admg:
    """An acyclic directed mixed graph. Edges are pairs of names, such as a networkx graph's `edges`."""

    directed: Iterable[Sequence[str]] = ()
    """(cause, effect)."""
    bidirected: Iterable[Sequence[str]] = ()
    """Pairs with a hidden common cause."""
    _: KW_ONLY
    nodes: Sequence[str] = ()
    """These come first, in this order. Other ends of edges follow."""

    def __post_init__(self) -> None:
        directed, bidirected = _edges("directed", self.directed), _edges("bidirected", self.bidirected)
        ends = [end for edge in directed + bidirected for end in edge]
        nodes = names_of([*names_of(self.nodes), *ends])
        if len(nodes) < 2:
            raise InputError(f"a graph needs at least two nodes; got {len(nodes)}.")
        try:
            graphlib.TopologicalSorter({b: [a for a, end in directed if end == b] for b in nodes}).prepare()
        except graphlib.CycleError as error:
            raise InputError(f"the graph has a cycle: {' -> '.join(error.args[1])}.") from None
        for name, value in (("directed", directed), ("bidirected", bidirected), ("nodes", nodes)):
            object.__setattr__(self, name, value)


def augmented(graph: Admg, differences: Sequence[int] = ()) -> Mixed:
    """Number the graph's nodes, and add a root after them that points at each set in `differences`."""
    place = {name: index for index, name in enumerate(graph.nodes)}
    size = len(place) + len(differences)
    mixed = Mixed([0] * size, [0] * size, [0] * size)
    for a, b in graph.directed:
        mixed.direct(place[a], place[b])
    for a, b in graph.bidirected:
        mixed.confound(place[a], place[b])
    for root, targets in enumerate(differences, start=len(place)):
        for target in bits(targets):
            mixed.direct(root, target)
    return mixed
