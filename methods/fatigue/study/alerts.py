"""How often each preset's alert is on, and how often it flips."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from hwbed.core import bootstrap
from hwbed.core.bootstrap import Estimate
from hwbed.core.claims import Claim, undecided
from hwbed.methods.fatigue.study.point import HUMAN, Point

_FEWEST_FLIPS = 20


def _flips(states: "pd.Series[bool]", rows: "pd.Series[Any]") -> "pd.Series[int]":
    return states.astype(int).groupby(rows).diff().abs().groupby(rows).sum().astype(int)


def alert_rows(point: Point) -> Iterator[dict[str, Any]]:
    """Count flips of three states: the raw index over one threshold, the smoothed index over it, the alert.

    The default alert does not follow the index, so only its own flips are counted.
    """
    for (name, source), probes in point.traces.items():
        preset, texts = point.alerting[name], probes.groupby("row")["alert"]
        over = probes[["index", "smoothed"]] >= preset.thresholds[0]
        yield {
            "preset": name,
            "source": source,
            "texts": texts.ngroups,
            "mean_index": probes["index"].mean(),
            "probes_on_alert": probes["alert"].mean(),
            "texts_with_an_alert": texts.any().mean(),
            "drift_saturated": (probes["drift_penalty"] == 1).mean(),
            "raw_flips": None if preset.follows_loops else _flips(over["index"], probes["row"]).sum(),
            "smoothed_flips": None if preset.follows_loops else _flips(over["smoothed"], probes["row"]).sum(),
            "alert_flips": _flips(probes["alert"], probes["row"]).sum(),
        }


def alert_claims(point: Point) -> Iterator[Claim]:
    for name, constants in point.alerting.items():
        if (probes := point.traces.get((name, HUMAN))) is not None:
            quiet = 1 - probes.groupby("row")["alert"].mean()
            share = Estimate.of(bootstrap.mean(quiet, bootstrap.resamples(quiet.index)))
            statement = f"The {name} alert is off for most probes of held-out human text"
            yield share.above(statement, 0.5, ".1%", len(quiet), over="windows")
        replies = [own for (key, source), own in point.traces.items() if key == name and source != HUMAN]
        if replies and name == "calibrated":  # The published alert is always on, so it has no flips.
            yield _flip_claim(name, constants.thresholds[0], replies)


def _flip_claim(name: str, threshold: float, decodings: list[pd.DataFrame]) -> Claim:
    """A `row` is one question in one repeat, so its replies under all decodings are resampled together."""
    raw = pd.concat([_flips(each["index"] >= threshold, each["row"]) for each in decodings])
    left = pd.concat([_flips(each["alert"], each["row"]) for each in decodings])
    statement = f"Smoothing and hysteresis remove the paper's share of flips ({name} preset)"
    on = f"the alert is on for {pd.concat(decodings)['alert'].mean():.1%} of probes"
    if raw.sum() < _FEWEST_FLIPS:
        return undecided(statement, "above 90.0%", f"{raw.sum()} flips to remove; {on}")
    weights = bootstrap.resamples(raw.index)
    removed = Estimate.of(1 - bootstrap.ratio(weights @ left.to_numpy(), weights @ raw.to_numpy()))
    judged = removed.above(statement, 0.9, ".1%", raw.index.nunique())
    return replace(judged, measured=f"{judged.measured}; {on}")
