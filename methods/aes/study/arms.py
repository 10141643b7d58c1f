"""The ways of setting the temperature that the study compares."""

from typing import NamedTuple

from hwbed.methods.aes.study.settings import Learner

FIXED, AUTOMATIC, DEFAULT, TUNED, WINDOWED, PAPER = ARMS = (
    "fixed",
    "automatic",
    "default AES",
    "tuned AES",
    "windowed AES (ours)",
    "the paper's AES",
)
YARDSTICK = "yardsticks"


class Candidate(NamedTuple):
    arm: str
    value: float | None = None
    """A fixed temperature, or κ."""


def candidates(learner: Learner) -> list[Candidate]:
    automatic = [] if learner.name == "ppo" else [Candidate(AUTOMATIC)]  # PPO has no such tuning.
    return [
        *(Candidate(FIXED, value) for value in learner.fixed_grid),
        *automatic,
        Candidate(DEFAULT),
        Candidate(PAPER, 1.0),
        *(Candidate(arm, value) for arm in (TUNED, WINDOWED) for value in learner.kappa_grid),
    ]
