"""FCI's search for separating sets: first among neighbours, then in Possible-D-SEP.

The result does not depend on the order of the variables. All sets of one size are drawn from the same graph
(Colombo and Maathuis's stable search), and a pair keeps the one with the largest p-value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations, count
from math import comb

from hwbed.methods.ifci.design import Design
from hwbed.methods.ifci.graphs import bits

Test = Callable[[int, int, int], float]
"""The p-value of "a and b are independent given these variables". a < b, and only b may be an F node."""


@dataclass
class Skeleton:
    design: Design
    adjacent: list[int]
    separators: dict[tuple[int, int], int] = field(default_factory=dict)
    """For each pair a < b that lost its edge, the variables that separate it. Other F nodes are implied."""
    unchanged: list[tuple[int, int]] = field(default_factory=list)
    """Each target, with its F node, in which the tests see no change. Its edge is kept."""
    stopped_at: int | None = None
    """The size of set at which `max_tests` first stopped the search."""
    limited: bool = False
    """Whether `max_conditioning` left larger sets untried."""

    def separates(self, node: int, a: int, b: int) -> bool:
        return bool(self.separators[min(a, b), max(a, b)] >> node & 1)

    def is_collider(self, a: int, b: int, c: int) -> bool:
        """Judge the unshielded triple a, b, c, where b is a variable."""
        return min(a, c) in self.design.targets or not self.separates(b, a, c)

    def possible_d_sep(self, start: int) -> int:
        """Return the variables at the end of a walk whose every triple is a collider or a triangle."""
        observed = self.design.observed
        steps = [(start, node) for node in bits(self.adjacent[start] & observed)]
        seen = set(steps)
        for a, b in steps:
            for c in bits(self.adjacent[b] & observed & ~(1 << a | 1 << start)):
                if (b, c) not in seen and (self.adjacent[a] >> c & 1 or self.is_collider(a, b, c)):
                    seen.add((b, c))
                    steps.append((b, c))
        return sum({1 << node for _, node in steps})


@dataclass
class _Search:
    skeleton: Skeleton
    test: Test
    alpha: float
    largest: int | None
    tests_left: int
    tried: dict[tuple[int, int], set[int]]
    """For each pair that no set has yet separated, the sets that failed."""

    def thin(self, pools: Sequence[int]) -> None:
        """Try ever larger sets from the pool of either end. The pools may shrink between sizes."""
        observed = self.skeleton.design.observed
        for size in count():
            sources = {
                (a, b): {bits(pools[end] & observed & ~(1 << a | 1 << b)) for end in (a, b)}
                for a, b in self.tried
            }
            most = sum(comb(len(pool), size) for own in sources.values() for pool in own)
            if self.largest is not None and size > self.largest:
                self.skeleton.limited |= most > 0
                return
            if most > self.tests_left and self.skeleton.stopped_at is None:
                self.skeleton.stopped_at = size
            if not 0 < most <= self.tests_left:
                return
            for pair, own in sources.items():
                sets = {sum(each) for pool in own for each in combinations([1 << n for n in pool], size)}
                self._try(*pair, sets - self.tried[pair])

    def _try(self, a: int, b: int, sets: set[int]) -> None:
        self.tried[a, b] |= sets
        self.tests_left -= len(sets)
        p_value, given = max(((self.test(a, b, given), given) for given in sets), default=(0, 0))
        if p_value <= self.alpha:
            return
        del self.tried[a, b]
        if self.skeleton.design.targets.get(b, 0) >> a & 1:
            self.skeleton.unchanged.append((a, b))
            return
        self.skeleton.separators[a, b] = given
        self.skeleton.adjacent[a] &= ~(1 << b)
        self.skeleton.adjacent[b] &= ~(1 << a)


def find_skeleton(
    design: Design, test: Test, alpha: float, max_conditioning: int | None, max_tests: int
) -> Skeleton:
    nodes, everything = range(design.size), (1 << design.size) - 1
    adjacent = [design.observed if node in design.targets else everything & ~(1 << node) for node in nodes]
    skeleton = Skeleton(design, adjacent)
    pairs = [(a, b) for a, b in combinations(nodes, 2) if a not in design.targets]
    search = _Search(skeleton, test, alpha, max_conditioning, max_tests, {pair: set() for pair in pairs})
    search.thin(adjacent)
    search.thin([skeleton.possible_d_sep(node) for node in nodes])
    return skeleton
