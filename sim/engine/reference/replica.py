"""The readable engine: vLLM V1's scheduler as SimPy processes, one object per request.

This is the definition of what the simulator does. The compiled engine must give identical records.
"""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np
import simpy

from hwbed.sim.cost.memory import pages_held
from hwbed.sim.cost.step import keys_held, no_prefill, step_seconds, with_chunk
from hwbed.sim.engine.fleet import Job
from hwbed.sim.engine.policy import HISTORY, NO_GATE, Plan, Server, as_plan, pages_to_admit
from hwbed.sim.engine.records import Step, count_gaps, of_replica, record_step, step_duration_ns
from hwbed.sim.engine.reference.prefix_cache import Blocks, PrefixCache

Process = Generator[simpy.Event, None, None]
# Within a nanosecond, steps end, then clients send, then steps are planned. SimPy's clock counts phases.
SETTLE, SEND, PLAN = _PHASES = range(3)


def now_ns(env: simpy.Environment) -> int:
    return int(env.now) // len(_PHASES)


def moment(env: simpy.Environment, time_ns: int, phase: int) -> simpy.Event:
    return env.timeout(len(_PHASES) * time_ns + phase - env.now)


@dataclass(eq=False)
class Request:
    index: int
    input_tokens: int
    output_tokens: int
    blocks: Blocks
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


class Replica:
    def __init__(self, env: simpy.Environment, job: Job, number: int) -> None:
        self.env, self.limits, self.cost = env, job.limits, job.cost
        self.decide, self.state = job.policy.decide, np.array(job.policy.initial_state, float)
        self.records, self.totals = of_replica(job.records, number), job.records.totals[number]
        self.caches, self.receives = job.prefixes is not None, job.receives
        self.cache = PrefixCache()
        self.waiting: deque[Request] = deque()
        # A client sends its next request on seeing its last one end. By then the next step is planned.
        self.in_transit: list[Request] = []
        self.running: list[Request] = []  # in order of admission
        self.free_pages = job.limits.pages
        self.history = np.zeros((HISTORY, 2), np.int64)
        self.admitted = self.completed = 0
        self.arrival, self.completion = self.env.event(), self.env.event()

    @property
    def now_ns(self) -> int:
        return now_ns(self.env)

    @property
    def load(self) -> int:
        return len(self.in_transit) + len(self.waiting) + len(self.running)

    def server(self, count: int) -> Process:
        """`count` is the requests in the whole run.

        A replica that finishes all of them always records its final step, even in a thinned timeline.
        """
        blocked = False
        while True:
            yield moment(self.env, self.now_ns, PLAN)
            if not self.waiting and not self.running:
                self.receive()
            if not self.waiting and not self.running:
                self.arrival = self.env.event()
                yield self.arrival
                continue
            decoding = sum(request.decoding for request in self.running)
            prefilling = len(self.running) - decoding
            view = Server(len(self.waiting), decoding, prefilling, self.admitted, self.completed, blocked)
            plan = as_plan(self.decide(view, self.limits, self.cost, self.history, self.state))
            batch = self.choose(plan)
            blocked = batch.blocked
            step = self.measure(batch, exclusive=not (plan.decode and plan.prefill))
            self.receive()
            yield moment(self.env, step.end_ns, SETTLE)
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
            start, shared = self.head_start(request)
            tokens = min(request.wanted - start, budget)
            gate = plan.gate if self.running else NO_GATE
            pages = (self.pages_for(request, end) - shared for end in (start + tokens, request.wanted))
            if pages_to_admit(self.limits, gate, *pages) > self.free_pages:
                batch.blocked = True
                return
            self.running.append(self.waiting.popleft())
            self.admitted += 1
            self.skip_to(request, start, shared)
            self.grant(batch, request, tokens)

    def is_received(self, request: Request) -> bool:
        return self.receives and not request.generated

    def head_start(self, request: Request) -> tuple[int, int]:
        """Return the tokens that a waiting request need not compute, and the pages that it would share.

        The last token is always computed, for its logits.
        """
        if self.is_received(request):
            return request.wanted - 1, 0
        hit = self.cache.leading(request.blocks)[: (request.wanted - 1) // self.limits.block_size]
        in_use = sum(key in self.cache.users for key in hit)
        return len(hit) * self.limits.block_size, in_use * self.cost.layers.full

    def skip_to(self, request: Request, start: int, shared: int) -> None:
        request.computed, request.pages = start, shared
        self.totals["reused_tokens"] += start
        if self.records.preemptions[request.index]:
            self.totals["resumed_tokens"] += start
        elif self.caches:
            self.records.cached_tokens[request.index] = start
        if len(self.cache.leading(request.blocks)) > start // self.limits.block_size:
            request.blocks.shared.pop()  # The request computes its own copy of this block.

    def free(self, request: Request) -> None:
        self.free_pages += request.pages - self.cache.release(request.blocks) * self.cost.layers.full

    def pages_for(self, request: Request, tokens: int) -> int:
        return pages_held(self.cost.layers, self.limits.block_size, request.computed + tokens) - request.pages

    def grant(self, batch: Batch, request: Request, tokens: int) -> None:
        pages = self.pages_for(request, tokens)
        request.pages += pages
        self.free_pages -= pages
        if self.caches:
            self.cache.hold(request.blocks, (request.computed + tokens) // self.limits.block_size)
            self.cache.evict_to(self.free_pages // self.cost.layers.full)
        batch.grants[request] = tokens
        batch.tokens += tokens

    def preempt_last(self, batch: Batch) -> Request:
        """Evict the newest request. It keeps its output so far, and computes it again later."""
        victim = self.running.pop()
        self.free(victim)
        self.totals["discarded_tokens"] += victim.computed
        self.records.preemptions[victim.index] += 1
        victim.pages, victim.computed, victim.decoding = 0, 0, False
        self.waiting.appendleft(victim)
        batch.preempted = True
        return victim

    def measure(self, batch: Batch, *, exclusive: bool) -> Step:
        decodes, keys, prefill = 0, 0, no_prefill()
        for request, tokens in batch.grants.items():
            if request.decoding or self.is_received(request):
                decodes += 1
                keys += keys_held(self.cost.layers, request.computed + 1)
            else:
                prefill = with_chunk(prefill, self.cost.layers, request.computed, tokens)
        end_ns = self.now_ns + step_duration_ns(self.now_ns, step_seconds(self.cost, decodes, keys, prefill))
        shared = (self.cache.users.total() - len(self.cache.users)) * self.cost.layers.full
        pages = sum(request.pages for request in self.running) - shared
        waiting, running = len(self.waiting), len(self.running)
        return Step(self.now_ns, end_ns, exclusive, waiting, running, pages, decodes, keys, prefill)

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
            self.free(request)
            self.records.finished_ns[request.index] = now_ns
            self.history[self.completed % HISTORY] = request.input_tokens, request.output_tokens
            self.completed += 1
            if not self.completion.triggered:
                self.completion.succeed()
