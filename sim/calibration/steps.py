"""Whole steps: a grid of batches timed one by one, or the trace of a running server."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.tables.reader import Layout, read_table
from hwbed.sim.calibration import samples
from hwbed.sim.calibration.samples import Kind, Samples, columns, groups_of, served_with, thinned
from hwbed.sim.calibration.source import Source
from hwbed.sim.cost.attention import Shape
from hwbed.sim.cost.constants import Constants
from hwbed.sim.cost.probe import typical_load
from hwbed.sim.cost.step import step_parts, step_seconds
from hwbed.sim.results.coverage import Extent

_LENGTHS = Layout("request lengths", ("input_tokens", "output_tokens"), ("mean_in",))
_IDLE_OVER_MEDIAN = 50


def _samples(source: Source, kind: Kind, steps: pd.DataFrame) -> Samples:
    """`steps` has seconds; decodes, context and variance; and prefill tokens, chunks, longest and prompt."""
    server = source.server().deployment()
    if server.placement.stages > 1 or server.limits.speculation.drafts:
        problem = "its columns cannot describe the steps of a pipeline or of speculation. Give whole runs."
        raise source.error(problem, skippable=True)
    ranks, mixed, groups = server.placement.data, (steps["tokens"] > 0).to_numpy(), []
    for has_prefill, rows in ((False, ~mixed), (True, mixed)):
        decodes, tokens, chunks, longest, context, variance, prompt = columns(
            steps[rows], "decodes", "tokens", "chunks", "longest", "context", "variance", "prompt"
        )
        # Ranks step at the pace of the busiest. Decodes spread evenly over them, and a chunk cannot.
        own_decodes, own_chunks = np.ceil(decodes / ranks), np.maximum(chunks / ranks, 1) * has_prefill
        shape = Shape(own_decodes, own_decodes, own_chunks, np.maximum(tokens / ranks, longest), longest)
        groups.append((has_prefill, rows, shape, context, variance, np.fmax(prompt, 1), decodes + tokens))

    def predict(gpu: Gpu, constants: Constants) -> Floats:
        cost, predicted = served_with(server, gpu, constants).cost, np.empty(len(steps))
        for has_prefill, rows, shape, context, variance, prompt, all_tokens in groups:
            load = typical_load(cost, shape, context, variance, 0.0, prompt, has_prefill)
            parts = step_parts(cost, load._replace(all_tokens=all_tokens), has_prefill)
            predicted[rows] = step_seconds(cost, parts)
        return predicted

    extent = Extent(int(steps[["context", "prompt"]].to_numpy().max()), int(steps["decodes"].max()))
    (seconds,) = columns(steps, "seconds")
    return Samples(
        kind, seconds, predict, extent=extent.of_server(server), stack=server.stack, deployment=server
    )


def grid_steps(source: Source) -> pd.DataFrame:
    rows = source.rows(positive=("mean_ms",))
    rows = rows[rows["n_decode"] + rows["prefill_tokens"] > 0]
    tokens = rows["prefill_tokens"]
    steps = {"seconds": rows["mean_ms"] / 1e3, "decodes": rows["n_decode"], "context": rows["decode_ctx"]}
    prefill = {"tokens": tokens, "chunks": 1, "longest": tokens, "prompt": tokens}
    return pd.DataFrame(steps | prefill | {"variance": 0.0})


def read_grid(source: Source) -> Iterator[Samples]:
    steps = grid_steps(source)
    if len(steps):
        yield replace(_samples(source, samples.GRID, steps), groups=groups_of(steps, "decodes"))


def read_trace(source: Source) -> Iterator[Samples]:
    """Read a row per scheduler step. It lacks the contexts, which the requests' lengths supply."""
    rows = source.rows()
    rows["seconds"] = rows["timestamp"].diff().shift(-1)
    if (back := rows["seconds"] < 0).any():
        raise source.error("the next timestamp is earlier than this one.", line=back.idxmax())
    inputs, outputs = _lengths(source, rows)
    rows = rows[rows["num_new_reqs"].cumsum() > rows["num_new_reqs"].sum() - len(inputs)]  # after any warm-up
    decodes, tokens, scheduled = columns(rows, "decode_tokens", "prefill_tokens", "num_scheduled_reqs")
    admitted_at = np.repeat(np.arange(len(rows)), rows["num_new_reqs"].to_numpy(int))[-len(inputs) :]
    by_step = pd.DataFrame({"sum": inputs, "squares": inputs * inputs, "max": inputs}).groupby(admitted_at)
    prompts = by_step.agg({"sum": "sum", "squares": "sum", "max": "max"}).reindex(range(len(rows))).ffill()
    context, variance = _contexts(decodes, admitted_at, inputs, outputs)
    steps = pd.DataFrame(
        {
            "seconds": rows["seconds"].to_numpy(),
            "decodes": decodes,
            "context": context,
            "variance": variance,
            "tokens": tokens,
            "chunks": np.maximum(scheduled - decodes, 1),
            "longest": np.minimum(prompts["max"], tokens),
            "prompt": prompts["squares"] / prompts["sum"],  # the length of the average token's prompt
        }
    )
    steps = steps[(steps["seconds"] > 0) & (decodes + tokens > 0)]
    if steps.empty:
        raise source.error("no step has both work and a duration.")
    steps = thinned(steps)
    # Throughput is a sum over steps, so a long one counts for more. In full proportion, though, the
    # short steps of a lightly loaded server would have no say.
    weights = steps["seconds"].clip(upper=_IDLE_OVER_MEDIAN * steps["seconds"].median()).to_numpy() ** 0.5
    yield replace(_samples(source, samples.TRACE, steps), weights=weights)


