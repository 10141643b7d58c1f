"""What is known before any test: the variables, and the targets of each environment."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Self

from hwbed.core.errors import InputError, suggest
from hwbed.methods.ifci.graphs import bits, names_of


def target_set(variables: Sequence[str], targets: Any) -> int:
    names = names_of(targets)
    for name in names:
        if name not in variables:
            raise InputError(f"the target '{name}' is not a variable. {suggest(name, variables)}")
    return sum(1 << variables.index(name) for name in names)


@dataclass(frozen=True)
class Design:
    """Two environments differ in the mechanisms of the variables that only one of them targets.

    Each distinct difference is a root, an F node, that points at those variables. The F nodes are
    numbered after the variables.
    """

    variables: tuple[str, ...]
    environments: tuple[int, ...]
    """The distinct sets of targets."""

    @classmethod
    def of(cls, variables: Sequence[str], targets: Iterable[Any]) -> Self:
        environments = tuple(dict.fromkeys(target_set(variables, each) for each in targets))
        if not environments:
            raise InputError("there is no environment. One with no intervention has the targets [].")
        return cls(tuple(variables), environments)

    @cached_property
    def pairs(self) -> dict[int, list[tuple[int, int]]]:
        """By an F node's targets, the pairs of environments that differ by them. No two pairs overlap."""
        found: dict[int, list[tuple[int, int]]] = {}
        for (i, first), (j, second) in combinations(enumerate(self.environments), 2):
            found.setdefault(first ^ second, []).append((i, j))
        return found

    @cached_property
    def targets(self) -> dict[int, int]:
        """By F node, the variables that it points at."""
        return dict(enumerate(self.pairs, start=len(self.variables)))

    @cached_property
    def observed(self) -> int:
        return (1 << len(self.variables)) - 1

    @cached_property
    def size(self) -> int:
        return len(self.variables) + len(self.pairs)

    def with_roots(self, given: int, node: int) -> int:
        """Return what a test about `node` conditions on: `given`, and every other F node."""
        return given | ((1 << self.size) - 1 & ~self.observed & ~(1 << node))

    def names(self, nodes: int) -> tuple[str, ...]:
        return tuple(self.variables[node] for node in bits(nodes))
