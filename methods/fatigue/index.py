"""The Fatigue Index's arithmetic, as the paper's official code has it.

From the last layer's attention A to the start of the prompt, the next token's entropy E, and the drift D
of the top hidden state from that of the prompt's last token, three penalties are clipped to [0, 1]:

    1 − A        (low − E) / low below the entropy band, (E − high) / β above it        D / κ

The index is their weighted sum. The official code takes a malformed signal as zero; here it is an error.
The published alert follows the index. Ours, the default, follows the measure in `loops`.
"""

import json
import math
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hwbed.core.arguments import require_count
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_choice
from hwbed.core.io.documents import read_json
from hwbed.core.io.staging import replace_text
from hwbed.core.settings import FormatVersion, Settings, unknown_key, validate
from hwbed.methods.fatigue.loops import LOOP_OFF, LOOP_ON

SIGNALS = ("attention_mean", "attention_sum", "entropy", "drift")
PENALTIES = ("attention_penalty", "entropy_penalty", "drift_penalty")
_PUBLISHED_ON, _PUBLISHED_OFF = 0.50, 0.40
_MOST_ATTENTION = 1.02  # A row of bfloat16 weights can sum to a little over 1.


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One probe of one row of a batch."""

    row: int
    step: int
    """How many of its own tokens the model had read."""
    token: int
    """The token that it then chose."""
    attention_mean: float
    """The last layer's weight on the start of the prompt: the mean over heads and positions."""
    attention_sum: float
    """The same, summed over the positions."""
    entropy: float
    """In nats, before any temperature, penalty or truncation."""
    drift: float
    looping: float
    """How much the reply's latest tokens repeat its earlier ones, from 0 to 1."""
    attention_penalty: float
    entropy_penalty: float
    drift_penalty: float
    index: float
    smoothed: float
    alert: bool


class _Saved(Settings):
    format_version: FormatVersion
    preset: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The index's constants. The defaults are the published ones, except for the alert."""

    weights: tuple[float, float, float] = (0.40, 0.35, 0.25)
    """Of the attention, entropy and drift penalties. They sum to 1."""
    attention: Literal["mean", "sum"] = "mean"
    """How the weights on the prompt's start are pooled. A mean is at most 1 / their number."""
    prompt_start: int = 64
    """How many of the prompt's first tokens count, padding aside."""
    entropy_band: tuple[float, float] = (3.8, 5.0)
    """The entropies that cost nothing, in nats."""
    entropy_scale: float = 5.0
    """β: this far above the band, the penalty is 1."""
    drift_scale: float = 20.0
    """κ: at this drift, the penalty is 1."""
    probe_every: int = 2
    """Tokens between probes."""
    window: int = 5
    """Probes in the trailing mean of the index."""
    alert_on: float | None = None
    """The smoothed index that turns the alert on. With neither threshold, the alert follows `looping`,
    since no level of the index suits every model. With one, the other is the published 0.50 or 0.40."""
    alert_off: float | None = None

    def __post_init__(self) -> None:
        require_choice("attention pooling", self.attention, ("mean", "sum"))
        for name in ("prompt_start", "probe_every", "window"):
            require_count(name, getattr(self, name))
        for name, length in (("weights", 3), ("entropy_band", 2)):
            given = getattr(self, name)
            if np.shape(given) != (length,) or not all(map(_is_amount, given)):
                raise InputError(f"{name} must be {length} numbers, none negative; got {given!r}.")
            object.__setattr__(self, name, tuple(map(float, given)))  # JSON gives lists.
        if not math.isclose(sum(self.weights), 1):
            raise InputError(f"weights must sum to 1; got {self.weights}.")
        if not 0 < self.entropy_band[0] <= self.entropy_band[1]:
            raise InputError(f"entropy_band needs 0 < low ≤ high; got {self.entropy_band}.")
        for name in ("entropy_scale", "drift_scale"):
            if not (_is_amount(scale := getattr(self, name)) and scale > 0):
                raise InputError(f"{name} must be a number above 0; got {scale!r}.")
        on, off = self.thresholds
        if not (_is_amount(on) and _is_amount(off) and off < on <= 1):
            raise InputError(f"the alert needs 0 ≤ alert_off < alert_on ≤ 1; got {off!r} and {on!r}.")

    @property
    def follows_loops(self) -> bool:
        """Whether the alert follows `looping`, and not the smoothed index."""
        return self.alert_on is None and self.alert_off is None

    @property
    def thresholds(self) -> tuple[float, float]:
        """The levels at which the alert goes on and off: of `looping`, or of the smoothed index."""
        if self.follows_loops:
            return LOOP_ON, LOOP_OFF
        on = _PUBLISHED_ON if self.alert_on is None else self.alert_on
        return on, _PUBLISHED_OFF if self.alert_off is None else self.alert_off

    def save(self, path: str | Path) -> None:
        """Write the constants as JSON."""
        replace_text(Path(path), preset_text(self))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read what `save` or a run of the study wrote."""
        constants = validate(_Saved, read_json(Path(path), lines=False)).preset
        try:
            if unknown := constants.keys() - vars(PUBLISHED):
                raise unknown_key(min(unknown), vars(PUBLISHED))
            if absent := vars(PUBLISHED).keys() - constants:  # A default would pass for a fitted value.
                raise InputError("this is required, and missing.", key=(min(absent),))
            return cls(**constants)
        except InputError as error:
            raise InputError(error.message, where=str(path), key=("preset", *error.key)) from error

    def penalties(self, attention: ArrayLike, entropy: ArrayLike, drift: ArrayLike) -> Floats:
        """Return the three penalties, [..., 3]. `attention` is pooled as this preset says."""
        signals = (
            _signal("attention", attention, _MOST_ATTENTION),
            _signal("entropy", entropy, math.inf),
            _signal("drift", drift, math.inf),
        )
        try:
            a, e, d = np.broadcast_arrays(*signals)
        except ValueError as error:
            raise InputError(f"the signals' shapes differ: {[each.shape for each in signals]}.") from error
        low, high = self.entropy_band
        outside = np.maximum((low - e) / low, (e - high) / self.entropy_scale)
        return np.stack([1 - a, outside, d / self.drift_scale], axis=-1).clip(0, 1)

    def index(self, attention: ArrayLike, entropy: ArrayLike, drift: ArrayLike) -> Floats:
        """Return the weighted sum of the penalties, from 0 to 1."""
        return weighted(self, self.penalties(attention, entropy, drift))

    def score(self, readings: pd.DataFrame) -> pd.DataFrame:
        """Return a monitor's table with this preset's penalties, index and alerts, without the model.

        Each `row` must be in order of its steps. The probes stay those that were taken, whatever this
        preset's `probe_every` and `prompt_start`.
        """
        needed = [f"attention_{self.attention}", "entropy", "drift"]
        if absent := [name for name in ("row", *needed) if name not in readings]:
            raise InputError(f"the readings have no column {', '.join(absent)}.")
        if self.follows_loops and "looping" not in readings:
            raise InputError("the readings have no column looping. Use a preset that has an alert_on.")
        if "step" in readings and (readings.groupby("row")["step"].diff() <= 0).any():
            raise InputError("a row's steps must rise. Give each generation a `row` of its own.")
        parts = self.penalties(*(readings[name] for name in needed))
        index = weighted(self, parts)
        alarms = defaultdict[Any, Alarm](lambda: Alarm(self))
        looping = _signal("looping", readings["looping"], 1) if self.follows_loops else np.zeros(len(index))
        probes = zip(readings["row"], index.tolist(), looping.tolist(), strict=True)
        states = [alarms[row].update(value, loop) for row, value, loop in probes]
        return readings.assign(
            **dict(zip(PENALTIES, parts.T, strict=True)),
            index=index,
            smoothed=np.array([smoothed for smoothed, _ in states], float),
            alert=np.array([alert for _, alert in states], bool),
        )


class Alarm:
    """One row's trailing mean and its alert, which keeps its state between the two thresholds."""

    def __init__(self, preset: Preset) -> None:
        self._preset, self._recent, self._on = preset, deque[float](maxlen=int(preset.window)), False

    def update(self, index: float, looping: float) -> tuple[float, bool]:
        self._recent.append(index)
        mean = math.fsum(self._recent) / len(self._recent)
        level = looping if self._preset.follows_loops else mean
        on, off = self._preset.thresholds
        self._on = bool(level > off if self._on else level >= on)
        return mean, self._on


