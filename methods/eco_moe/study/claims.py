"""The `eco-moe` study's claims. Arms are paired, and compared on distances from fresh episodes."""

from collections.abc import Iterator
from typing import Literal

import pandas as pd

from hwbed.core.claims import Claim, claim_above
from hwbed.methods.eco_moe.study.settings import BRIEFER, BRIEFER_SHARE
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide

MATTERS = 0.1
"""The least gain that would matter, as a share of the single controller's distance."""
SLOW_M_S = 0.1
"""A slower robot hardly walks."""
_RIVALS = {
    "single": "a parameter-matched single controller's",
    "one-expert": "one expert's",
    "per-robot": "that of a policy per robot, at an equal budget",
    "no-routing": "that of a mixture with no routing loss",
    "no-evolution": "the best first-generation body, trained for the whole run",
}
_DEMOS = {
    "demo": "the demo's start and frozen expert",
    "demo-start": "the demo's start alone",
    "demo-expert": "the frozen expert alone",
    "demo-unshaped": "the frozen expert alone, and no bonus",
}


def _above(statement: str, samples: pd.Series, bound: float = 0, style: str = "+.2f") -> Iterator[Claim]:
    if len(samples := samples.dropna()):
        yield claim_above(statement, samples, bound, style)


def _beats(runs: pd.DataFrame, statement: str, measure: str, arm: str, rival: str) -> Iterator[Claim]:
    better: Literal["higher", "lower"] = "lower" if measure == "from_demo" else "higher"
    return compare(runs, [Comparison(statement, measure, arm, rival, better, "+.2f")])


def by_set(table: pd.DataFrame) -> pd.DataFrame:
    """Make each set of bodies a repeat of its own, by which the arms are paired."""
    return table.assign(repeat=table.groupby(["repeat", "set"]).ngroup())


def of_fixed_bodies(runs: pd.DataFrame, seconds: float) -> list[Claim]:
    """Judge the headline and its control, from a row for each arm and set."""
    on, over = f"On {runs['terrain'].iloc[0]} ground,", "sets of bodies"
    main = f"{on} the mixture walks the same bodies farther (m) than one controller of equal size"
    known = (
        f"{on} one controller walks them farther (m) than another with {1 - BRIEFER_SHARE:.0%} less training"
    )
    usual_m = max(SLOW_M_S * seconds, runs.loc[runs["arm"] == "single", "distance_m"].mean())
    return decide(
        by_set(runs),
        Comparison(main, "distance_m", "mixture", "single", style="+.2f", over=over),
        Comparison(known, "distance_m", "single", BRIEFER, style="+.2f", over=over),
        matters=MATTERS * usual_m,
    )


def of_evolution(runs: pd.DataFrame, on: str) -> Iterator[Claim]:
    own = runs[runs["arm"] == "mixture"]
    if own.empty:
        return
    last = f"{on} the mixture's last generation walks farther (m) than"
    yield from _above(f"{last} its first under the final controller", own["last_m"] - own["first_retried_m"])
    statement = f"{last} its first, trained for the whole run"
    yield from _beats(runs, statement, "last_m", "mixture", "no-evolution")
    whole = own["champion_m"].where(own["champion_m"] > 0, float("inf"))
    share = own["champion_second_half_m"] / whole
    statement = f"{on} champions walk, and do not just fall forwards: the second half's share of the distance"
    yield from _above(statement, share, 1 / 3, ".0%")
    statement = f"{on} champions keep most of their distance at a quarter of MuJoCo's time step"
    yield from _above(statement, own["champion_refined_m"] / whole, 0.5, ".0%")


def of_controllers(runs: pd.DataFrame, on: str) -> Iterator[Claim]:
    for rival, name in _RIVALS.items():
        statement = f"{on} the mixture's champion walks farther (m) than {name}"
        yield from _beats(runs, statement, "champion_m", "mixture", rival)
    statement = f"{on} the routing loss routes different bodies further apart"
    yield from _beats(runs, statement, "routing_spread", "mixture", "no-routing")


def of_demo(runs: pd.DataFrame, on: str) -> Iterator[Claim]:
    for arm, name in _DEMOS.items():
        statement = f"{on} the search ends nearer the demo with {name}"
        yield from _beats(runs, statement, "from_demo", arm, "mixture")
    statement = f"{on} the frozen expert keeps the search nearer the demo than the start alone does"
    yield from _beats(runs, statement, "from_demo", "demo", "demo-start")
    statement = f"{on} the bonus keeps the search nearer the demo than the frozen expert does without it"
    yield from _beats(runs, statement, "from_demo", "demo-expert", "demo-unshaped")
    statement = "the demo's start alone gives a champion that walks farther (m) than with the frozen expert"
    yield from _beats(runs, f"{on} {statement}", "champion_m", "demo-start", "demo")


def of_terrain(runs: pd.DataFrame, terrain: str) -> Iterator[Claim]:
    on = f"On {terrain} ground,"
    yield from of_evolution(runs, on)
    yield from of_controllers(runs, on)
    yield from of_demo(runs, on)
