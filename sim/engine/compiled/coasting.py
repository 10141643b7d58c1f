"""Runs of quiet steps, in which a replica only turns its wheel. A light load is made of little else.

No request starts or ends in them, so the rest of the fleet cannot tell whether they have been run. The
replica sleeps until a request reaches it, or until one could finish at the earliest, and then catches up.
"""

from hwbed.sim.cost.step import step_seconds, with_waits, work_parts
from hwbed.sim.engine.compiled.memory import evict
from hwbed.sim.engine.compiled.rank import ask_policy, spend_reserve
from hwbed.sim.engine.compiled.state import Rank
from hwbed.sim.engine.compiled.timing import batch_load
from hwbed.sim.engine.compiled.wheel import emit_turn, resting, turn, turns_to_a_finish
from hwbed.sim.engine.compiled.world import World
from hwbed.sim.engine.fleet import PREFIX_AWARE
from hwbed.sim.engine.policy import Decide
from hwbed.sim.engine.records import count_parts, later_ns, record_step

_FEWEST_STEPS, _MOST_STEPS = 3, 128
_LONGEST_STEP_NS = 2**50  # keeps the sum of the steps from overflowing


def start_coasting(w: World, r: Rank) -> int:
    """Return how long the replica may sleep after the step under way has ended."""
    s, layout, replica = r.state, r.pool.limits.memory, w.replicas[r.state.replica]
    queued = s.incoming.count + s.waiting.count + s.loading.count + s.flying.count + s.batch.chunks
    if queued or r.pool.limits.ranks * r.pool.limits.stages > 1 or resting(r).count < s.running:
        return 0
    if resting(r).batch < s.committed:
        return 0
    steps, room = turns_to_a_finish(r, resting(r), _MOST_STEPS), s.free_pages
    if w.router == PREFIX_AWARE and r.pool.caches:  # The router would see an eviction.
        room -= r.nodes[s.number].cached * layout.cached_block_pages
    if steps < _FEWEST_STEPS or s.running * (steps // layout.block_size + 1) * layout.block_pages > room:
        return 0
    replica.quiet_steps = steps
    return steps * int(min(max(replica.least_step_ns, 0), _LONGEST_STEP_NS))


def coast(w: World, r: Rank, decide: Decide, until_ns: int) -> None:
    """Commit each quiet step that ends before this time, and launch the next."""
    s, cost, replica, stage = r.state, r.pool.cost, w.replicas[r.state.replica], w.stages[r.state.replica, 0]
    step, timeline, steps = stage.step, w.records.timeline[s.replica], 0
    history, state, part_seconds = w.histories[s.number], w.states[s.number], w.records.part_seconds
    work = work_parts(cost, batch_load(cost, s.batch), False)
    while steps < replica.quiet_steps and step.end_ns < until_ns:
        now_ns = step.end_ns
        emit_turn(r, s.resting, now_ns)
        record_step(timeline, r.totals, step, False)
        ask_policy(r, decide, history, state, 0, False)  # With nothing to prefill, every plan decodes.
        s.batch.number += 1
        turn(r)
        spend_reserve(r)
        parts = with_waits(cost, work, batch_load(cost, s.batch).attention_s)
        count_parts(part_seconds, parts, False)
        step.start_ns, step.end_ns = now_ns, later_ns(now_ns, step_seconds(cost, parts))
        step.exclusive, step.contexts = s.batch.exclusive, s.batch.contexts
        step.used_pages = r.pool.limits.memory.pages - s.free_pages
        steps += 1
    evict(r)
    s.committed += steps
    replica.committed += steps
    replica.planned += steps
    replica.planned_ns, replica.quiet_steps, stage.free_ns = step.start_ns, 0, step.end_ns
