"""The readable scheduler: which requests one rank puts in a batch, and what they get out of it.

This is the definition of what the simulator does. The compiled engine must give identical records.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from hwbed.sim.cost.pages import most_pages, pages_held
from hwbed.sim.engine.fleet import Job, Pool
from hwbed.sim.engine.limits import (
    accepted_drafts,
    luck,
    most_decodes,
    output_pages,
    prefill_budget,
    share_after_preemption,
)
from hwbed.sim.engine.policy import HISTORY, NO_GATE, Plan, Server, as_plan, pages_to_admit
from hwbed.sim.engine.records import Record, count_gaps, later_ns
from hwbed.sim.engine.reference.memory import KvMemory
from hwbed.sim.engine.reference.request import Request


@dataclass
class Batch:
    number: int
    decodes: list[tuple[int, int]] = field(default_factory=list)
    """For each request, the tokens computed before and those scheduled now."""
    chunks: list[tuple[int, int]] = field(default_factory=list)
    whole_budget: int = 0
    """What the decodes leave for prompts."""
    budget: int = 0
    most_decodes: int = 0
    exclusive: bool = False
    stopped: bool = False
    """Memory ran out among the running requests."""

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)


class Rank:
    def __init__(
        self, job: Job, pool: Pool, totals: Record, fetch: Callable[[Request, int, float], int]
    ) -> None:
        """`fetch` takes a request and its KV transfer's earliest start and duration, and gives the end."""
        self.pool, self.limits, self.records, self.totals = pool, pool.limits, job.records, totals
        self.decide, self.state = job.policy.decide, np.array(job.policy.initial_state, float)
        self.memory, self.fetch = KvMemory(pool.limits.memory, pool.caches), fetch
        self.incoming: deque[Request] = deque()  # still in the front end
        self.waiting: deque[Request] = deque()
        self.loading: deque[Request] = deque()  # holding pages for KV that is being copied
        self.running: list[Request] = []  # in order of admission; only the last can be partly prefilled
        self.sending: deque[Request] = deque()  # prefilled, and being fetched by another pool
        self.history = np.zeros((HISTORY, 2), np.int64)
        self.admitted = self.completed = self.committed = 0
        self.front_free_ns = self.copy_free_ns = self.send_free_ns = 0
        self.blocked, self.reserve_share = False, pool.limits.reserve.start

    @property
    def load(self) -> int:
        return len(self.incoming) + len(self.waiting) + len(self.loading) + len(self.running)

    def deliver(self, request: Request, now_ns: int) -> None:
        front = self.pool.cost.front
        work_s = front.request_s + request.input_tokens * front.token_s
        self.front_free_ns = later_ns(max(self.front_free_ns, now_ns), work_s)
        request.ready_ns = later_ns(self.front_free_ns, front.latency_s)
        self.incoming.append(request)

    def schedule(self, number: int, now_ns: int, seen_ns: int, after_prefill: bool) -> Batch:
        """Plan batch `number`, among the requests that had reached the engine by `seen_ns`."""
        while self.incoming and self.incoming[0].ready_ns <= seen_ns:
            self.waiting.append(self.incoming.popleft())
        batch, waiting = Batch(number), len(self.waiting) + len(self.loading)
        if not waiting and not self.running:
            return batch
        decoding = sum(request.decoding for request in self.running)
        prefilling = len(self.running) - decoding
        used_pages = self.limits.memory.pages - self.memory.free_pages
        view = Server(
            waiting,
            decoding,
            prefilling,
            self.admitted,
            self.completed,
            self.blocked,
            len(self.loading),
            used_pages,
            after_prefill,
        )
        plan = as_plan(self.decide(view, self.limits, self.pool.cost, self.history, self.state))
        batch.exclusive, self.blocked = not (plan.decode and plan.prefill), False
        batch.most_decodes = most_decodes(self.limits, decoding, batch.exclusive)
        spent = self.continue_decodes(batch) if plan.decode else 0
        batch.budget = batch.whole_budget = prefill_budget(self.limits, spent, self.backlog_tokens())
        if (plan.prefill or not decoding) and not batch.stopped:
            self.continue_prefill(batch)
            if not batch.stopped:
                self.admit(batch, plan, now_ns)
        if not batch:
            self.continue_decodes(batch)
        if not batch and not self.running:
            self.admit(batch, plan, now_ns)
        self.memory.evict()
        return batch

    def backlog_tokens(self) -> int:
        if not self.limits.stage_tokens:
            return 0
        requests = (*self.waiting, *self.loading, *self.running)
        return sum(max(request.prompt - request.computed, 0) for request in requests)

    def is_in_flight(self, request: Request) -> bool:
        return request.batch >= self.committed

    def continue_decodes(self, batch: Batch) -> int:
        """Give each decoding request a token and its drafts. Return what that takes of the budget."""
        speculation, spent = self.limits.speculation, 0
        for request in self.running:  # Preemption shortens this list from its end.
            if not request.decoding or self.is_in_flight(request):
                continue
            tokens = min(1 + speculation.drafts, self.limits.max_num_batched_tokens - spent)
            if tokens <= 0 or len(batch.decodes) == batch.most_decodes:
                break
            if not self.allocate(batch, request, tokens + speculation.lookahead):
                break
            spent += tokens + speculation.budget_tokens
            batch.decodes.append((request.computed, tokens))
            accepted = 0
            if tokens > 1:
                most = min(tokens, request.final - request.computed) - 1
                accepted = min(accepted_drafts(speculation, luck(request.index, request.computed)), most)
                self.totals["drafted_steps"] += 1
                self.totals["accepted_tokens"] += accepted
                self.totals["rejected_tokens"] += tokens - 1 - accepted
            request.computed, request.batch = request.computed + 1 + accepted, batch.number
        if batch.decodes:
            reserve = self.limits.reserve
            self.reserve_share = max(self.reserve_share - reserve.decay, reserve.floor)
        return spent

    def continue_prefill(self, batch: Batch) -> None:
        if self.running and not (request := self.running[-1]).decoding and batch.budget > 0:
            tokens = min(request.prompt - request.computed, batch.budget)
            if self.allocate(batch, request, tokens):
                self.add_chunk(batch, request, tokens)

    def add_chunk(self, batch: Batch, request: Request, tokens: int) -> None:
        is_decode = self.is_received(request)
        (batch.decodes if is_decode else batch.chunks).append((request.computed, tokens))
        batch.budget -= tokens
        request.computed, request.batch = request.computed + tokens, batch.number
        self.memory.publish(request)
        if request.decoding:
            self.memory.store_prompt(request)

    def allocate(self, batch: Batch, request: Request, tokens: int) -> bool:
        """Find the pages by preempting the newest requests. One that is in flight has to be waited for."""
        pages = self.memory.missing(request, tokens)
        while pages > self.memory.free_pages:
            batch.stopped = True
            if self.is_in_flight(self.running[-1]) or self.preempt_last() is request:
                return False
        self.memory.take(request, pages)
        return True

    def preempt_last(self) -> Request:
        """Evict the newest request. It keeps its output so far, and computes it again later."""
        victim = self.running.pop()
        self.memory.release(victim)
        self.totals["discarded_tokens"] += victim.computed
        self.records.preemptions[victim.index] += 1
        victim.prompt, victim.computed = victim.input_tokens + victim.generated, 0
        self.waiting.appendleft(victim)
        if self.limits.reserve.decay:
            generated = sum(each.generated for each in self.running)
            asked = sum(each.output_tokens for each in self.running)
            self.reserve_share = share_after_preemption(
                self.limits.reserve, generated, len(self.running), asked
            )
        return victim

    def is_received(self, request: Request) -> bool:
        return self.pool.receive_page_s > 0 and not request.generated

    def admit(self, batch: Batch, plan: Plan, now_ns: int) -> None:
        """Start requests, first come first served. One whose KV has arrived has its slot and pages."""
        allowed = plan.admit if self.running else max(plan.admit, 1)
        while allowed > 0 and batch.budget > 0:
            arrived = bool(self.loading) and self.loading[0].ready_ns <= now_ns
            has_slot = len(self.running) + len(self.loading) < self.limits.max_num_seqs
            if not arrived and not (self.waiting and has_slot):
                return
            queue = self.loading if arrived else self.waiting
            request = queue[0]
            hit, shared = self.memory.hit(request)
            start = max(hit, request.loaded if arrived else self.stored_elsewhere(request))
            must_load = not arrived and (start > hit or self.is_received(request))
            left = request.prompt - start
            tokens = min(left, batch.budget)
            is_cut = tokens < left <= batch.whole_budget
            if is_cut and not must_load and not self.limits.chunked_prefill:
                return
            pages = pages_held(self.limits.memory, start, start + tokens) - shared
            if must_load:
                pages, shared = most_pages(self.limits.memory, request.prompt), 0
            if not arrived and self.pages_needed(request, plan, pages, shared) > self.memory.free_pages:
                self.blocked = True
                return
            queue.popleft()
            if must_load:
                self.start_loading(request, hit, start, now_ns)
                self.memory.take(request, pages)
                continue
            self.memory.take(request, -request.pages)
            self.memory.share(request, shared)
            self.memory.take(request, pages)
            self.start_running(request, start)
            self.add_chunk(batch, request, tokens)
            allowed -= 1

    def stored_elsewhere(self, request: Request) -> int:
        return request.prompt - 1 if self.is_received(request) else self.memory.cpu_hit(request)

    def pages_needed(self, request: Request, plan: Plan, chunk_pages: int, shared: int) -> int:
        prompt_pages = most_pages(self.limits.memory, request.prompt) - shared
        others = [*self.running, *self.loading]
        needed = pages_to_admit(
            self.limits, plan.gate if self.running else NO_GATE, chunk_pages, prompt_pages
        )
        if not self.limits.reserve.tokens or not others:
            return needed
        later = sum(output_pages(self.limits, max(it.computed, it.prompt), it.final) for it in others)
        own = prompt_pages + output_pages(self.limits, request.prompt, request.final)
        return max(needed, own + int(self.reserve_share * later))

    def start_loading(self, request: Request, hit: int, tokens: int, now_ns: int) -> None:
        """Copies follow each other over the rank's one link."""
        layout, start_ns = self.limits.memory, max(now_ns, self.copy_free_ns)
        if self.is_received(request):
            seconds = pages_held(layout, request.prompt, request.prompt) * self.pool.receive_page_s
            self.copy_free_ns = self.fetch(request, start_ns, seconds)
        else:
            self.totals["loaded_tokens"] += tokens - hit
            self.copy_free_ns = later_ns(start_ns, (tokens - hit) // layout.block_size * layout.load_block_s)
        request.loaded, request.ready_ns = tokens, self.copy_free_ns
        self.loading.append(request)

    def start_running(self, request: Request, start: int) -> None:
        self.running.append(request)
        self.admitted += 1
        request.computed = start
        self.totals["reused_tokens"] += start
        if request.batch >= 0:
            self.totals["resumed_tokens"] += start
        elif self.pool.caches:
            self.records.cached_tokens[request.index] = start

    def commit(self, now_ns: int) -> list[Request]:
        """End the oldest batch in flight. Return the requests that it finishes."""
        finished = []
        for request in self.running:
            if request.batch == self.committed and request.decoding:
                self.emit(request, now_ns)
                if request.computed == request.final:
                    finished.append(request)
        self.committed += 1
        for request in finished:
            self.running.remove(request)
            if self.pool.hands_over:  # The prompt's KV stays until it has been fetched.
                self.memory.take(request, self.memory.missing(request, 0))
            else:
                self.memory.release(request)
            self.history[self.completed % HISTORY] = request.input_tokens, request.output_tokens
            self.completed += 1
            self.totals["completed"] += 1
        return finished

    def emit(self, request: Request, now_ns: int) -> None:
        """The first token is streamed at once, and the others in chunks of at least the stream interval."""
        generated = request.computed - request.input_tokens + 1
        self.totals["emitted_tokens"] += generated - request.generated
        request.generated = generated
        if not request.streamed:
            self.records.first_token_ns[request.index] = now_ns
        elif generated - request.streamed >= self.limits.stream_interval or request.computed == request.final:
            count_gaps(self.records.gap_counts, now_ns - request.streamed_ns, 1)
        else:
            return
        request.streamed, request.streamed_ns = generated, now_ns
