"""The `detailmaster` study's checks and claims."""

import math
from collections.abc import Iterator, Mapping

import pandas as pd

from hwbed.core.claims import Claim, Evidence, check, control_claim, headline_claim, judge
from hwbed.methods.detailmaster.boxes import region_of
from hwbed.methods.detailmaster.evaluation import in_order
from hwbed.methods.detailmaster.rates import gap

_REGION_CHECKS = {
    (0.05, 0.05, 0.35, 0.35): "upper left",
    (0.4, 0.4, 0.6, 0.6): "middle",
    (0.35, 0.35, 0.45, 0.45): "upper",  # A tie with left and middle.
    (0, 0, 0.5, 0.5): None,  # At best 0.64 of it is inside.
}


def of_regions() -> Iterator[Claim]:
    for box, region in _REGION_CHECKS.items():
        found = region_of(box)
        yield check(f"The region of the box {box}", region or "none", found or "none", holds=found == region)


def of_counts(expected: Mapping[str, float], counts: Mapping[str, float]) -> Iterator[Claim]:
    for name, value in expected.items():
        same = math.isclose(value, counts[name])
        yield check(f"The benchmark's count '{name}'", f"{value:,g}", f"{counts[name]:,g}", holds=same)


def more_passes(statement: str, first: pd.DataFrame, second: pd.DataFrame) -> Claim:
    return judge(statement, gap(first, second), "+.0%", above=0)


def decided(
    statement: str, first: pd.DataFrame, rival: pd.DataFrame, mixed_up: pd.DataFrame, matters: float
) -> list[Claim]:
    """Return the headline and its control. Each compares the items that both of its sides could score."""

    def lead(above: pd.DataFrame, below: pd.DataFrame) -> Evidence:
        both = above["passed"].notna() & below["passed"].notna()
        share = gap(above[both], below[both])
        return share._replace(value=100 * share.value, low=100 * share.low, high=100 * share.high)

    known = "Pictures score lower once one in ten is another prompt's, in points"
    control = control_claim(known, lead(rival, mixed_up), "+.1f")
    main = headline_claim(
        f"{statement}, in points", lead(first, rival), "+.1f", matters=matters, control=control
    )
    return [main, control]


def better_than_chance(items: pd.DataFrame) -> dict[str, Claim]:
    """The gap is sensitivity + specificity − 1, which is 0 for any judge that ignores the picture."""
    claims = {}
    for name, own in in_order(items, "dimension"):
        statement = f"{name.capitalize()}: the judge passes true statements more often than false ones"
        claims[name] = more_passes(statement, own[own["truth"]], own[~own["truth"]])
    return claims


def of_length(pictures: str, items: pd.DataFrame) -> Claim:
    middle = items.groupby("record")["tokens"].first().median()
    statement = f"{pictures} scores higher up to {middle:g} tokens than above"
    return more_passes(statement, items[items["tokens"] <= middle], items[items["tokens"] > middle])


def of_pair(names: tuple[str, str], first: pd.DataFrame, second: pd.DataFrame) -> Iterator[Claim]:
    """Compare two sets of pictures, on the items that both could score."""
    both = first["passed"].notna() & second["passed"].notna()
    for name, own in in_order(second[both], "dimension"):
        statement = f"{name.capitalize()}: {names[1]} scores higher than {names[0]}"
        yield more_passes(statement, own, first.loc[own.index])
