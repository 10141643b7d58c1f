"""The `etf-lora` study's claims, and the tables that they rest on."""

from collections.abc import Iterator
from typing import Literal

import pandas as pd

from hwbed.core.claims import Claim, check, claim_above
from hwbed.methods.etf_lora.study.settings import ARMS, UNTRAINED
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide

CONTROL = "less-training"
# The first of each pair is claimed to beat the second.
_EQUAL_NORMS = (("frame", "default"), ("frame", "gaussian"), ("frame-unit", "gaussian-unit"))
_OTHER_NORMS = (("frame-unit", "default"), ("frame", "pissa"), ("frame", "lora-ga"))
_MEASURES: dict[str, tuple[str, Literal["higher", "lower"], str]] = {
    "held_out_loss": ("held-out loss, in nats", "lower", "+.4f"),
    "accuracy": ("accuracy", "higher", "+.1%"),
}


def at_best_rates(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each arm's runs at the rate of lowest mean tuning loss, of those at which none diverged."""
    sound = runs[~runs.groupby(["arm", "learning_rate"])["diverged"].transform("any").astype(bool)]
    if sound.empty or "tuning_loss" not in sound:
        return sound
    means = sound.groupby(["arm", "learning_rate"])["tuning_loss"].mean()
    best = means.groupby("arm").idxmin()
    return sound[pd.MultiIndex.from_frame(sound[["arm", "learning_rate"]]).isin(list(best))]


def _beats(arm: str, rival: str, measure: str = "held_out_loss") -> Comparison:
    words, better, style = _MEASURES[measure]
    statement = f"{ARMS[arm].words} beats {ARMS[rival].words} in {words}"
    return Comparison(statement[0].upper() + statement[1:], measure, arm, rival, better, style)


def main_pair(best: pd.DataFrame) -> tuple[str, str] | None:
    """Return the headline's arms: the first frame that ran beside a random start of its own norm."""
    return next((pair for pair in _EQUAL_NORMS if len(_beats(*pair).leads(best))), None)


def training_claims(best: pd.DataFrame, *, tuned: bool, matters: float) -> Iterator[Claim]:
    """A larger norm acts like a larger learning rate, so arms of different norms need their rates `tuned`."""
    if main := main_pair(best):
        yield from decide(best, _beats(*main), _beats("default", CONTROL), matters=matters)
        yield from compare(best, [_beats(*main, "accuracy")])
    others = [pair for pair in (*_EQUAL_NORMS, *(_OTHER_NORMS if tuned else ())) if pair != main]
    yield from compare(best, [_beats(*pair) for pair in others])


def same_start(runs: pd.DataFrame, dtype: str) -> Iterator[Claim]:
    """The untrained model takes no shortcut on this batch, so this also tests the reuse of frozen layers."""
    untrained = runs[runs["arm"] == UNTRAINED].set_index("repeat")["first_loss"]
    trained = runs[runs["arm"] != UNTRAINED]
    gaps = (trained["first_loss"] - trained["repeat"].map(untrained)).dropna().abs()
    if len(gaps):
        most = 1e-3 if dtype == "float32" else 0.1  # PiSSA and LoRA-GA round the weights that they split.
        statement = "No arm, and no reuse of the layers below `top_layers`, changes the loss before training"
        yield check(statement, f"within {most:g}", f"within {gaps.max():.1g}", holds=gaps.max() <= most)


def capture_table(draws: pd.DataFrame) -> pd.DataFrame:
    """Return capture by kind, as a multiple of rank/width: its mean, and its spread and worst in a layer."""
    ratios = (draws["capture"] / draws["even_share"]).groupby([draws["kind"], draws["layer"]], sort=False)
    layers = pd.DataFrame({"mean": ratios.mean(), "deviation": ratios.std(), "worst": ratios.min()})
    table = layers.groupby("kind", sort=False).mean()
    shares = draws.groupby("kind")[["capture", "even_share", "best"]].mean()
    return table.add_suffix("_over_even").join(shares).reset_index()


def capture_claims(draws: pd.DataFrame) -> Iterator[Claim]:
    frame, gaussian = (draws[draws["kind"] == kind] for kind in ("frame", "gaussian"))
    if (draws["even_share"] < 1).all():  # At full rank, anything captures everything.
        differences = (frame["capture"].to_numpy() - gaussian["capture"].to_numpy()) / frame["even_share"]
        statement = "A frame captures more of a real gradient than a Gaussian does, on average"
        yield claim_above(statement, differences, 0, over="draws")
