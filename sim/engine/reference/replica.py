"""A replica of the readable engine: ranks schedule a batch, the step cost times it, and they commit it."""

import functools
from collections import deque
from collections.abc import Callable, Generator

import numpy as np
import simpy

from hwbed.sim.cost.attention import AttentionCost, Reads, Shape, chunk_reads, keys_read
from hwbed.sim.cost.step import Load, StepCost, busiest, load_of, step_parts, with_attention
from hwbed.sim.engine.fleet import Job, Pool, stage_seconds
from hwbed.sim.engine.limits import ranks_share_phase
from hwbed.sim.engine.records import STEP, Record, count_parts, later_ns, record_step
from hwbed.sim.engine.reference.clock import Sleeper
from hwbed.sim.engine.reference.rank import Batch, Rank
from hwbed.sim.engine.reference.request import Request

Process = Generator[simpy.Event, None, None]


def _reads(cost: AttentionCost, batch: Batch) -> Reads:
    keys = keys_read(cost, np.array([computed + 1.0 for computed, _ in batch.decodes]))
    chunks = [chunk_reads(cost, float(start), float(tokens)) for start, tokens in batch.chunks]
    chunk_keys = [keys for keys, _ in chunks]
    pairs = sum(pairs for _, pairs in chunks)
    return Reads(keys.sum(), np.square(keys).sum(), sum(chunk_keys), pairs, max(chunk_keys, default=0))


def _load(cost: StepCost, batch: Batch) -> Load:
    decode_tokens, lengths = (
        sum(tokens for _, tokens in batch.decodes),
        [tokens for _, tokens in batch.chunks],
    )
    shape = Shape(len(batch.decodes), decode_tokens, len(lengths), sum(lengths), max(lengths, default=0))
    load = load_of(cost, shape, bool(lengths))
    for kind in cost.attention:
        load = with_attention(load, kind, shape, _reads(kind, batch), bool(lengths))
    return load


class Replica:
    def __init__(
        self,
        sleeper: Sleeper,
        job: Job,
        pool: Pool,
        number: int,
        finish: Callable[["Replica", Rank, Request], None],
        fetch: Callable[[Request, int, float], int],
    ) -> None:
        self.sleeper, self.pool, self.number, self.finish = sleeper, pool, number, finish
        self.records, self.totals = job.records, job.records.totals[number]
        self.ranks = [Rank(job, pool, self.totals, fetch) for _ in range(pool.limits.ranks)]
        self.flights: deque[Record] = deque()
        self.stage_free_ns = [0] * pool.limits.stages
        self.planned = self.planned_ns = self.next_rank = 0
        self.woke_ns, self.after_prefill = -1, False

    @property
    def load(self) -> int:
        return sum(rank.load for rank in self.ranks)

    def wake_ns(self) -> int | None:
        """A replica acts when a batch ends. With room for another, also when a request or KV arrives."""
        times = [int(self.flights[0]["end_ns"])] if self.flights else []
        if len(self.flights) < len(self.stage_free_ns):
            queues = (queue for it in self.ranks for queue in (it.incoming, it.loading, it.sending) if queue)
            times += [queue[0].ready_ns for queue in queues if queue[0].ready_ns > self.woke_ns]
        return min(times, default=None)

    def server(self) -> Process:
        while True:
            while not self.sleeper.is_due(wake_ns := self.wake_ns()):
                yield self.sleeper.sleep(wake_ns)
            self.woke_ns = now_ns = self.sleeper.now_ns
            for rank in self.ranks:
                while rank.sending and rank.sending[0].ready_ns <= now_ns:
                    rank.memory.release(rank.sending.popleft())
            seen_ns = now_ns
            if self.flights and self.flights[0]["end_ns"] == now_ns:
                self.commit(now_ns)
                if self.pool.limits.async_scheduling and any(it.running for it in self.ranks):
                    seen_ns = self.planned_ns  # This batch was planned as the last one began.
            while len(self.flights) < len(self.stage_free_ns):
                may_idle = ranks_share_phase(self.pool.limits)
                batches = self.schedule(now_ns, seen_ns, may_idle=may_idle)
                if may_idle and not any(batches):
                    batches = self.schedule(now_ns, seen_ns, may_idle=False)
                if any(batches):
                    self.launch(batches, now_ns)
                elif seen_ns == now_ns:
                    break
                seen_ns = now_ns

    def schedule(self, now_ns: int, seen_ns: int, *, may_idle: bool) -> list[Batch]:
        return [it.schedule(self.planned, now_ns, seen_ns, self.after_prefill, may_idle) for it in self.ranks]

    def launch(self, batches: list[Batch], now_ns: int) -> None:
        """Time a batch. The ranks step together, and each stage of a pipeline takes one batch at a time."""
        limits, cost = self.pool.limits, self.pool.cost
        self.after_prefill = has_prefill = any(batch.chunks for batch in batches)
        parts = step_parts(cost, functools.reduce(busiest, (_load(cost, it) for it in batches)), has_prefill)
        count_parts(self.records.part_seconds, parts, has_prefill)
        step, end_ns = self.describe(batches), now_ns
        step["start_ns"] = max(now_ns, self.stage_free_ns[0])
        for stage, free_ns in enumerate(self.stage_free_ns):
            end_ns = later_ns(max(end_ns, free_ns), stage_seconds(limits, cost, parts, stage))
            self.stage_free_ns[stage] = end_ns
        step["end_ns"] = end_ns
        self.flights.append(step)
        self.planned, self.planned_ns = self.planned + 1, now_ns

    def describe(self, batches: list[Batch]) -> Record:
        step = np.zeros(1, STEP)[0]
        step["exclusive"] = any(batch.exclusive for batch in batches)
        for rank, batch in zip(self.ranks, batches, strict=True):
            step["waiting"] += len(rank.waiting) + len(rank.loading)
            step["running"] += len(rank.running)
            step["used_pages"] += rank.memory.layout.pages - rank.memory.free_pages
            step["decodes"] += len(batch.decodes)
            step["decode_tokens"] += sum(tokens for _, tokens in batch.decodes)
            step["contexts"] += sum(computed + 1 for computed, _ in batch.decodes)
            step["chunks"] += len(batch.chunks)
            step["prefill_tokens"] += sum(tokens for _, tokens in batch.chunks)
            step["prefill_keys"] += sum(map(sum, batch.chunks))
        return step

    def commit(self, now_ns: int) -> None:
        for rank in self.ranks:
            for request in rank.commit(now_ns):
                self.finish(self, rank, request)
        is_last = self.totals["completed"] == len(self.records.finished_ns)
        record_step(self.records.timeline[self.number], self.totals, self.flights.popleft(), is_last)
