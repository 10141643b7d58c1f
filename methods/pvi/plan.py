"""What a fit maximises, and with what budget. This file needs no torch."""

import math
from dataclasses import dataclass, replace

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError, require_choice

SCORES = ("log", "crps", "interval", "quadratic")
SIMULATED = ("crps", "interval")
"""The scores that read simulations, and so have the outcome's units."""
FAMILIES = ("diagonal", "full-rank", "flow")
REGULARISERS = ("prior", "posterior")
AUTO = "auto"
ALPHA = 0.1
DRAWS = 100
WORST_SCORE = -1e100
"""In comparisons an impossible row scores this, so that it is a large loss and not NaN."""


def require_score(score: str, draws: int, alpha: float) -> None:
    require_choice("score", score, SCORES)
    require_number("alpha", alpha)
    if alpha >= 1:
        raise InputError(f"alpha is the share outside the interval, so it must be below 1; got {alpha}.")
    least = {"log": 1, "interval": math.ceil(2 / alpha - 1)}.get(score, 2)
    require_count(f"draws for the {score} score", draws, least=least)


@dataclass(frozen=True)
class Plan:
    """The options of `fit`. Ordinary VI has no score: it is the posterior regulariser alone."""

    score: str | None
    family: str
    regulariser: str | None
    weight: float
    alpha: float
    draws: int
    steps: int
    learning_rate: float
    batch_size: int | None
    seed: int

    def __post_init__(self) -> None:
        require_count("draws", self.draws)
        if self.score is not None:
            require_score(self.score, self.draws, self.alpha)
        require_choice("family", self.family, FAMILIES)
        require_number("weight", self.weight, zero=True)
        if self.regulariser is not None:
            require_choice("regulariser", self.regulariser, REGULARISERS)
        elif self.weight:
            raise InputError("a weight needs a regulariser: 'prior' or 'posterior'.")
        require_count("steps", self.steps)
        require_number("learning_rate", self.learning_rate)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)

    def ordinary(self) -> "Plan":
        """Return ordinary VI with this family and budget."""
        return replace(self, score=None, regulariser="posterior", weight=1)
