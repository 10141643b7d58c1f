"""The three stages, on a table or on an oracle."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import pandas as pd

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError
from hwbed.methods.ifci.design import Design, target_set
from hwbed.methods.ifci.enumeration import Listing, list_members
from hwbed.methods.ifci.graphs import Admg, augmented
from hwbed.methods.ifci.independence import IndependenceTest, InvarianceTest, data_test
from hwbed.methods.ifci.local import possible_transits, transit_rules
from hwbed.methods.ifci.pag import Pag
from hwbed.methods.ifci.result import Discovery
from hwbed.methods.ifci.rules import FCI_RULES, orient
from hwbed.methods.ifci.samples import split, without_wild_rows
from hwbed.methods.ifci.skeleton import Test, find_skeleton

MAX_CANDIDATES = 50_000
MAX_TESTS = 500_000
_MOST_LISTED = 6


def discover(
    data: pd.DataFrame,
    *,
    environment: Hashable = None,
    targets: Mapping[Any, Iterable[str]] | None = None,
    variables: Sequence[str] | None = None,
    alpha: float = 0.01,
    independence_test: IndependenceTest | None = None,
    invariance_test: InvarianceTest | None = None,
    keep_wild_rows: bool = False,
    max_conditioning: int | None = None,
    max_tests: int = MAX_TESTS,
    max_candidates: int = MAX_CANDIDATES,
) -> Discovery:
    """Learn a graph from a table. Without `environment` and `targets`, this is plain FCI.

    `targets` maps each value of the `environment` column to the variables whose mechanisms it changes.
    A target must change in the same way wherever it is one, so environments with equal targets are pooled.
    None need be observational. `variables` defaults to every other column.

    A pair is separated when a p-value exceeds `alpha`. The tests are Fisher's z and Chow's, unless you give
    `independence_test(rows, x, y, given)` or `invariance_test(rows, other_rows, y, given)`. Each gets the
    DataFrames of single environments, and returns a p-value. Unless you give one, or `keep_wild_rows`, a
    row with a value far enough out to decide the tests is left out, and the result's `warnings` name it.

    Conditioning sets hold at most `max_conditioning` variables. The search for them stops short of
    `max_tests` tests, and the enumeration at `max_candidates` graphs; the result's `warnings` say so.
    """
    require_number("alpha", alpha)
    if alpha >= 1:
        raise InputError(f"alpha must be below 1; got {alpha!r}.")
    for name, own_test in (("independence_test", independence_test), ("invariance_test", invariance_test)):
        if own_test is not None and not callable(own_test):
            raise InputError(f"{name} must be a function that returns a p-value; got {own_test!r}.")
    own_tests = independence_test is not None and (invariance_test is not None or environment is None)
    parts = split(data, environment, targets, variables, own_tests=own_tests)
    warnings = []
    if independence_test is None and invariance_test is None and not keep_wild_rows:
        parts, wild = without_wild_rows(parts)
        if wild:
            warnings.append(f"Rows with a wild value were left out, at the index: {_listed(map(str, wild))}.")
    design = Design.of(tuple(parts[0][1].columns), (own for _, _, own in parts))
    groups: dict[int, dict[Hashable, pd.DataFrame]] = {each: {} for each in design.environments}
    for label, rows, own in parts:
        groups[target_set(design.variables, own)][label] = rows
    frames = [pd.concat(group.values(), ignore_index=True) for group in groups.values()]
    warnings += [text for group in groups.values() for text in _of_pooling(group, invariance_test, alpha)]
    test = data_test(design, frames, independence_test, invariance_test)
    return _run(design, test, alpha, max_conditioning, max_tests, max_candidates, warnings)


def discover_from_graph(
    graph: Admg,
    *,
    targets: Iterable[Iterable[str]] | Mapping[Any, Iterable[str]] = ((),),
    max_tests: int = MAX_TESTS,
    max_candidates: int = MAX_CANDIDATES,
) -> Discovery:
    """Return what unlimited data from `graph` would show: every test is answered by m-separation.

    `targets` has each environment's targets, so the observational one must be listed, as [].
    """
    if not isinstance(graph, Admg):
        raise InputError(f"graph must be an Admg; got {type(graph).__name__}.")
    if isinstance(targets, str) or not isinstance(targets, Iterable):
        raise InputError(f"targets must list each environment's, as in [[], ['A', 'B']]; got {targets!r}.")
    design = Design.of(graph.nodes, targets.values() if isinstance(targets, Mapping) else targets)
    connected = lru_cache(maxsize=1 << 16)(augmented(graph, list(design.pairs)).connected)

    def test(a: int, b: int, given: int) -> float:
        return 1 - (connected(b, design.with_roots(given, b)) >> a & 1)

    return _run(design, test, 0.5, None, max_tests, max_candidates, [])


def _run(
    design: Design,
    test: Test,
    alpha: float,
    max_conditioning: int | None,
    max_tests: int,
    max_candidates: int,
    warnings: list[str],
) -> Discovery:
    require_count("max_tests", max_tests)
    require_count("max_candidates", max_candidates)
    if max_conditioning is not None:
        require_count("max_conditioning", max_conditioning, least=0)
    pag = orient(find_skeleton(design, test, alpha, max_conditioning, max_tests))
    first = pag.marks()
    pag.close((*FCI_RULES, transit_rules))
    listing = list_members(pag, max_candidates)
    shifts = {design.names(own): design.names(pag.adjacent[f] & ~own) for f, own in design.targets.items()}
    return Discovery(
        variables=design.variables,
        targets=tuple(map(design.names, design.environments)),
        marks={"ifci": first, "local": pag.marks(), "enumeration": listing.marks},
        status=listing.status,
        members=listing.members,
        tests_ran_out=pag.skeleton.stopped_at is not None,
        shifts=shifts,
        warnings=(*_of_limits(pag, listing, max_tests, max_candidates), *_of_conflicts(pag), *warnings),
    )


def _listed(items: Iterable[str]) -> str:
    names = sorted(items)
    if len(names) > _MOST_LISTED:
        names[_MOST_LISTED:] = [f"and {len(names) - _MOST_LISTED} more"]
    return "; ".join(names)


def _of_limits(pag: Pag, listing: Listing, max_tests: int, max_candidates: int) -> Iterator[str]:
    if listing.status == "capped":
        yield (
            f"The enumeration stopped at its cap of {max_candidates:,} candidates. The graph is the local "
            "rules', so some of its circles may be compelled marks. Raise max_candidates to go on."
        )
    if listing.status == "empty":
        yield (
            "The enumeration is empty: no graph fits all the tests' answers and the targets. A test erred, "
            "or an assumption fails. The graph is the local rules', and its marks are in doubt."
        )
    if pag.skeleton.stopped_at is not None:
        yield (
            f"Conditioning sets of {pag.skeleton.stopped_at} or more variables were not all tried, to stay "
            f"within {max_tests:,} tests. Some edges may be spurious. Raise max_tests to go on."
        )
    if pag.skeleton.limited:
        yield "Larger conditioning sets were not tried, so edges may be spurious. Raise max_conditioning."


def _of_conflicts(pag: Pag) -> Iterator[str]:
    names = pag.design.variables
    if pag.conflicts:
        edges = _listed(f"{names[a]} and {names[b]}" for a, b in pag.conflicts)
        yield f"The rules disagree on the edges between: {edges}."
    if stray := {names[y] for targets, y in pag.shifts() if not possible_transits(pag, targets, y)}:
        yield f"These change between environments in a way that no target explains: {_listed(stray)}."
    if unchanged := {names[target] for target, _ in pag.skeleton.unchanged}:
        yield f"These are targets, yet show no change between some environments: {_listed(unchanged)}."


def _of_pooling(
    group: Mapping[Hashable, pd.DataFrame], invariance_test: InvarianceTest | None, alpha: float
) -> Iterator[str]:
    """Compare each variable between environments that are about to be pooled, with Bonferroni's level."""
    (first, rows), *others = group.items()
    pair, count = Design(tuple(rows.columns), (0, 1)), rows.shape[1]
    for label, other_rows in others:
        test = data_test(pair, [rows, other_rows], None, invariance_test)
        level = alpha / count / len(others)
        if changed := [name for y, name in enumerate(rows) if test(y, count, 0) < level]:
            yield (
                f"The environments {first!r} and {label!r} have equal targets and were pooled, but differ "
                f"in: {_listed(map(str, changed))}. Leave one out, or correct its targets."
            )
