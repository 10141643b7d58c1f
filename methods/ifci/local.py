"""Three local rules about transits. They are our substitutes for the paper's, whose wording we lack.

If F --> Y and Y is not a target of F, then some target X, a transit, is both a parent of Y and confounded
with it. Whatever points into X is then adjacent to Y.
"""

from collections.abc import Iterator

from hwbed.methods.ifci.graphs import bits
from hwbed.methods.ifci.pag import Arrow, Pag


def possible_transits(pag: Pag, targets: int, y: int) -> int:
    barred = pag.apart(y) | 1 << y
    return sum(1 << x for x in bits(targets & pag.adjacent[y]) if not pag.heads[x] & barred)


def transit_rules(pag: Pag) -> Iterator[Arrow]:
    for targets, y in pag.shifts():
        if not (transits := possible_transits(pag, targets, y)):
            continue
        # L2: what points into every possible transit but itself points into Y. L1 is the case of only one.
        for z in bits(pag.adjacent[y] & pag.design.observed):
            others = transits & ~(1 << z)
            if all(pag.heads[x] >> z & 1 for x in bits(others)):
                yield Arrow(z, y, tail=not others & ~pag.children[z])
        # L3: the only possible transit is a parent of its neighbours that are apart from Y.
        if transits.bit_count() == 1:
            (x,) = bits(transits)
            for w in bits(pag.adjacent[x] & pag.apart(y) & pag.design.observed):
                yield Arrow(x, w, True)
