"""The contract between the engines and a scheduling policy.

Before each step the engine calls `decide(server, limits, cost, history, state)` and follows the
`Plan` that comes back. The function is plain Python that numba can compile, so both engines run
the same code. Its arguments hold counts and the lengths of finished requests, and nothing about
the output length of a request that has yet to finish.

Whatever a policy returns, the engine makes progress: with nothing decoding it prefills at least
one request, and when a plan leaves the step empty it decodes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.sim.cost.step import StepCost
from hwbed.sim.engine.limits import Limits

HISTORY = 512
History = NDArray[np.int64]
"""[HISTORY, 2]: the input and output length of the i-th request to finish, in row i % HISTORY."""

State = NDArray[np.float64]

NO_GATE = -1.0
"""As a plan's gate, it leaves admission to the stack's own rule."""


class Server(NamedTuple):
    """What a policy sees of its replica or data-parallel rank before a step, in counts of requests."""

    waiting: int
    decoding: int
    prefilling: int
    """1 while a prompt is partly computed, otherwise 0."""
    admitted: int
    """Admissions so far, those after a preemption included."""
    completed: int
    blocked: bool
    """Lack of memory, or the plan's gate, stopped admission in the last step."""
    loading: int = 0
    """Those of the waiting that already hold memory, for KV that comes from the CPU or another pool."""
    used_pages: int = 0
    """Of `limits.memory.pages`."""
    after_prefill: bool = False
    """The replica's last step had a prefill, on any of its ranks."""


class Plan(NamedTuple):
    """What a policy asks of the next step."""

    decode: bool
    """Give every decoding request a token."""
    prefill: bool
    """Spend the rest of the budget on prompts, first come first served."""
    admit: int
    """The most waiting requests to start."""
    gate: float
    """Start a request only if its whole prompt fits with this share of KV memory left free.

    `NO_GATE` leaves admission to the stack's own rule.
    """


def as_plan(plan: Plan) -> Plan:
    """Give a user's plan its declared types, so that both engines read it alike."""
    return Plan(
        bool(plan.decode), bool(plan.prefill), int(min(max(plan.admit, 0), 2**31)), min(float(plan.gate), 1.0)
    )


Decide = Callable[[Server, Limits, StepCost, History, State], Plan]


@dataclass(frozen=True)
class Policy:
    """A scheduler: its `decide` function, and the values that each replica's `state` starts with."""

    decide: Decide
    initial_state: tuple[float, ...] = ()


def pages_to_admit(limits: Limits, gate: float, chunk_pages: int, prompt_pages: int) -> int:
    """Return how many pages must be free for a waiting request to start."""
    if gate >= 0:
        return prompt_pages + int(gate * limits.memory.pages)
    return prompt_pages if limits.reserve_full_prompt else chunk_pages
