"""The `antic` study's claims, judged from its tables."""

from collections.abc import Iterator, Sequence

import pandas as pd

from hwbed.core.claims import (
    Claim,
    check,
    claim,
    claim_above,
    claim_between,
    control_claim,
    headline_claim,
    mean_of,
    undecided,
)
from hwbed.methods.antic.study.settings import Arm
from hwbed.methods.shared.experiment.comparison import ratios

MATTERS = 1 / 3
"""The least share of SZ3's bytes worth saving, for a GPU's time and a format that no other tool reads."""
_SIMILAR = 1.25  # The paper's low-rank errors are 1.11 and 1.26 times its full ones.


def of_solver(errors: pd.DataFrame) -> Iterator[Claim]:
    for statement, error, limit in errors[["statement", "error", "limit"]].to_numpy():
        yield check(statement, f"an error under {limit:.0e}", f"{error:.1e}", holds=error < limit)


def of_starts(best: pd.DataFrame) -> Claim:
    statement = "A warm start at least halves a cold start's error, at equal steps: cold over warm"
    return claim_above(statement, ratios(best, "error", "cold", "warm", by="start"), 2, ".2f")


def best_modes(matched: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Keep each rival's smaller result, of a frame at a time and in blocks, under the rival's own name."""
    named = matched.assign(codec=matched["codec"].str.removesuffix(" in blocks"))
    return named.loc[named.groupby([*keys, "repeat", "codec"], sort=False)["bytes"].idxmin()]


def saved(runs: pd.DataFrame, codec: str, rival: str) -> "pd.Series[float]":
    """Return the share of the rival's bytes that a codec saves, for each seed that has both."""
    return (1 - ratios(runs, "bytes", codec, rival, by="codec")).dropna()


def of_sizes(matched: pd.DataFrame, arms: Sequence[Arm]) -> Iterator[Claim]:
    """The first arm gives the headline. If it failed, no other takes its place."""
    best = best_modes(matched, "arm")
    for index, arm in enumerate(arms):
        runs = best[best["arm"] == arm.name]
        same = "pointwise bound" if arm.target else "L2 error"
        statement = f"ANTIC ({arm.name}) is smaller than SZ3 at the same {same}: the share of bytes saved"
        gains = saved(runs, "ANTIC", "SZ3")
        if not index:
            known = f"SZ3 is smaller than ZFP at that {same}: the share of bytes saved"
            control = control_claim(known, mean_of(saved(runs, "SZ3", "ZFP")), "+.0%")
            yield headline_claim(statement, mean_of(gains), "+.0%", matters=MATTERS, control=control)
            yield control
        elif len(gains):
            yield claim_above(statement, gains, 0, "+.0%")


def of_updates(matched: pd.DataFrame, arms: Sequence[Arm]) -> Iterator[Claim]:
    runs = matched[matched["codec"] == "ANTIC"]
    for arm in (arm for arm in arms if arm.update == "low-rank"):
        full, adapter = (arm.model_copy(update={"update": other}).name for other in ("full", "adapter"))
        if full in set(runs["arm"]):
            statement = f"Updates of rank {arm.rank} are about as accurate as full ones: the errors' ratio"
            relative = ratios(runs, "relative_l2", arm.name, full)
            yield claim_between(statement, f"under {_SIMILAR}", relative, -float("inf"), _SIMILAR, ".2f")
        if adapter in set(runs["arm"]):
            statement = (
                f"At rank {arm.rank}, the paper's successive changes beat the released code's one adapter: "
                "the adapter's error over theirs"
            )
            yield claim_above(statement, ratios(runs, "relative_l2", adapter, arm.name), 1, ".2f")


def of_selections(selections: pd.DataFrame) -> Iterator[Claim]:
    for (flow, selector), rows in selections.groupby(["flow", "selector"], sort=False):
        place = "your data" if flow == "yours" else f"the {flow} flow"
        subject = f"On {place}, the selector ({selector})"
        statement = f"{subject} beats as many evenly spaced frames: the error saved"
        saved = rows["even_relative_l2"] - rows["relative_l2"]
        if not saved.any():
            yield undecided(statement, "above 0", "the two have the same error")
        elif flow == "yours":  # No seed plays a part.
            yield claim(statement, "above 0", f"{saved.mean():+.3%}", holds=saved.mean() > 0)
        else:
            yield claim_above(statement, saved, 0, "+.3%")