def _lengths(source: Source, rows: pd.DataFrame) -> tuple[Floats, Floats]:
    """Return the workload, of those in the lengths file, whose outputs add up to the trace's decodes."""
    if source.entry.lengths is None:
        raise source.error(
            "a step trace needs its requests' input_tokens and output_tokens, in order. Put them in a "
            "request_lengths.csv beside it, or name a file under `lengths`."
        )
    table = read_table(source.entry.lengths.path, [_LENGTHS]).with_mark(source.entry.decimal_mark)
    lengths = pd.DataFrame({name: table.counts(name) for name in _LENGTHS.required}, dtype=float).clip(1)
    admitted, decoded = rows["num_new_reqs"].cumsum(), rows["decode_tokens"]
    for _, part in lengths.groupby(np.asarray(table.columns.get("mean_in", np.zeros(len(lengths))))):
        warm_up = admitted.iloc[-1] - len(part)
        expected = (part["output_tokens"] - 1).sum()
        if warm_up >= 0 and np.isclose(decoded[admitted > warm_up].sum(), expected, rtol=0.02):
            return part["input_tokens"].to_numpy(), part["output_tokens"].to_numpy()
    raise source.error(
        f"its {admitted.iloc[-1]:,.0f} requests and {decoded.sum():,.0f} decodes match no workload in "
        f"{table.path}.",
        skippable=True,
    )


def _contexts(
    decodes: Floats, admitted_at: samples.Counts, inputs: Floats, outputs: Floats
) -> tuple[Floats, Floats]:
    """Return each step's mean context, and the variance over the mean's square.

    Each request decodes at every decode step after its admission. Preemption is ignored.
    """
    tick = np.cumsum(decodes > 0)
    first = tick[admitted_at] + 1
    stop = first + outputs.astype(int) - 1
    size = max(stop.max(), tick[-1]) + 1

    def running_sum(values: Floats) -> Floats:
        return np.cumsum(np.bincount(first, values, size) - np.bincount(stop, values, size))[tick]

    count, offsets = running_sum(np.ones(len(inputs))), inputs + 1 - first  # A context is its offset + tick.
    mean, mean_square = (running_sum(offsets**power) / np.maximum(count, 1) for power in (1, 2))
    contexts = np.where(count > 0, mean + tick, inputs.mean() + outputs.mean())
    return contexts, np.maximum(mean_square - mean**2, 0) / contexts**2
