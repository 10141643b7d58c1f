"""How a drift moves over training. The library and the study share this, without Gymnasium."""

import math

PHASES = 5
"""Abrupt drift jumps between this many equal phases, and periodic drift turns once in each."""

PATTERNS = {
    "steady": (0.0, 0.0, 0.0),
    "abrupt": (1.0, 0.0, 0.0),
    "linear": (0.0, 1.0, 0.0),
    "periodic": (0.0, 0.0, 1.0),
    "mixed": (0.5, 0.25, 0.25),
}
"""The weights of the jumps, the ramp and the turning. The linear and mixed forms are reconstructed."""


def has_jumps(pattern: str) -> bool:
    return PATTERNS[pattern][0] != 0


def parts(pattern: str, clock: int, steps: int) -> tuple[float, complex]:
    """Return the jumps plus the ramp, and the turning as a point of the plane."""
    jumps, ramp, turning = PATTERNS[pattern]
    phase, within = divmod(PHASES * clock, steps)
    angle = 2 * math.pi * within / steps
    straight = jumps * (-1 if phase % 2 else 1) + ramp * max(1 - 2 * clock / steps, -1)
    return straight, turning * complex(math.cos(angle), math.sin(angle))
