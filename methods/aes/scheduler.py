"""The scheduler, as in the paper's released code. At gradient update t = 1, 2, …:

    x = the 0.9 quantile of the batch's |TD errors|
    m = x at first, and then 0.95 m + 0.05 x
    λ = clip(κ √(mean of m so far), minimum, maximum)

The paper bounds a round's regret by C₁ξ/λ + C₂λ, where ξ is how far the best policy moves. That is least at
λ ∝ √ξ, and x stands in for ξ.
"""

import json
import math
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError
from hwbed.core.staging import replace_text

if TYPE_CHECKING:
    from hwbed.core.documents import Document

OFF_POLICY_MAXIMUM = 1.0
PPO_MAXIMUM = 0.1


def _flat(errors: Any) -> NDArray[np.float64]:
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

    The defaults are the paper's for off-policy learners. For PPO it has `maximum=0.1`. Before the first
    update the temperature is `maximum`. TD errors have the rewards' units, so `kappa` must suit their scale.

    `window` is ours: it averages m over that many updates, and not over the whole history, whose response to
    a change fades as 1/t.
    """

    def __init__(
        self,
        kappa: float = 1.0,
        *,
        minimum: float = 1e-4,
        maximum: float = OFF_POLICY_MAXIMUM,
        quantile: float = 0.9,
        smoothing: float = 0.95,
        window: int | None = None,
    ) -> None:
        for name, value in (("kappa", kappa), ("minimum", minimum), ("maximum", maximum)):
            require_number(name, value)
        for name, value in (("quantile", quantile), ("smoothing", smoothing)):
            require_number(name, value, zero=True)
        if minimum > maximum:
            raise InputError(f"minimum must be at most maximum; got {minimum} and {maximum}.")
        if quantile > 1 or smoothing >= 1:
            raise InputError(
                f"quantile must be at most 1, and smoothing below 1; got {quantile} and {smoothing}."
            )
        if window is not None:
            require_count("window", window)
        self._kappa, self._minimum, self._maximum = float(kappa), float(minimum), float(maximum)
        self._quantile, self._smoothing = float(quantile), float(smoothing)
        self._recent: deque[float] = deque(maxlen=int(window or 0))
        self._updates = self._at_minimum = self._at_maximum = 0
        self._smoothed = self._total = 0.0

    @property
    def temperature(self) -> float:
        """λ, after the latest update."""
        if not self._updates:
            return self._maximum
        mean = self._total / (len(self._recent) or self._updates)
        return min(max(self._kappa * math.sqrt(mean), self._minimum), self._maximum)

    @property
    def updates(self) -> int:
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
        temperature = self.temperature
        self._at_minimum += temperature == self._minimum
        self._at_maximum += temperature == self._maximum
        return temperature

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the whole state as plain JSON values, for a checkpoint of your own."""
        return {
            "format_version": 1,
            "kappa": self._kappa,
            "minimum": self._minimum,
            "maximum": self._maximum,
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
        from hwbed.core.documents import Document

        return cls._restored(Document(dict(state)))

    def save(self, path: str | Path) -> None:
        """Write `state_dict` as JSON. A failure leaves any earlier file as it was."""
        replace_text(Path(path), json.dumps(self.state_dict()))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        from hwbed.core.documents import read_json

        return cls._restored(read_json(Path(path), lines=False))

    @classmethod
    def _restored(cls, document: "Document") -> Self:
        from hwbed.core.settings import validate
        from hwbed.methods.aes.saved import Saved

        saved = validate(Saved, document)
        with document.blamed():
            made = cls(
                **saved.model_dump(include={"kappa", "minimum", "maximum", "quantile", "smoothing", "window"})
            )
        made._updates, made._at_minimum, made._at_maximum = saved.updates, saved.at_minimum, saved.at_maximum
        made._smoothed, made._total = saved.smoothed, saved.total
        made._recent.extend(saved.recent)
        return made
