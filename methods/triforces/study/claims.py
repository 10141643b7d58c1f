"""The `triforces` study's checks and claims, judged from its tables. Arms are compared seed by seed."""

from collections.abc import Iterator
from itertools import product

import pandas as pd

from hwbed.core.claims import Claim, all_of, check, claim, claim_above
from hwbed.methods.shared.experiment.comparison import Comparison, compare, ratios
from hwbed.methods.triforces.options import SEARCHES, STREAMS

ERRORS = {"energy": "energy_mae_mev_atom", "force": "force_mae_mev_a"}
PROBE_RIVALS = {
    "counts": "element counts alone",
    "untrained": "an untrained model's",
    "pretrained, no streams": "those of the network pretrained without streams",
}
_WORTHWHILE = 0.3
_PHYSICS = {
    "rotation": "Rotating a structure keeps its energy, and rotates its forces",
    "reflection": "Reflecting it keeps its energy, and reflects its forces",
    "translation": "Shifting it keeps its energy and forces",
    "permutation": "Reordering its atoms keeps its energy, and reorders its forces",
    "net force": "Its forces sum to zero",
    "doubled cell": "A doubled cell has twice the energy, and the same forces",
    "force gradient": "Forces match central differences of the energy",
    "stress gradient": "Stress matches central differences of the energy",
    "cutoff smoothness": "Energy and forces do not jump as a neighbour crosses the cutoff",
}
_WORDS = {
    "baseline": "the baseline",
    "matched": "the parameter-matched baseline",
    "composition": "the composition stream alone",
    "structure": "the structure stream alone",
    "both": "both streams",
    "pretrained": "pretrained streams",
}


def of_physics(runs: pd.DataFrame, *, own_network: bool, raw_counts: bool) -> Iterator[Claim]:
    """What a user's network or raw counts may break is a claim, not a check, so it cannot fail the run."""
    for name, rows in runs.groupby("check", sort=False):
        judge = claim if own_network or (raw_counts and name == "doubled cell") else check
        measured = f"{rows['error'].max():.1e} (the worst of {len(rows)} trained models)"
        expected = f"within {rows['tolerance'].iloc[0]:g}"
        yield judge(_PHYSICS[str(name)], expected, measured, holds=bool(rows["holds"].all()))


def gains(runs: pd.DataFrame, arm: str, rival: str, error: str) -> "pd.Series[float]":
    """Return, for each seed that has both arms, the share of the rival's error that the arm removes."""
    return (1 - ratios(runs, ERRORS[error], arm, rival)).dropna()


def probe_ratios(runs: pd.DataFrame, features: str, rival: str) -> pd.DataFrame:
    """Return one probe's error over another's, with a row for each seed and a column for each target."""
    targets = runs.groupby("target", sort=False)
    return pd.DataFrame({name: ratios(own, "mae", features, rival, by="features") for name, own in targets})


def _compared(runs: pd.DataFrame, place: str, pairs: list[tuple[str, str]]) -> Iterator[Claim]:
    for (arm, rival), error in product(pairs, ERRORS):
        statement = f"{place}, the {error} error is lower with {_WORDS[arm]} than with {_WORDS[rival]}"
        if len(gain := gains(runs, arm, rival, error)):
            yield claim_above(statement, gain, 0, "+.0%")


def of_curves(runs: pd.DataFrame, network: str) -> Iterator[Claim]:
    least, most = runs["structures"].agg(["min", "max"])
    largest = runs[runs["structures"] == most]
    main = largest.query("set == 'test' and network == @network")
    energy, force = (gains(main, "both", "baseline", error) for error in ERRORS)
    if len(energy) and len(force):
        yield all_of(
            f"With {most} structures, both streams cut the baseline's energy error by {_WORTHWHILE:.0%}, and "
            "its force error is no worse",
            claim_above("energy", energy, _WORTHWHILE, "+.0%"),
            claim_above("force", force, 0, "+.0%"),
        )
    pretraining = [("pretrained", "both"), ("pretrained", "baseline")]
    pairs = [("both", "baseline"), ("both", "matched"), *((each, "baseline") for each in STREAMS)]
    yield from _compared(main, f"With {most} structures", pairs + pretraining)
    if least < most:
        few = runs.query("set == 'test' and network == @network and structures == @least")
        yield from _compared(few, f"With {least} structures", [("both", "baseline"), *pretraining])
    for other, rows in largest.query("set == 'test' and network != @network").groupby("network"):
        yield from _compared(rows, f"Around the {other} network", pairs[:2] + pretraining[:1])
    moved = largest.query("set == 'transfer' and network == @network")
    yield from _compared(moved, "On the transfer set", [pairs[0], pretraining[1]])


def of_pretraining(trace: pd.DataFrame, place: str) -> Iterator[Claim]:
    last = trace[trace["step"] == trace["step"].max()]
    measure = "the share of the noise's variance it explains"
    statement = f"Pretraining for the {place} learns to denoise: {measure}"
    yield claim_above(statement, 1 - last["denoise"] / last["noise"], 0, "+.0%")


def of_probes(runs: pd.DataFrame) -> Iterator[Claim]:
    for rival, words in PROBE_RIVALS.items():
        gain = (1 - probe_ratios(runs, "pretrained", rival)).median(axis=1)
        statement = f"Pretrained embeddings probe better than {words}: the median cut over targets"
        yield claim_above(statement, gain, 0, "+.0%")


def of_retrieval(runs: pd.DataFrame) -> Iterator[Claim]:
    pretrained = runs[runs["model"] == "pretrained"]
    for by in SEARCHES:
        score, search = f"{by}_score", f"Retrieval by {by}"
        if runs[score].isna().any():  # All the structures are alike in this.
            continue
        yield claim_above(f"{search} beats chance", pretrained.loc[pretrained["by"] == by, score], 0, ".2f")
        statement = f"{search} is better after pretraining"
        learned = Comparison(statement, score, "pretrained", "untrained", style="+.2f", by="model")
        yield from compare(runs[runs["by"] == by], [learned])
        if by in STREAMS:
            (other,) = set(STREAMS) - {by}
            statement = f"{search} finds a nearer {by} than retrieval by {other} does"
            yield from compare(pretrained, [Comparison(statement, score, by, other, style="+.2f", by="by")])
