"""I-FCI's orientation: colliders, single targets, and Zhang's rules R1 to R4 and R8 to R10.

Below, o is a circle and * is any mark. R5 to R7 are for selection bias, which the model leaves out.
"""

from collections.abc import Iterator
from itertools import combinations, permutations

from hwbed.methods.ifci.graphs import bits, union
from hwbed.methods.ifci.pag import Arrow, Pag
from hwbed.methods.ifci.skeleton import Skeleton


def _colliders(pag: Pag) -> Iterator[Arrow]:
    for b in pag.variables:
        for a, c in combinations(bits(pag.adjacent[b]), 2):
            if not pag.adjacent[a] >> c & 1 and pag.skeleton.is_collider(a, b, c):
                yield from (Arrow(a, b), Arrow(c, b))


def _single_targets(pag: Pag) -> Iterator[Arrow]:
    """F targets X alone, F --> Y, and X is adjacent to Y: X --> Y."""
    for targets, y in pag.shifts():
        if targets.bit_count() == 1 and pag.adjacent[y] & targets:
            yield Arrow(bits(targets)[0], y, True)


def _r1(pag: Pag) -> Iterator[Arrow]:
    """a *-> b o-* c, with a apart from c: b --> c."""
    for b in pag.variables:
        for c in bits(pag.circles(b)):
            if pag.heads[b] & pag.apart(c):
                yield Arrow(b, c, True)


def _r2(pag: Pag) -> Iterator[Arrow]:
    """a --> b *-> c or a *-> b --> c, with a *-o c: a *-> c."""
    for c in pag.variables:
        if circles := pag.circles(c):
            for a in bits(circles & (union(pag.parents, pag.heads[c]) | union(pag.heads, pag.parents[c]))):
                yield Arrow(a, c)


def _r3(pag: Pag) -> Iterator[Arrow]:
    """a *-> b <-* c and a *-o d o-* c, with a apart from c and d *-o b: d *-> b."""
    for b in pag.variables:
        for d in bits(pag.circles(b)):
            sides = pag.heads[b] & pag.circles(d)
            if any(sides & pag.apart(a) for a in bits(sides)):
                yield Arrow(d, b)


def _discriminating_ends(pag: Pag, a: int, b: int, c: int) -> int:
    """Return each t apart from c with a path t *-> … <-> a <-* b whose colliders are parents of c."""
    colliders = [a]
    for node in colliders:
        for other in bits(pag.heads[node] & pag.parents[c] & ~(1 << b)):
            if pag.heads[other] >> node & 1 and other not in colliders:
                colliders.append(other)
    return union(pag.heads, sum(1 << node for node in colliders)) & pag.apart(c)


def _r4(pag: Pag) -> Iterator[Arrow]:
    """A path t, …, a, b, c discriminates b o-* c: b --> c if b separates t from c, else a <-> b <-> c."""
    for b in pag.variables:
        for c in bits(pag.circles(b)):
            for a in bits(pag.parents[c] & pag.adjacent[b]):
                for t in bits(_discriminating_ends(pag, a, b, c)) if pag.heads[a] >> b & 1 else ():
                    if pag.skeleton.separates(b, t, c):
                        yield Arrow(b, c, True)
                    else:
                        yield from (Arrow(a, b), Arrow(c, b), Arrow(b, c))


def _uncovered_reach(pag: Pag, a: int, first: int) -> int:
    """Return the nodes on uncovered, possibly directed walks that start a, first.

    If the first edge is directed then so is the whole walk. So walks serve as well as Zhang's paths, and
    are found in polynomial time.
    """
    steps = [(a, first)]
    seen = set(steps)
    for before, node in steps:
        for after in bits(pag.adjacent[node] & ~pag.heads[node] & pag.apart(before)):
            if (node, after) not in seen:
                seen.add((node, after))
                steps.append((node, after))
    return sum({1 << node for _, node in steps})


def _tails(pag: Pag) -> Iterator[Arrow]:
    """a o-> c becomes a --> c by R8, R9 or R10."""
    for a in pag.variables:
        if not (ends := [c for c in bits(pag.circles(a)) if pag.heads[c] >> a & 1]):
            continue
        reach = {b: _uncovered_reach(pag, a, b) for b in bits(pag.adjacent[a] & ~pag.heads[a])}
        for c in ends:
            parents = {b: nodes & pag.parents[c] for b, nodes in reach.items() if nodes & pag.parents[c]}
            if (
                pag.children[a] & pag.parents[c]
                or any(pag.apart(c) >> b & nodes >> c & 1 for b, nodes in reach.items())
                or any(
                    pag.apart(b) >> d & 1 and (parents[b] | parents[d]).bit_count() > 1
                    for b, d in permutations(parents, 2)
                )
            ):
                yield Arrow(a, c, True)


FCI_RULES = (_r1, _r2, _r3, _r4, _tails)


def orient(skeleton: Skeleton) -> Pag:
    pag = Pag(skeleton)
    pag.apply(_colliders)
    pag.apply(_single_targets)
    pag.close(FCI_RULES)
    return pag