def weighted(preset: Preset, penalties: Floats) -> Floats:
    index: Floats = np.minimum(penalties @ np.array(preset.weights), 1.0)  # The sum may round to above 1.
    return index


def preset_text(preset: Preset) -> str:
    return json.dumps({"format_version": 1, "preset": vars(preset)}, indent=2, default=lambda n: n.item())


def require_preset(preset: object) -> None:
    if not isinstance(preset, Preset):
        raise InputError(f"expected a Preset, such as PUBLISHED or what calibrate() returns; got {preset!r}.")


def _is_amount(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _signal(name: str, given: ArrayLike, most: float) -> Floats:
    try:
        values = np.asarray(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers ({error}).") from error
    if (wrong := ~(np.isfinite(values) & (values >= 0) & (values <= most))).any():
        allowed = "finite and not negative" if most == math.inf else "between 0 and 1"
        raise InputError(f"{name} must be {allowed}; got {values[wrong][0]}.")
    return values


DEFAULT = Preset()
PUBLISHED = Preset(alert_on=_PUBLISHED_ON, alert_off=_PUBLISHED_OFF)
"""The paper's constants. Its alert follows the smoothed index."""


def fit(signals: pd.DataFrame, base: Preset = PUBLISHED) -> Preset:
    """Return the preset that `calibrate` describes, from the probes of a sound text."""
    low, high = np.percentile(signals["entropy"], [10, 90]).tolist()
    try:
        drift = float(np.percentile(signals["drift"], 95))
        scaled = replace(base, attention="sum", entropy_band=(low, high), drift_scale=drift)
        off, on = np.percentile(scaled.score(signals)["smoothed"], [80, 95]).tolist()
        return replace(scaled, alert_on=on, alert_off=off)
    except InputError as error:
        raise InputError(f"the signals hardly vary on this text, so {error.message}") from error
