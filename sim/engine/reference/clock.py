"""Time in the readable engine."""

import simpy


class Sleeper:
    """A process that sleeps until a time, which others may bring forward.

    Within a nanosecond the replicas act in order, and then the clients. So SimPy's clock counts turns.
    """

    def __init__(self, env: simpy.Environment, turn: int, turns: int) -> None:
        self.env, self._turn, self._turns = env, turn, turns
        self._change = env.event()

    @property
    def now_ns(self) -> int:
        return int(self.env.now) // self._turns

    def is_due(self, time_ns: int | None) -> bool:
        return time_ns is not None and self.env.now == self._turns * time_ns + self._turn

    def sleep(self, until_ns: int | None) -> simpy.Event:
        self._change = self.env.event()
        if until_ns is None:
            return self._change
        return self._change | self.env.timeout(self._turns * until_ns + self._turn - self.env.now)

    def notify(self) -> None:
        if not self._change.triggered:
            self._change.succeed()
