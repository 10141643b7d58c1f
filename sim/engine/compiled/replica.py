"""A replica in the default engine: the reference's semantics, compiled, at a constant cost per step.

Decoding requests all advance together, so no step visits them one by one:

- `tick` counts decode steps. A decoding request has computed `tick - origin` tokens.
- The tick at which a request finishes, or outgrows the sliding window, is known when it starts decoding.
  The request is filed under that tick in a ring buffer.
- A request needs new pages once every `block_size` ticks, so `growth` holds the pages due at each residue.

Admission is first come first served and preemption takes the newest, so running requests form a
list with any unfinished prefill at its end, and preempted ones a stack ahead of the queue. Together
they never outnumber the slots. Each keeps its slot until it finishes, so working memory does not grow
with the traffic.

In every function, `e` is a replica's `EngineState` and `s` is its counters.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.sim.cost.kernels import Prefill
from hwbed.sim.cost.memory import Limits, pages_held
from hwbed.sim.cost.step import Layers, StepCost, keys_held, no_prefill, step_seconds, with_chunk
from hwbed.sim.engine.compiled.prefix_cache import Cache, evict_to, find, hold, publish, release
from hwbed.sim.engine.fleet import Job
from hwbed.sim.engine.policy import HISTORY, NO_GATE, Decide, History, Plan, Server, State, pages_to_admit
from hwbed.sim.engine.records import (
    Record,
    Records,
    Requests,
    Step,
    count_gaps,
    int64_fields,
    record_step,
    step_duration_ns,
)

Slots = NDArray[np.int64]
_NONE = -1
FAILED = -(2**62)
"""A plan's `admit` when the policy raised an error, which numba would otherwise print and ignore."""
_COUNTERS = int64_fields(
    "now_ns",
    "tick",
    "sent",  # in a closed loop
    "arrived",
    "next_new",  # the first request never admitted
    "last_new",  # the last request routed here
    "started",  # requests admitted at least once
    "completed_before",  # requests that had completed before the latest step
    "joined",  # requests that start in this step with received KV, and so cost a decode
    "joined_keys",
    "admissions",
    "preempted_count",  # entries in `EngineState.preempted`
    "free_slot_count",  # entries in `EngineState.free_slots`
    "newest",  # the slot admitted last of those running
    "decoding",
    "prefilling",
    "chunk",  # the tokens granted to the newest prefill in this step
    "young",  # decoding requests still inside the sliding window
    "keys",  # held by decoding requests
    "fresh",  # requests that began decoding after the last decode step
    "decoded_ns",  # when the last decode step ended
    "free_pages",
    "blocked",
)


_SLOT = int64_fields(
    "request",
    "prompt",  # the tokens to prefill: the input, and any output from before a preemption
    "final",  # the tokens computed by the last output token, which itself takes no KV
    "origin",  # while decoding, `tick` less the tokens computed; while prefilling, the tokens computed
    "last_token_ns",  # as of the latest prefill or preemption; 0 before the first token
    "next_due",  # the next slot under the same tick of `due`
    "older",
    "newer",
)


class EngineState(NamedTuple):
    requests: Requests
    limits: Limits
    layers: Layers
    receives: bool
    records: Records
    cache: Cache
    following: NDArray[np.int64]
    """For each request, the next one routed to the same replica. Empty where there is only one."""
    counters: NDArray[np.void]
    history: History
    slots: NDArray[np.void]
    """The last slot is spare, and takes the writes to `_NONE` at the ends of the list."""
    # Stacks of slots:
    free_slots: Slots
    preempted: Slots
    prefilling: Slots
    fresh: Slots
    # Ring buffers, indexed by tick:
    due: Slots
    outgrow: NDArray[np.int64]
    growth: NDArray[np.int64]


def _pages(e: EngineState, tokens: int) -> int:
    return pages_held(e.layers, e.limits.block_size, tokens)


def _count_decoder(e: EngineState, s: Record, slot: Record, sign: int) -> None:
    """Add a request to the sums over decoding requests, or with sign -1 take it out."""
    computed = s["tick"] - slot["origin"]
    young = computed < e.layers.window
    s["decoding"] += sign
    s["young"] += sign * young
    s["keys"] += sign * keys_held(e.layers, computed)
    e.growth[slot["origin"] & (len(e.growth) - 1)] += sign * (e.layers.full + e.layers.sliding * young)
    if young and e.layers.window <= slot["final"]:
        e.outgrow[(slot["origin"] + e.layers.window) & (len(e.due) - 1)] += sign


