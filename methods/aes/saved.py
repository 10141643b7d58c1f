"""The stored form of a scheduler. It is apart so that importing the scheduler needs only numpy."""

from typing import Self

from pydantic import model_validator

from hwbed.core.errors import InputError
from hwbed.core.settings import Count, FormatVersion2, NonNegative, Positive, Settings, Whole


class Saved(Settings):
    format_version: FormatVersion2
    """1 holds the paper's rule, with `kappa`. 2 holds the relative rule, with `base`."""
    kappa: Positive | None = None
    base: Positive | None = None
    follows_learner: bool = False
    minimum: Positive | None = None
    maximum: Positive | None = None
    quantile: NonNegative
    smoothing: NonNegative
    window: Count | None = None
    updates: Whole
    at_minimum: Whole
    at_maximum: Whole
    smoothed: NonNegative
    total: NonNegative
    """The sum of `smoothed` over the window, or over all updates."""
    recent: tuple[NonNegative, ...]
    """The window's terms, oldest first."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        needed = ("kappa", "minimum", "maximum") if self.format_version == 1 else ("base", "window")
        if missing := [name for name in needed if getattr(self, name) is None]:
            raise InputError(f"this schedule is damaged: it has no `{missing[0]}`.")
        held = min(self.window or 0, self.updates)
        if len(self.recent) != held or max(self.at_minimum, self.at_maximum) > self.updates:
            raise InputError("this schedule is damaged: its counts disagree with `updates` and `window`.")
        return self
