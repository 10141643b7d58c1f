"""The scheduler. At update t = 1, 2, …:

    x = the 0.9 quantile of the batch's |TD errors|
    m = x at first, and then 0.95 m + 0.05 x
    λ = clip(κ √(mean of m so far), minimum, maximum)            the paper's rule, as in its released code
    λ = base × clip(√(m / mean of the last 1,000 m), ¼, 4)       the relative rule, which is ours

The paper bounds a round's regret by C₁ξ/λ + C₂λ, where ξ is how far the best policy moves. That is least at
λ ∝ √ξ, and x stands in for ξ. But x has the rewards' units, so no one κ suits every task. The relative rule
keeps the square root, and measures m against its own recent level.
"""

import json
import math
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_choice
from hwbed.core.io.staging import replace_text

if TYPE_CHECKING:
    from hwbed.core.io.documents import Document

OFF_POLICY_MAXIMUM = 1.0
PPO_MAXIMUM = 0.1
_PAPER_MINIMUM = 1e-4
_BASE = 0.1
_WINDOW = 1000
_REACH = 4.0
"""The relative rule multiplies or divides its base by at most this."""


def _flat(errors: Any) -> Floats:
    if hasattr(errors, "detach"):  # A torch tensor, on any device and of any precision.
        errors = errors.detach().cpu().double().numpy()
    try:
        return np.asarray(errors, dtype=np.float64).ravel()
    except (TypeError, ValueError) as error:
        raise InputError(f"TD errors must be an array or tensor of numbers: {error}") from error


def _quantile(errors: tuple[Any, ...], share: float) -> float:
    """Interpolate linearly, as `np.quantile` does at several times the cost."""
    batches = [part for each in errors for part in (each if _holds_batches(each) else [each])]
    sizes = np.sort(np.abs(np.concatenate([np.empty(0), *map(_flat, batches)])))
    if not len(sizes):
        raise InputError("there are no TD errors. Give at least one.")
    if not math.isfinite(sizes[-1]):  # NaN sorts last.
        raise InputError(
            f"{np.count_nonzero(~np.isfinite(sizes))} of {len(sizes)} TD errors are NaN or infinite: a "
            "reward is, or the critic has diverged. The schedule is unchanged."
        )
    place = share * (len(sizes) - 1)
    below, above = sizes[math.floor(place)], sizes[math.ceil(place)]
    return float(below + (place % 1) * (above - below))


def _holds_batches(errors: Any) -> bool:
    return isinstance(errors, list | tuple) and any(hasattr(each, "shape") for each in errors[:1])


