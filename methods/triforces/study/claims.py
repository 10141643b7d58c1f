"""The `triforces` study's checks and claims, judged from its tables. Arms are compared seed by seed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import pandas as pd

from hwbed.core.claims import Claim, all_of, check, claim, claim_above, headline_claim, mean_of, undecided
from hwbed.methods.shared.experiment.comparison import Comparison, compare, ratios
from hwbed.methods.triforces.options import SEARCHES, STREAMS
from hwbed.methods.triforces.study.settings import WEAK

ERRORS = {"energy": "energy_mae_mev_atom", "force": "force_mae_mev_a"}
PROBE_RIVALS = {
    "counts": "element counts alone",
    "untrained": "an untrained model's",
    "pretrained, no streams": "those of the network pretrained without streams",
}
MATTERS = 0.2
"""The least cut in the error that repays the streams' slower steps. The paper's cuts are 57% to 82%."""
_PAIRS = [
    ("both", "matched"),
    ("both", "baseline"),
    *((each, "baseline") for each in STREAMS),
    ("pretrained", "both"),
    ("pretrained", "matched"),
]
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


def _lower(place: str, arm: str, rival: str, error: str) -> str:
    return f"{place}, the {error} error is lower with {_WORDS[arm]} than with {_WORDS[rival]}"


def _control(tests: pd.DataFrame, network: str, error: str) -> Claim:
    """Two known effects: one has the headline's measure, and one its arms. Each that ran must show."""
    most, parts = tests["structures"].max(), []
    matched = tests[(tests["network"] == network) & (tests["arm"] == "matched")]
    named = matched.assign(arm=matched["structures"].map({most: "all", most // 2: "half"})).dropna(
        subset="arm"
    )
    if len(gain := gains(named, "all", "half", error)):
        parts.append(claim_above(f"twice the structures cut the {error} error", gain, 0, "+.0%"))
    weak = tests[(tests["network"] == WEAK) & (tests["structures"] == most)]
    if network != WEAK and len(gain := gains(weak, "both", "matched", "force")):
        parts.append(claim_above("both streams cut a weak network's force error", gain, 0, "+.0%"))
    if not parts:
        return replace(undecided("The run detects a known gain", "above 0", "none ran"), role="control")
    return replace(
        all_of(", and ".join(each.statement for each in parts).capitalize(), *parts), role="control"
    )


def of_curves(runs: pd.DataFrame, network: str, most: int) -> Iterator[Claim]:
    """The headline is on energies, or on forces if there are none. Each other pair that ran is a detail."""
    tests, place = runs[runs["set"] == "test"], f"With {most:,} structures"
    largest = tests[tests["structures"] == most]
    main = largest[largest["network"] == network]
    first = next((error for error in ERRORS if len(gains(main, *_PAIRS[0], error))), None)
    if first:
        control, gain = _control(tests, network, first), mean_of(gains(main, *_PAIRS[0], first))
        yield headline_claim(_lower(place, *_PAIRS[0], first), gain, "+.0%", matters=MATTERS, control=control)
        yield control
    for (around, rows), pair, error in product(largest.groupby("network", sort=False), _PAIRS, ERRORS):
        is_main = around == network
        is_judged = pair == _PAIRS[0] and (error == first if is_main else (around, error) == (WEAK, "force"))
        if len(cuts := gains(rows, *pair, error)) and not (first and is_judged):
            where = place if is_main else f"Around the {around} network"
            yield claim_above(_lower(where, *pair, error), cuts, 0, "+.0%")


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
