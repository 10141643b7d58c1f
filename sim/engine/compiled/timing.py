"""Times a replica's batch in the compiled engine."""

from hwbed.sim.cost.attention import Reads, Shape
from hwbed.sim.cost.step import Load, busiest, load_of, step_parts, with_attention
from hwbed.sim.engine.compiled.state import Table
from hwbed.sim.engine.compiled.world import World
from hwbed.sim.engine.fleet import stage_seconds
from hwbed.sim.engine.records import Record, count_parts, later_ns


def batch_load(cost: Record, batch: Record) -> Load:
    decodes, chunks, tokens = float(batch.decodes), float(batch.chunks), float(batch.tokens)
    shape = Shape(decodes, float(batch.decode_tokens), chunks, tokens, float(batch.longest))
    load = load_of(cost, shape, chunks > 0)
    for kind in range(cost.attention_kinds):
        own = batch.reads[kind]
        reads = Reads(own.keys, own.squares, own.prefill_keys, own.pairs, own.most_keys)
        load = with_attention(load, cost.attention[kind], shape, reads, chunks > 0)
    return load


def _describe(step: Record, rank: Record, pages: int, is_first: bool) -> None:
    batch = rank.batch
    if is_first:
        step.exclusive = step.waiting = step.running = step.used_pages = step.decodes = 0
        step.decode_tokens = step.contexts = step.chunks = step.prefill_tokens = step.prefill_keys = 0
    step.exclusive |= batch.exclusive
    step.waiting += rank.waiting.count + rank.loading.count
    step.running += rank.running
    step.used_pages += pages - rank.free_pages
    step.decodes += batch.decodes
    step.decode_tokens += batch.decode_tokens
    step.contexts += batch.contexts
    step.chunks += batch.chunks
    step.prefill_tokens += batch.tokens
    step.prefill_keys += batch.prefill_keys


def flight(stages: Table, limits: Record, batch: int) -> Record:
    return stages[batch % limits.stages if limits.stages > 1 else 0].step


def launch(w: World, number: int, pool: Record, now_ns: int) -> None:
    replica, stages, limits, cost = w.replicas[number], w.stages[number], pool.limits, pool.cost
    step, load = flight(stages, limits, replica.planned), Load(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    for place in range(limits.ranks):
        rank = w.ranks[replica.first_rank + place]
        _describe(step, rank, limits.memory.pages, place == 0)
        load = busiest(load, batch_load(cost, rank.batch))
    parts = step_parts(cost, load, step.chunks > 0)
    count_parts(w.records.part_seconds, parts, step.chunks > 0)
    step.start_ns, end_ns = max(now_ns, stages[0].free_ns), now_ns
    for stage in range(limits.stages):
        end_ns = later_ns(max(end_ns, stages[stage].free_ns), stage_seconds(limits, cost, parts, stage))
        stages[stage].free_ns = end_ns
    step.end_ns, replica.planned_ns = end_ns, now_ns
    replica.planned += 1
    replica.least_step_ns = end_ns - now_ns - int(cost.scale * parts.attention * 1e9) - 3
    replica.after_prefill = step.chunks > 0
