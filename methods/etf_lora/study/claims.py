"""The `etf-lora` study's claims, and the tables that they rest on."""

from collections.abc import Iterator
from itertools import product
from typing import Literal

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, check, claim, claim_above, undecided
from hwbed.methods.etf_lora.study.settings import ARMS
from hwbed.methods.shared.experiment.comparison import Comparison, compare

# The first of each pair is claimed to beat the second. The last is the control: scale with no frame.
PAIRS = (
    ("frame", "default"),
    ("frame", "gaussian"),
    ("frame-unit", "default"),
    ("frame-unit", "gaussian-unit"),
    *((frame, rival) for rival in ("pissa", "lora-ga") for frame in ("frame", "frame-unit")),
    ("gaussian-unit", "default"),
)
_MEASURES: tuple[tuple[str, str, Literal["higher", "lower"], str], ...] = (
    ("held_out_loss", "held-out loss, in nats", "lower", "+.4f"),
    ("accuracy", "accuracy", "higher", "+.1%"),
)


def at_best_rates(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each arm's runs at the rate of lowest mean tuning loss, of those at which none diverged."""
    sound = runs[~runs.groupby(["arm", "learning_rate"])["diverged"].transform("any").astype(bool)]
    if sound.empty or "tuning_loss" not in sound:
        return sound
    means = sound.groupby(["arm", "learning_rate"])["tuning_loss"].mean()
    best = means.groupby("arm").idxmin()
    return sound[pd.MultiIndex.from_frame(sound[["arm", "learning_rate"]]).isin(list(best))]


def training_claims(best: pd.DataFrame, *, tuned: bool = True) -> Iterator[Claim]:
    """A larger norm acts like a larger learning rate, so arms of different norms need their rates `tuned`."""
    for (measure, words, better, style), (arm, rival) in product(_MEASURES, PAIRS):
        statement = f"{ARMS[arm].words} beats {ARMS[rival].words} in {words}"
        comparison = Comparison(statement[0].upper() + statement[1:], measure, arm, rival, better, style)
        for judged in compare(best, [comparison]):
            if tuned or ARMS[arm].has_scale_of(ARMS[rival]):
                yield judged
            else:
                why = f"{judged.measured}, but their norms differ and they share one learning rate"
                yield undecided(judged.statement, judged.expected, why)


def same_start(curves: pd.DataFrame, dtype: str) -> Iterator[Claim]:
    first = curves.loc[curves["step"] == 1, "against_untrained"].dropna().abs()
    if len(first):
        most = 1e-3 if dtype == "float32" else 0.1  # PiSSA and LoRA-GA round the weights that they split.
        statement = "No arm changes the model's loss before training"
        yield check(statement, f"within {most:g}", f"within {first.max():.1g}", holds=first.max() <= most)


def capture_table(draws: pd.DataFrame) -> pd.DataFrame:
    """Return capture by kind, as a multiple of rank/width: its mean, and its spread and worst in a layer."""
    ratios = (draws["capture"] / draws["even_share"]).groupby([draws["kind"], draws["layer"]], sort=False)
    layers = pd.DataFrame({"mean": ratios.mean(), "deviation": ratios.std(), "worst": ratios.min()})
    table = layers.groupby("kind", sort=False).mean()
    shares = draws.groupby("kind")[["capture", "even_share", "best"]].mean()
    return table.add_suffix("_over_even").join(shares).reset_index()


def capture_claims(draws: pd.DataFrame, sizes: pd.DataFrame) -> Iterator[Claim]:
    frame, gaussian = (draws[draws["kind"] == kind] for kind in ("frame", "gaussian"))
    if (draws["even_share"] == 1).any():  # At full rank, anything captures everything.
        return
    differences = (frame["capture"].to_numpy() - gaussian["capture"].to_numpy()) / frame["even_share"]
    statement = "A frame captures more of a real gradient than a Gaussian does, on average"
    yield claim_above(statement, differences, 0, over="draws")
    spreads = [each.groupby("layer")["capture"].std() for each in (frame, gaussian)]
    statement = "A frame's capture of a real gradient has a lower deviation between draws than a Gaussian's"
    yield claim_above(statement, 1 - spreads[0] / spreads[1], 0, over="layers")
    weakest = sizes[sizes["in_model"]].groupby("kind")["weakest_input"].min()
    yield claim(
        "By construction, a frame captures more than a Gaussian of a gradient on the single worst input",
        "more, as a multiple of rank/width",
        f"{weakest['frame']:.2f} against {weakest['gaussian']:.2f}",
        holds=weakest["frame"] > weakest["gaussian"],
    )


def running_means(curves: pd.DataFrame) -> pd.Series:
    """Return the mean of ‖GP‖² over each run's steps so far: what the paper bounds by a multiple of 1/T."""
    return curves.groupby(["arm", "repeat"])["projected_square"].cumsum() / curves["step"]


def gradient_slopes(curves: pd.DataFrame) -> pd.Series:
    """Return each arm's slope of that mean against T, on logarithmic axes."""
    means = running_means(curves).groupby([curves["arm"], curves["step"]]).mean().rename("mean").reset_index()
    lines = {arm: own for arm, own in means[means["mean"] > 0].groupby("arm") if len(own) > 1}
    slopes = {arm: np.polyfit(np.log(own["step"]), np.log(own["mean"]), 1)[0] for arm, own in lines.items()}
    return pd.Series(slopes, dtype=float)