def _stop_running(e: EngineState, s: Record, slot: Record, computed: int) -> None:
    e.slots[slot["older"]]["newer"] = slot["newer"]
    e.slots[slot["newer"]]["older"] = slot["older"]
    if slot["newer"] == _NONE:
        s["newest"] = slot["older"]
    if len(e.cache.nodes):
        evict_to(e.cache, s["free_pages"] // e.layers.full)
        s["free_pages"] -= release(e.cache, slot["request"], computed // e.limits.block_size) * e.layers.full
    s["free_pages"] += _pages(e, computed)


def _receive(e: EngineState, s: Record, completed: int) -> None:
    arrival_ns, count = e.requests.arrival_ns, len(e.requests.input_tokens)
    if len(arrival_ns) == 0:
        s["arrived"] = s["sent"]
        while s["sent"] < count and s["sent"] - completed < e.requests.concurrency[s["sent"]]:
            e.records.sent_ns[s["sent"]] = s["now_ns"]
            s["sent"] += 1
        if s["arrived"] == completed:
            s["arrived"] = s["sent"]
        return
    if s["arrived"] == completed:
        s["now_ns"] = max(s["now_ns"], arrival_ns[completed])
    while s["arrived"] < count and arrival_ns[s["arrived"]] <= s["now_ns"]:
        s["arrived"] += 1


def _preempt_last(e: EngineState, s: Record) -> None:
    victim = e.slots[s["newest"]]
    e.preempted[s["preempted_count"]] = s["newest"]
    s["preempted_count"] += 1
    if s["prefilling"]:
        s["prefilling"] = 0
        computed = victim["origin"]
    else:
        computed = s["tick"] - victim["origin"]
        _count_decoder(e, s, victim, -1)
        # The newest request is the first under its tick.
        e.due[(victim["origin"] + victim["final"]) & (len(e.due) - 1)] = victim["next_due"]
        victim["prompt"] = computed + 1
        if s["fresh"]:
            s["fresh"] -= 1
        else:
            victim["last_token_ns"] = s["decoded_ns"]
    _stop_running(e, s, victim, computed)
    e.records.totals[0]["discarded_tokens"] += computed
    e.records.preemptions[victim["request"]] += 1


def _grant_decodes(e: EngineState, s: Record) -> None:
    """Preempting until the sum fits evicts the same requests as allocating one by one."""
    residue = s["tick"] & (len(e.growth) - 1)
    while e.growth[residue] > s["free_pages"]:
        _preempt_last(e, s)
    s["free_pages"] -= e.growth[residue]


def _continue_prefill(e: EngineState, s: Record, budget: int) -> Prefill:
    start = e.slots[s["newest"]]["origin"]
    s["chunk"] = min(e.slots[s["newest"]]["prompt"] - start, budget)
    pages = _pages(e, start + s["chunk"]) - _pages(e, start)
    if pages > s["free_pages"]:
        _preempt_last(e, s)
        return no_prefill()
    s["free_pages"] -= pages
    if len(e.cache.nodes):
        publish(e.cache, e.slots[s["newest"]]["request"], (start + s["chunk"]) // e.limits.block_size)
    return with_chunk(no_prefill(), e.layers, start, s["chunk"])


def _start_next(e: EngineState, s: Record, start: int) -> None:
    """Move the head of the queue to the end of the running list, with `start` tokens already computed."""
    totals = e.records.totals[0]
    totals["reused_tokens"] += start
    if s["preempted_count"]:
        s["preempted_count"] -= 1
        number = e.preempted[s["preempted_count"]]
        totals["resumed_tokens"] += start
    else:
        s["free_slot_count"] -= 1
        number, request = e.free_slots[s["free_slot_count"]], s["next_new"]
        s["next_new"] = e.following[request] if len(e.following) else request + 1
        s["started"] += 1
        slot = e.slots[number]
        slot["request"], slot["prompt"], slot["last_token_ns"] = request, e.requests.input_tokens[request], 0
        slot["final"] = slot["prompt"] + e.requests.output_tokens[request] - 1
        if len(e.cache.nodes):
            e.records.cached_tokens[request] = start
    slot = e.slots[number]
    slot["origin"], slot["older"], slot["newer"] = start, s["newest"], _NONE
    e.slots[s["newest"]]["newer"] = number
    s["newest"] = e.prefilling[s["prefilling"]] = number
    s["prefilling"] += 1
    s["admissions"] += 1


def _admit_waiting(e: EngineState, s: Record, plan: Plan, budget: int, prefill: Prefill) -> Prefill:
    running = s["decoding"] + s["prefilling"]
    waiting = s["preempted_count"] + s["arrived"] - s["started"]
    allowed = plan.admit if running else max(plan.admit, 1)
    for _ in range(min(allowed, waiting, e.limits.max_num_seqs - running)):
        left = budget - prefill.tokens - s["joined"]
        if left == 0:
            break
        if s["preempted_count"]:
            head = e.slots[e.preempted[s["preempted_count"] - 1]]
            request, wanted = head["request"], head["prompt"]
        else:
            request, wanted = s["next_new"], e.requests.input_tokens[s["next_new"]]
        received = e.receives and s["preempted_count"] == 0
        start, shared, piece = wanted - 1 if received else 0, 0, 0
        if len(e.cache.nodes):
            evict_to(e.cache, s["free_pages"] // e.layers.full)
            piece, hit, in_use = find(e.cache, request, (wanted - 1) // e.limits.block_size)
            start, shared = hit * e.limits.block_size, in_use * e.layers.full
        tokens = min(wanted - start, left)
        pages = _pages(e, start + tokens) - shared
        gate = plan.gate if s["decoding"] + s["prefilling"] else NO_GATE
        if pages_to_admit(e.limits, gate, pages, _pages(e, wanted) - shared) > s["free_pages"]:
            s["blocked"] = 1
            break
        _start_next(e, s, start)
        s["free_pages"] -= pages
        s["chunk"] = tokens
        if len(e.cache.nodes):
            hold(e.cache, request, piece)
            publish(e.cache, request, (start + tokens) // e.limits.block_size)
        if received:
            s["joined"] += 1
            s["joined_keys"] += keys_held(e.layers, wanted)
        else:
            prefill = with_chunk(prefill, e.layers, start, tokens)
    return prefill


def _choose(e: EngineState, s: Record, plan: Plan) -> tuple[int, Prefill]:
    """Allocate for a step, and return its decodes and its prefill."""
    preempted, prefill, decodes = s["preempted_count"], no_prefill(), 0
    s["blocked"] = s["joined"] = s["joined_keys"] = 0
    if plan.decode:
        _grant_decodes(e, s)
        decodes = s["decoding"]
    if plan.prefill or s["decoding"] == 0:
        budget = e.limits.max_num_batched_tokens - decodes
        if s["prefilling"]:
            prefill = _continue_prefill(e, s, budget)
        if s["preempted_count"] == preempted:
            prefill = _admit_waiting(e, s, plan, budget, prefill)
    if decodes + prefill.tokens + s["joined"] == 0:
        _grant_decodes(e, s)
        decodes = s["decoding"]
    return decodes, prefill


def _finish(e: EngineState, s: Record, number: int) -> None:
    totals, slot = e.records.totals[0], e.slots[number]
    _stop_running(e, s, slot, slot["final"])
    e.free_slots[s["free_slot_count"]] = number
    s["free_slot_count"] += 1
    request = slot["request"]
    e.records.finished_ns[request] = s["now_ns"]
    e.history[totals["completed"] % HISTORY, 0] = e.requests.input_tokens[request]
    e.history[totals["completed"] % HISTORY, 1] = e.requests.output_tokens[request]
    totals["completed"] += 1


def _settle_decodes(e: EngineState, s: Record, keys: int) -> None:
    if s["decoding"] > s["fresh"]:
        count_gaps(e.records.gap_counts, s["now_ns"] - s["decoded_ns"], s["decoding"] - s["fresh"])
    for index in range(s["fresh"]):
        count_gaps(e.records.gap_counts, s["now_ns"] - e.slots[e.fresh[index]]["last_token_ns"], 1)
    e.records.totals[0]["emitted_tokens"] += s["decoding"]
    s["fresh"], s["decoded_ns"], s["keys"] = 0, s["now_ns"], keys
    s["tick"] += 1
    bucket = s["tick"] & (len(e.due) - 1)
    if e.outgrow[bucket]:
        s["young"] -= e.outgrow[bucket]
        e.growth[(s["tick"] - e.layers.window) & (len(e.growth) - 1)] -= e.layers.sliding * e.outgrow[bucket]
        e.outgrow[bucket] = 0
    oldest = _NONE
    while e.due[bucket] != _NONE:  # Reverse the list, to finish in order of admission.
        number = e.due[bucket]
        e.due[bucket] = e.slots[number]["next_due"]
        e.slots[number]["next_due"] = oldest
        oldest = number
    while oldest != _NONE:
        _count_decoder(e, s, e.slots[oldest], -1)
        _finish(e, s, oldest)
        oldest = e.slots[oldest]["next_due"]


def _settle_prefills(e: EngineState, s: Record) -> None:
    for index in range(s["prefilling"]):
        number = e.prefilling[index]
        slot = e.slots[number]
        if number == s["newest"] and slot["origin"] + s["chunk"] < slot["prompt"]:
            slot["origin"] += s["chunk"]  # Only the newest can have run out of budget.
            e.prefilling[0] = number
            return
        s["prefilling"] -= 1
        e.records.totals[0]["emitted_tokens"] += 1
        if slot["last_token_ns"]:
            count_gaps(e.records.gap_counts, s["now_ns"] - slot["last_token_ns"], 1)
        else:
            e.records.first_token_ns[slot["request"]] = s["now_ns"]
        if slot["prompt"] == slot["final"]:
            _finish(e, s, number)
            continue
        slot["origin"], slot["last_token_ns"] = s["tick"] - slot["prompt"], s["now_ns"]
        _count_decoder(e, s, slot, 1)
        bucket = (slot["origin"] + slot["final"]) & (len(e.due) - 1)
        slot["next_due"] = e.due[bucket]
        e.due[bucket] = e.fresh[s["fresh"]] = number
        s["fresh"] += 1


def run_steps(e: EngineState, cost: StepCost, decide: Decide, state: State, most: int, until_ns: int) -> int:
    """Run the steps that start before `until_ns`, but at most `most`. Return how many ran."""
    s, totals, count = e.counters[0], e.records.totals[0], len(e.requests.input_tokens)
    steps, routed = 0, len(e.following) > 0
    while (
        steps < most and s["now_ns"] < until_ns and totals["completed"] < (s["arrived"] if routed else count)
    ):
        steps += 1
        if not routed:
            _receive(e, s, totals["completed"])
        s["completed_before"] = totals["completed"]
        in_flight = s["arrived"] - totals["completed"]
        waiting = in_flight - s["decoding"] - s["prefilling"]
        view = Server(
            waiting, s["decoding"], s["prefilling"], s["admissions"], totals["completed"], s["blocked"] > 0
        )
        plan = decide(view, e.limits, cost, e.history, state)
        if plan.admit == FAILED:
            raise RuntimeError(
                "the policy raised an error, or indexed past an array. The simpy backend shows where"
            )
        decodes, prefill = _choose(e, s, plan)

        keys = s["keys"] + e.layers.full * decodes + e.layers.sliding * s["young"] if decodes else 0
        batch, read = decodes + s["joined"], keys + s["joined_keys"]
        start_ns, running = s["now_ns"], s["decoding"] + s["prefilling"]
        s["now_ns"] += step_duration_ns(start_ns, step_seconds(cost, batch, read, prefill))
        exclusive, pages = not (plan.decode and plan.prefill), e.limits.pages - s["free_pages"]
        step = Step(
            start_ns, s["now_ns"], exclusive, in_flight - running, running, pages, batch, read, prefill
        )

        if decodes:
            _settle_decodes(e, s, keys)
        if prefill.tokens + s["joined"]:
            _settle_prefills(e, s)
        record_step(e.records.timeline, totals, step, totals["completed"] == count)
    totals["used_pages"] = e.limits.pages - s["free_pages"]
    return steps


def blank_engines(job: Job, cache: Cache) -> EngineState:
    """Return the state of all replicas. The arrays from `counters` on have a row for each."""
    requests, limits, records = job.requests, job.limits, job.records
    count, replicas = len(requests.input_tokens), len(records.totals)
    slots = min(limits.max_num_seqs, count)
    ring = 1 << int(requests.output_tokens.max()).bit_length()
    counters = np.zeros((replicas, 1), _COUNTERS)
    counters["free_pages"], counters["free_slot_count"], counters["newest"] = limits.pages, slots, _NONE
    return EngineState(
        requests,
        limits,
        job.cost.layers,
        job.receives,
        records,
        cache,
        following=np.zeros(count * (replicas > 1), np.int64),
        counters=counters,
        history=np.zeros((replicas, HISTORY, 2), np.int64),
        slots=np.zeros((replicas, slots + 1), _SLOT),
        free_slots=np.tile(np.arange(slots, dtype=np.int64), (replicas, 1)),
        preempted=np.empty((replicas, slots), np.int64),
        prefilling=np.empty((replicas, slots), np.int64),
        fresh=np.empty((replicas, slots), np.int64),
        due=np.full((replicas, ring), _NONE, np.int64),
        outgrow=np.zeros((replicas, ring), np.int64),
        growth=np.zeros((replicas, limits.block_size), np.int64),
    )
