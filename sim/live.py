"""A server that is sent its requests one at a time, so that the sender can react to what it causes."""

from typing import NamedTuple

import numpy as np

from hwbed.core.errors import InputError
from hwbed.sim.deployment import Deployment
from hwbed.sim.engine.fleet import Fleet
from hwbed.sim.engine.policy import Policy
from hwbed.sim.results.run import Run
from hwbed.sim.simulation import engine_of, job_of
from hwbed.sim.traffic.requests import Traffic

_BY_REQUEST = ("sent_ns", "first_token_ns", "finished_ns", "preemptions", "cached_tokens")


class Answer(NamedTuple):
    request: int
    """Its place in the traffic."""
    ttft_s: float
    e2el_s: float


class LiveServer:
    """Serves those of `traffic`'s requests that are sent to it, exactly as `simulate` would serve them alone.

    Time is told by the traffic: a call names a request, and happens at its arrival. Calls come in order.
    """

    def __init__(
        self, deployment: Deployment, traffic: Traffic, policy: Policy, *, backend: str = "numba"
    ) -> None:
        if traffic.arrival_s is None or traffic.conversation is not None:
            raise InputError("a live server needs arrival times, and no conversations.", key=("traffic",))
        job, self._servable, _ = job_of(deployment, traffic, policy, Fleet(), timeline_rows=2)
        if not self._servable.any():
            raise InputError("every request is too long for this server, or empty.", key=("traffic",))
        self._deployment, self._traffic, self._records = deployment, traffic, job.records
        self._arrival_ns = (traffic.arrival_s * 1e9 + 0.5).astype(np.int64)
        self._requests, self._rows = np.flatnonzero(self._servable), np.cumsum(self._servable) - 1
        self._sent, self._unanswered = np.zeros((2, len(self._requests)), np.bool)
        self._completed = job.records.totals["completed"]
        self._oldest = self._next_row = self._now = self._sends = self._answers = 0
        self._engine = engine_of(backend).Stepper(job)

    @property
    def in_flight(self) -> int:
        """Requests that have been sent, and not yet given back by `answers`."""
        return self._sends - self._answers

    @property
    def waiting(self) -> int:
        """Requests that are sent and not running: in the front end, in the queue, or preempted."""
        return self._sends - int(self._completed[0]) - int(self._engine.running())

    def send(self, request: int) -> None:
        row = int(self._rows[request])
        if not self._servable[request]:
            raise InputError(f"request {request} is too long for this server, or empty.")
        if request < self._now or row < self._next_row:
            raise InputError(f"request {request} is in the past. Send each once, in order.")
        self._sent[row] = self._unanswered[row] = True
        self._now, self._next_row, self._sends = request, row + 1, self._sends + 1
        self._engine.send(row, int(self._arrival_ns[request]))

    def answers(self, request: int) -> list[Answer]:
        """Run until this request arrives, and return those that have finished since the last call."""
        self._now = max(self._now, request)
        if self._sends == self._answers:
            return []
        self._engine.run_until(int(self._arrival_ns[self._now]))
        if self._completed[0] == self._answers:
            return []
        records, found = self._records, []
        self._oldest += int(self._unanswered[self._oldest : self._next_row].argmax())
        recent = slice(self._oldest, self._next_row)
        for place in (
            np.logical_and(self._unanswered[recent], records.finished_ns[recent]).nonzero()[0].tolist()
        ):
            row = self._oldest + place
            self._unanswered[row], sent_ns = False, records.sent_ns.item(row)
            ttft_ns, e2el_ns = (
                records.first_token_ns.item(row) - sent_ns,
                records.finished_ns.item(row) - sent_ns,
            )
            found.append(Answer(self._requests.item(row), ttft_ns / 1e9, e2el_ns / 1e9))
        self._answers += len(found)
        return found

    def finish(self) -> Run | None:
        """Serve what is left, and return the run of the requests that were sent, if there were any."""
        if not self._sends:
            return None
        self._engine.drain()
        self._now, sent = len(self._traffic) - 1, self._servable.copy()
        self._next_row, sent[self._servable] = len(self._requests), self._sent
        columns = {name: getattr(self._records, name) for name in _BY_REQUEST}
        own = self._records._replace(
            **{name: each[self._sent] for name, each in columns.items() if len(each)}
        )
        return Run(self._deployment, self._traffic[sent], np.ones(self._sends, np.bool), {}, own, Fleet())
