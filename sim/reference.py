"""The readable engine: vLLM V1's scheduler as SimPy processes, one object per request.

This is the definition of what the simulator does. `fast.py` must give identical records.
"""

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

import numpy as np
import simpy

from hwbed.sim.cost import StepCost, keys_held, no_prefill, step_seconds, with_chunk
from hwbed.sim.memory import Limits, pages_held
from hwbed.sim.policy import HISTORY, NO_GATE, Decide, Plan, Server, State, pages_to_admit
from hwbed.sim.records import Records, Requests, Step, count_gaps, record_step, step_duration_ns

Process = Generator[simpy.Event, None, None]


@dataclass(eq=False)
class Request:
    index: int
    input_tokens: int
    output_tokens: int
    generated: int = 0
    computed: int = 0
    pages: int = 0
    decoding: bool = False
    last_token_ns: int = 0

    @property
    def wanted(self) -> int:
        """The tokens to compute before the next output token: 1 when decoding."""
        return self.input_tokens + self.generated - self.computed


@dataclass
class Batch:
    grants: dict[Request, int] = field(default_factory=dict)
    tokens: int = 0
    preempted: bool = False
    blocked: bool = False


class ReferenceEngine:
    def __init__(
        self,
        requests: Requests,
        limits: Limits,
        cost: StepCost,
        decide: Decide,
        state: State,
        records: Records,
    ) -> None:
        self.requests, self.limits, self.cost = requests, limits, cost
        self.decide, self.state = decide, state
        self.records, self.totals = records, records.totals[0]
        self.env = simpy.Environment()
        self.waiting: deque[Request] = deque()
        # A client sends its next request on seeing its last one end. By then the next step is planned.
        self.in_transit: list[Request] = []
        self.running: list[Request] = []  # in order of admission
        self.free_pages = limits.pages
        self.history = np.zeros((HISTORY, 2), np.int64)
        self.admitted = self.completed = 0
        self.arrival, self.completion = self.env.event(), self.env.event()

    @property
    def now_ns(self) -> int:
        return int(self.env.now)

    def run(self) -> Iterator[None]:
        self.env.process(self.clients())
        server = self.env.process(self.server())
        for events in itertools.count(1):
            if server.processed:
                break
            self.env.step()
            if events % 1000 == 0:
                yield
        self.totals["used_pages"] = self.limits.pages - self.free_pages

    def clients(self) -> Process:
        inputs, outputs, arrival_ns, concurrency = (column.tolist() for column in self.requests)
        for index in range(len(inputs)):
            if arrival_ns:
                yield self.env.timeout(arrival_ns[index] - self.now_ns)
            while concurrency and index - self.completed >= concurrency[index]:
                self.completion = self.env.event()
                yield self.completion
            self.records.sent_ns[index] = self.now_ns
            queue = self.in_transit if concurrency else self.waiting
            queue.append(Request(index, inputs[index], outputs[index]))
            if not self.arrival.triggered:
                self.arrival.succeed()

    def server(self) -> Process:
        count, blocked = len(self.requests.input_tokens), False
        while self.completed < count:
            while self.env.peek() == self.env.now:  # Whatever else happens at this instant goes first.
                yield self.env.timeout(0)
            if not self.waiting and not self.running:
                self.receive()
            if not self.waiting and not self.running:
                self.arrival = self.env.event()
                yield self.arrival
                continue
            decoding = sum(request.decoding for request in self.running)
            prefilling = len(self.running) - decoding
            view = Server(len(self.waiting), decoding, prefilling, self.admitted, self.completed, blocked)
            plan = self.decide(view, self.limits, self.cost, self.history, self.state)
            batch = self.choose(plan)
            blocked = batch.blocked
            step = self.measure(batch, exclusive=not (plan.decode and plan.prefill))
            self.receive()
            yield self.env.timeout(step.end_ns - step.start_ns)
            self.settle(batch)
            record_step(self.records.timeline, self.totals, step, self.completed == count)

    def receive(self) -> None:
        self.waiting.extend(self.in_transit)
        self.in_transit.clear()

    def choose(self, plan: Plan) -> Batch:
        batch = Batch()
        idle = not any(request.decoding for request in self.running)
        prefill = plan.prefill or idle
        self.continue_running(batch, decode=plan.decode, prefill=prefill)
        if prefill and not batch.preempted:
            self.admit_waiting(batch, plan)
        if not batch.grants:
            self.continue_running(batch, decode=True, prefill=False)
        return batch

    def continue_running(self, batch: Batch, *, decode: bool, prefill: bool) -> None:
        for request in self.running:  # Preemption shortens this list from its end.
            if not (decode if request.decoding else prefill):
                continue
            tokens = min(request.wanted, self.limits.max_num_batched_tokens - batch.tokens)
            while self.pages_for(request, tokens) > self.free_pages:
                if self.preempt_last(batch) is request:
                    return
            self.grant(batch, request, tokens)

    def admit_waiting(self, batch: Batch, plan: Plan) -> None:
        for _ in range(plan.admit if self.running else max(plan.admit, 1)):
            budget = self.limits.max_num_batched_tokens - batch.tokens
            if not self.waiting or not budget or len(self.running) == self.limits.max_num_seqs:
                return
            request = self.waiting[0]
            tokens = min(request.wanted, budget)
            gate = plan.gate if self.running else NO_GATE
            pages = self.pages_for(request, tokens), self.pages_for(request, request.wanted)
            if pages_to_admit(self.limits, gate, *pages) > self.free_pages:
                batch.blocked = True
                return
            self.running.append(self.waiting.popleft())
            self.admitted += 1
            self.grant(batch, request, tokens)

    def pages_for(self, request: Request, tokens: int) -> int:
        return pages_held(self.cost.layers, self.limits.block_size, request.computed + tokens) - request.pages

    def grant(self, batch: Batch, request: Request, tokens: int) -> None:
        pages = self.pages_for(request, tokens)
        request.pages += pages
        self.free_pages -= pages
        batch.grants[request] = tokens
        batch.tokens += tokens

    def preempt_last(self, batch: Batch) -> Request:
        """Evict the newest request. It keeps its output so far, and computes it again later."""
        victim = self.running.pop()
        self.free_pages += victim.pages
        self.totals["discarded_tokens"] += victim.computed
        self.records.preemptions[victim.index] += 1
        victim.pages, victim.computed, victim.decoding = 0, 0, False
        self.waiting.appendleft(victim)
        batch.preempted = True
        return victim

    def measure(self, batch: Batch, *, exclusive: bool) -> Step:
        decodes, keys, prefill = 0, 0, no_prefill()
        for request, tokens in batch.grants.items():
            if request.decoding:
                decodes += 1
                keys += keys_held(self.cost.layers, request.computed + 1)
            else:
                prefill = with_chunk(prefill, self.cost.layers, request.computed, tokens)
        end_ns = self.now_ns + step_duration_ns(self.now_ns, step_seconds(self.cost, decodes, keys, prefill))
        pages = sum(request.pages for request in self.running)
        return Step(
            self.now_ns,
            end_ns,
            exclusive,
            len(self.waiting),
            len(self.running),
            pages,
            decodes,
            keys,
            prefill,
        )

    def settle(self, batch: Batch) -> None:
        now_ns, emitted = self.now_ns, 0
        for request, tokens in batch.grants.items():
            request.computed += tokens
            if request.wanted == 0:  # a decode, or the last chunk of a prefill
                self.emit(request, now_ns)
                emitted += 1
        self.totals["emitted_tokens"] += emitted
        self.totals["completed"] = self.completed

    def emit(self, request: Request, now_ns: int) -> None:
        if request.generated:
            count_gaps(self.records.gap_counts, now_ns - request.last_token_ns, 1)
        else:
            self.records.first_token_ns[request.index] = now_ns
        request.generated += 1
        request.last_token_ns, request.decoding = now_ns, True
        if request.generated == request.output_tokens:
            self.running.remove(request)
            self.free_pages += request.pages
            self.records.finished_ns[request.index] = now_ns
            self.history[self.completed % HISTORY] = request.input_tokens, request.output_tokens
            self.completed += 1
            if not self.completion.triggered:
                self.completion.succeed()


def serve(
    requests: Requests, limits: Limits, cost: StepCost, decide: Decide, state: State, records: Records
) -> Iterator[None]:
    """Fill `records`, pausing now and then."""
    return ReferenceEngine(requests, limits, cost, decide, state, records).run()
