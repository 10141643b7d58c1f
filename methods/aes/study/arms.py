"""The ways of setting the temperature that the study compares, and the runs that they take."""

from typing import NamedTuple

from hwbed.methods.aes.patterns import PHASES, has_jumps
from hwbed.methods.aes.study.settings import Aes, Learner

FIXED, TUNED, FORGETS, EXPLORES, AUTOMATIC, DEFAULT, PAPER, WINDOWED = ARMS = (
    "fixed",
    "tuned AES",
    "told, forgets",
    "told, explores",
    "automatic",
    "default AES",
    "the paper's AES",
    "windowed AES (ours)",
)
YARDSTICK = "yardsticks"


class Candidate(NamedTuple):
    arm: str
    value: float | None = None
    """A fixed temperature, or κ."""


def control_of(learner: Learner) -> str:
    """The control is told of each jump, and empties its replay buffer. PPO has none, and explores instead."""
    return EXPLORES if learner.name == "ppo" else FORGETS


def candidates(settings: Aes, drift: str, size: float | None) -> list[Candidate]:
    """At the crossover's other sizes, only the headline's two arms run."""
    learner, extra = settings.learner, settings.extra_arms
    made = [Candidate(FIXED, value) for value in learner.fixed_grid]
    made += [Candidate(TUNED, value) for value in learner.kappa_grid]
    if size != settings.task.drift_size:
        return made
    if has_jumps(drift) and control_of(learner) == FORGETS:
        made += [Candidate(FORGETS, value) for value in learner.fixed_grid]
    if has_jumps(drift) and (control_of(learner) == EXPLORES or "explores" in extra):
        made += [Candidate(EXPLORES, value) for value in learner.fixed_grid if value]
    if "automatic" in extra and learner.name != "ppo":  # PPO has no such tuning.
        made.append(Candidate(AUTOMATIC))
    if "default" in extra:
        made.append(Candidate(DEFAULT))
    if "paper" in extra:
        made.append(Candidate(PAPER, 1.0))
    if "windowed" in extra or learner.window:
        made += [Candidate(WINDOWED, value) for value in learner.kappa_grid]
    return made


def follows_a_jump(step: int, rounds: int) -> bool:
    """Whether this step, counted from 0, is the first of a later phase."""
    return step > 0 and PHASES * step // rounds > PHASES * (step - 1) // rounds


def told_factor(learner: Learner, clock: int, rounds: int) -> float:
    """Return what multiplies the temperature of the arm that explores for a while after each jump."""
    phase, within = divmod(PHASES * clock, rounds)
    return learner.told_factor if 0 < phase < PHASES and within < learner.told_share * rounds else 1.0
