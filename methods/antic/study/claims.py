"""The `antic` study's claims, judged from its tables."""

from collections.abc import Iterator, Sequence

import pandas as pd

from hwbed.core.claims import Claim, check, claim, claim_above, claim_between, undecided
from hwbed.methods.antic.study.settings import Arm
from hwbed.methods.shared.experiment.comparison import ratios

_SIMILAR = 1.25  # The paper's low-rank errors are 1.11 and 1.26 times its full ones.


def of_solver(errors: pd.DataFrame) -> Iterator[Claim]:
    for statement, error, limit in errors[["statement", "error", "limit"]].to_numpy():
        yield check(statement, f"an error under {limit:.0e}", f"{error:.1e}", holds=error < limit)


def of_starts(best: pd.DataFrame) -> Claim:
    statement = "A warm start at least halves a cold start's error, at equal steps: cold over warm"
    return claim_above(statement, ratios(best, "error", "cold", "warm", by="start"), 2, ".2f")


def of_sizes(matched: pd.DataFrame) -> Iterator[Claim]:
    for name, rows in matched.groupby("arm", sort=False):
        for rival in sorted(set(rows["codec"]) - {"ANTIC"}):
            statement = f"ANTIC ({name}) is smaller than {rival} at matched error: its bytes over ANTIC's"
            relative = ratios(rows, "bytes", rival, "ANTIC", by="codec")
            yield claim_above(statement, relative.dropna(), 1, ".2f")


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