class Scheduler:
    """Call `update` with each gradient step's TD errors, and use the temperature that it returns.

    By default the rule is relative, and the scale of the rewards does not matter. The temperature is `base`
    while the errors are at their mean over the last `window` updates, 1,000 by default. It rises when they
    jump, and comes back as the mean catches up. `base` is the temperature that you would use with no
    schedule. Without one it is the learner's own (see `follow`), or else 0.1. `minimum` and `maximum` are
    optional limits.

    With `kappa` the rule is the paper's, and `kappa` must suit the rewards' scale. `minimum` is then 1e-4 by
    default, and `maximum` 1, which is also the temperature before the first update. The mean is over the
    whole history, whose response to a change fades as 1/t. Averaging over a `window` instead is ours.
    """

    def __init__(
        self,
        kappa: float | None = None,
        *,
        base: float | None = None,
        minimum: float | None = None,
        maximum: float | None = None,
        quantile: float = 0.9,
        smoothing: float = 0.95,
        window: int | None = None,
    ) -> None:
        for name, value in (("kappa", kappa), ("base", base), ("minimum", minimum), ("maximum", maximum)):
            if value is not None:
                require_number(name, value)
        for name, value in (("quantile", quantile), ("smoothing", smoothing)):
            require_number(name, value, zero=True)
        if kappa and base:
            raise InputError("give kappa for the paper's rule or base for the relative one, and not both.")
        if kappa:
            minimum, maximum = minimum or _PAPER_MINIMUM, maximum or OFF_POLICY_MAXIMUM
        elif window is None:
            window = _WINDOW
        self._minimum, self._maximum = float(minimum or 0), float(maximum or math.inf)
        if self._minimum > self._maximum:
            raise InputError(f"minimum must be at most maximum; got {minimum} and {maximum}.")
        if quantile > 1 or smoothing >= 1:
            given = f"{quantile} and {smoothing}"
            raise InputError(f"quantile must be at most 1, and smoothing below 1; got {given}.")
        if window is not None:
            require_count("window", window)
        self._kappa = float(kappa) if kappa else None
        self._quantile, self._smoothing = float(quantile), float(smoothing)
        self._recent: deque[float] = deque(maxlen=int(window or 0))
        self._updates = self._at_minimum = self._at_maximum = 0
        self._smoothed = self._total = 0.0
        self._base, self._follows = float(base or _BASE), not (kappa or base)
        self.follow(_BASE)

    @classmethod
    def paper(cls, learner: str = "sac") -> Self:
        """Return the paper's schedule for "sac", "soft-q" or "ppo": κ = 1, up to 1, or for PPO up to 0.1."""
        require_choice("learner", learner, ("sac", "soft-q", "ppo"))
        return cls(1.0, maximum=PPO_MAXIMUM if learner == "ppo" else OFF_POLICY_MAXIMUM)

    @property
    def is_relative(self) -> bool:
        """Whether the relative rule sets the temperature. Equal limits leave it nothing to set."""
        return self._kappa is None and self._minimum < self._maximum

    @property
    def follows_learner(self) -> bool:
        """Whether `follow` has any effect: the rule is relative, and was given no `base`."""
        return self._follows and self.is_relative

    @property
    def base(self) -> float:
        """The relative rule's temperature while the errors are at their usual level."""
        return self._base

    def follow(self, base: float) -> None:
        """Take a learner's own temperature as the base. It is kept clear of any limits, so λ can move."""
        if self.follows_learner:
            require_number("the learner's temperature", base)
            room = min(2.0, math.sqrt(self._maximum / self._minimum)) if self._minimum else 2.0
            self._base = min(max(float(base), self._minimum * room), self._maximum / room)

    def _limits(self) -> tuple[float, float]:
        if self._kappa:
            return self._minimum, self._maximum
        ends = self._base / _REACH, self._base * _REACH
        low, high = (min(max(end, self._minimum), self._maximum) for end in ends)
        return low, high

    @property
    def temperature(self) -> float:
        """λ, after the latest update."""
        mean = self._total / (len(self._recent) or self._updates or 1)
        if self._kappa:
            wanted = self._kappa * math.sqrt(mean) if self._updates else self._maximum
        else:
            wanted = self._base * math.sqrt(self._smoothed / mean) if mean else self._base
        low, high = self._limits()
        return min(max(wanted, low), high)

    @property
    def updates(self) -> int:
        """How many times `update` has been called."""
        return self._updates

    @property
    def smoothed_error(self) -> float:
        """m, after the latest update."""
        return self._smoothed

    @property
    def share_at_minimum(self) -> float:
        """The share of updates that ended at the lower limit."""
        return self._at_minimum / max(self._updates, 1)

    @property
    def share_at_maximum(self) -> float:
        """The share of updates that ended at the upper limit. Near 1, the temperature is in effect fixed."""
        return self._at_maximum / max(self._updates, 1)

    def update(self, *errors: Any) -> float:
        """Take a batch's TD errors, as arrays or tensors of any shape. Several critics' are pooled."""
        proxy = _quantile(errors, self._quantile)
        kept = self._smoothing if self._updates else 0.0
        self._smoothed = kept * self._smoothed + (1 - kept) * proxy
        self._updates += 1
        window = self._recent.maxlen
        leaving = self._recent[0] if window and len(self._recent) == window else 0.0
        self._recent.append(self._smoothed)
        self._total += self._smoothed - leaving
        if leaving > self._total:  # The subtraction may have cancelled every digit of what remains.
            self._total = math.fsum(self._recent)
        temperature, (low, high) = self.temperature, self._limits()
        self._at_minimum += temperature == low
        self._at_maximum += temperature == high
        return temperature

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the whole state as plain JSON values, for a checkpoint of your own."""
        rule: dict[str, Any] = {"format_version": 1, "kappa": self._kappa}
        if not self._kappa:
            rule = {"format_version": 2, "base": self._base, "follows_learner": self._follows}
        return rule | {
            "minimum": self._minimum or None,
            "maximum": self._maximum if math.isfinite(self._maximum) else None,
            "quantile": self._quantile,
            "smoothing": self._smoothing,
            "window": self._recent.maxlen or None,
            "updates": self._updates,
            "at_minimum": self._at_minimum,
            "at_maximum": self._at_maximum,
            "smoothed": self._smoothed,
            "total": self._total,
            "recent": list(self._recent),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Return a scheduler that goes on exactly as the one that gave `state` would have."""
        from hwbed.core.io.documents import Document

        return cls._restored(Document(dict(state)))

    def save(self, path: str | Path) -> None:
        """Write `state_dict` as JSON. A failure leaves any earlier file as it was."""
        replace_text(Path(path), json.dumps(self.state_dict()))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote."""
        from hwbed.core.io.documents import read_json

        return cls._restored(read_json(Path(path), lines=False))

    @classmethod
    def _restored(cls, document: "Document") -> Self:
        from hwbed.core.settings import validate
        from hwbed.methods.aes.saved import Saved

        saved = validate(Saved, document)
        settings = {"kappa", "base", "minimum", "maximum", "quantile", "smoothing", "window"}
        with document.blamed():
            made = cls(**saved.model_dump(include=settings))
        made._follows = saved.follows_learner
        made._updates, made._at_minimum, made._at_maximum = saved.updates, saved.at_minimum, saved.at_maximum
        made._smoothed, made._total = saved.smoothed, saved.total
        made._recent.extend(saved.recent)
        return made
