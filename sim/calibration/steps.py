"""Whole steps: a grid of batches timed one by one, or the trace of a running server."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.tables.reader import Layout, read_table
from hwbed.sim.calibration import samples
from hwbed.sim.calibration.samples import Kind, Samples, columns, groups_of, thinned
from hwbed.sim.calibration.source import Source
from hwbed.sim.cost.constants import Constants
from hwbed.sim.cost.kernels import Prefill
from hwbed.sim.cost.step import Layers, batch_seconds, keys_held, no_prefill, step_cost, with_chunk
from hwbed.sim.results.coverage import Extent

_LENGTHS = Layout("request lengths", ("input_tokens", "output_tokens"), ("mean_in",))
_IDLE_OVER_MEDIAN = 50


def _samples(source: Source, kind: Kind, steps: pd.DataFrame) -> Samples:
    """`steps` has seconds, decodes and their mean context, and prefill tokens, chunks, longest and prompt."""
    server = source.server()
    model, placement = server.served_model, server.placement()
    layers = Layers.of(model)
    decodes, tokens, chunks, longest, seconds = columns(
        steps, "decodes", "tokens", "chunks", "longest", "seconds"
    )
    keys = decodes * [keys_held(layers, context) for context in steps["context"]]
    mixed = tokens > 0
    prompts = [with_chunk(no_prefill(), layers, 0, prompt) for prompt in steps["prompt"][mixed]]
    per_token = np.array([(one.keys / one.tokens, one.pairs / one.tokens) for one in prompts]).reshape(-1, 2)
    sums, most = tokens[mixed] * per_token.T, longest[mixed] * per_token.T
    prefill = Prefill(chunks[mixed], tokens[mixed], longest[mixed], *sums, *most)

    def predict(gpu: Gpu, constants: Constants) -> Floats:
        cost = step_cost(gpu, model, constants, placement)
        predicted: Floats = batch_seconds(cost, decodes, keys, no_prefill(), False)
        predicted[mixed] = batch_seconds(cost, decodes[mixed], keys[mixed], prefill, True)
        return predicted

    extent = Extent(int(steps[["context", "prompt"]].to_numpy().max()), int(decodes.max()))
    return Samples(kind, seconds, predict, extent=extent.of(model, placement), stack=server.stack)


def grid_steps(source: Source) -> pd.DataFrame:
    rows = source.rows(positive=("mean_ms",))
    rows = rows[rows["n_decode"] + rows["prefill_tokens"] > 0]
    tokens = rows["prefill_tokens"]
    steps = {"seconds": rows["mean_ms"] / 1e3, "decodes": rows["n_decode"], "context": rows["decode_ctx"]}
    return pd.DataFrame(steps | {"tokens": tokens, "chunks": 1, "longest": tokens, "prompt": tokens})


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
    steps = pd.DataFrame(
        {
            "seconds": rows["seconds"].to_numpy(),
            "decodes": decodes,
            "context": _mean_contexts(decodes, admitted_at, inputs, outputs),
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


def _mean_contexts(decodes: Floats, admitted_at: samples.Counts, inputs: Floats, outputs: Floats) -> Floats:
    """Let each request decode at every decode step after its admission. Preemption is ignored."""
    tick = np.cumsum(decodes > 0)
    first = tick[admitted_at] + 1
    stop = first + outputs.astype(int) - 1
    size = max(stop.max(), tick[-1]) + 1

    def running_sum(values: Floats) -> Floats:
        return np.cumsum(np.bincount(first, values, size) - np.bincount(stop, values, size))[tick]

    count = running_sum(np.ones(len(inputs)))
    contexts = (running_sum(inputs + 1 - first) + count * tick) / np.maximum(count, 1)
    return np.where(count > 0, contexts, inputs.mean() + outputs.mean())
