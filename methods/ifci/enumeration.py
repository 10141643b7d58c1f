"""Lists every I-MAG that fills a graph's circles, and keeps the marks that they share.

A filling counts if it is ancestral, has the learned separations (so it is maximal), and is realizable: the
MAG of some ADMG with the F nodes added. It is realizable exactly when each F --> Y, for Y not a target of
F, has a transit X --> Y such that the separations survive adding all those X <-> Y.

If so, the filling's observed edges and those additions are such an ADMG. Conversely, in any such ADMG an
inducing path joins some target X to Y with arrowheads at both ends, so X <-> Y opens nothing new.

Adding an edge never separates a pair, so a partial filling that breaks a separation is dropped at once.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from hwbed.methods.ifci.graphs import Mixed, bits
from hwbed.methods.ifci.local import possible_transits
from hwbed.methods.ifci.pag import CIRCLE, HEAD, TAIL, Marks, Pag

Status = Literal["complete", "capped", "empty"]


class Listing(NamedTuple):
    status: Status
    members: int
    marks: Marks
    """The shared marks if the listing is complete, and otherwise those that it started from."""


class _Capped(Exception):
    pass


class _Fillings:
    def __init__(self, pag: Pag, max_candidates: int) -> None:
        self.pag, self.left = pag, max_candidates
        self.shifts = [(possible_transits(pag, targets, y), y) for targets, y in pag.shifts()]
        self.separations: dict[tuple[int, int], int] = {}
        for (a, b), given in pag.skeleton.separators.items():
            key = b, pag.design.with_roots(given, b)
            self.separations[key] = self.separations.get(key, 0) | 1 << a
        self.known = Mixed(pag.parents[:], pag.children[:], [0] * pag.design.size)
        self.open: list[tuple[int, int]] = []
        for b in pag.variables:
            for a in bits(pag.adjacent[b] & (1 << b) - 1):
                if pag.circles(a) >> b & 1 or pag.circles(b) >> a & 1:
                    self.open.append((a, b))
                elif pag.heads[a] >> b & pag.heads[b] >> a & 1:
                    self.known.confound(a, b)

    def _spend(self) -> None:
        if not self.left:
            raise _Capped
        self.left -= 1

    def _separates(self, graph: Mixed) -> bool:
        return not any(graph.connected(b, given) & apart for (b, given), apart in self.separations.items())

    def _may_fit(self, graph: Mixed) -> bool:
        self._spend()
        return (
            all(transits & ~graph.children[y] & ~graph.spouses[y] for transits, y in self.shifts)
            and not any(graph.ancestors(v) & (graph.spouses[v] | 1 << v) for v in self.pag.variables)
            and self._separates(graph)
        )

    def _is_realizable(self, filling: Mixed) -> bool:
        graphs = [filling]
        while graphs:
            graph = graphs.pop()
            choices = [(transits & graph.parents[y], y) for transits, y in self.shifts]
            if not (unmet := [(transits, y) for transits, y in choices if not transits & graph.spouses[y]]):
                return True
            transits, y = min(unmet, key=lambda choice: choice[0].bit_count())
            for x in bits(transits):
                self._spend()
                (confounded := graph.copy()).confound(x, y)
                if self._separates(confounded):
                    graphs.append(confounded)
        return False

    def __iter__(self) -> Iterator[Mixed]:
        partial = [(self.known, 0)]
        while partial:
            graph, filled = partial.pop()
            if not self._may_fit(graph):
                continue
            if filled == len(self.open):
                if self._is_realizable(graph):
                    yield graph
                continue
            a, b = self.open[filled]
            for cause, effect in ((a, b), (b, a)):
                if self.pag.circles(cause) >> effect & 1:
                    (directed := graph.copy()).direct(cause, effect)
                    partial.append((directed, filled + 1))
            (confounded := graph.copy()).confound(a, b)
            partial.append((confounded, filled + 1))


def list_members(pag: Pag, max_candidates: int) -> Listing:
    """Try at most `max_candidates` graphs: partial fillings, whole ones and choices of transit."""
    marks, members = pag.marks(), 0
    always, ever = [-1] * pag.design.size, [0] * pag.design.size  # each node's children
    try:
        for graph in _Fillings(pag, max_candidates):
            members += 1
            for node in pag.variables:
                always[node] &= graph.children[node]
                ever[node] |= graph.children[node]
    except _Capped:
        return Listing("capped", members, marks)
    if not members:
        return Listing("empty", 0, marks)
    for a, b in np.argwhere(marks == CIRCLE).tolist():
        marks[a, b] = TAIL if always[b] >> a & 1 else CIRCLE if ever[b] >> a & 1 else HEAD
    return Listing("complete", members, marks)
