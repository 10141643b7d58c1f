"""Recognises each file of measurements by its content, and reads it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.files import InputFile
from hwbed.core.io.tables.reader import Layout, Table, UnknownColumns, read_table
from hwbed.serving.calibrate import bench, request_log
from hwbed.serving.calibrate.results.files import read_results
from hwbed.serving.calibrate.runs import RealRun, as_samples
from hwbed.sim.calibration import kernel_tables, layer_tables, steps
from hwbed.sim.calibration.samples import Samples
from hwbed.sim.calibration.settings import MeasuredServer, Measurement
from hwbed.sim.calibration.source import Source, Unusable

_HEADS = ("num_heads", "num_key_value_heads")
_READERS: dict[Layout, Callable[[Source], Iterator[Samples]]] = {
    Layout("matrix products", ("m", "n", "k", "latency_ms"), ("gemm_dtype",)): kernel_tables.read_matmuls,
    Layout("copies", ("copied_bytes", "latency_ms")): kernel_tables.read_copies,
    Layout(
        "attention", ("batch_size", "isl", "step", *_HEADS, "latency_ms"), ("head_dim",)
    ): kernel_tables.read_attention,
    Layout(
        "experts",
        ("num_tokens", "hidden_size", "inter_size", "topk", "num_experts", "latency_ms"),
        ("moe_dtype", "moe_tp_size", "moe_ep_size", "distribution"),
    ): kernel_tables.read_experts,
    Layout(
        "all-reduce", ("num_gpus", "message_size", "latency_ms"), ("backend",)
    ): kernel_tables.read_all_reduces,
    Layout("layers", ("layer", "tokens", "time_us")): layer_tables.read_layers,
    Layout("output head", ("layer", "sequences", "time_us")): layer_tables.read_layers,
    Layout(
        "batches",
        ("prefill_chunk", "kv_prefill", "n_decode", "kv_decode", "time_us"),
        (*_HEADS, "head_dim", "kernel"),
    ): layer_tables.read_batches,
    Layout("uneven batches", ("n", "pc", "t_mean_us", "t_skew_us")): layer_tables.read_uneven_batches,
    Layout("touched experts", ("tokens", "activated_experts", "time_us")): layer_tables.read_touched_experts,
    Layout("step grid", ("n_decode", "decode_ctx", "prefill_tokens", "mean_ms")): steps.read_grid,
    Layout(
        "step trace", ("timestamp", "prefill_tokens", "decode_tokens", "num_new_reqs", "num_scheduled_reqs")
    ): steps.read_trace,
}


@functools.lru_cache(maxsize=8)
def _table(file: InputFile, selected: tuple[str, ...]) -> Table:
    more = ("gpu", "version", *selected)
    layouts = [replace(layout, optional=(*layout.optional, *more)) for layout in _READERS]
    return read_table(file.path, [*layouts, request_log.LAYOUT])


def open_table(entry: Measurement, defaults: MeasuredServer, gpu: Gpu) -> Source:
    return Source(_table(entry.file, tuple(entry.select)).with_mark(entry.decimal_mark), entry, defaults, gpu)


def read_runs(
    entry: Measurement, defaults: MeasuredServer, gpu: Gpu, notes: list[str]
) -> list[RealRun] | None:
    """Return a file's whole runs, or None if it holds measurements of another kind."""
    if (results := read_results(entry.file.path, notes, in_folder=entry.optional)) is not None:
        return bench.real_runs(results, entry, defaults, gpu, notes)
    table = open_table(entry, defaults, gpu).table
    if table.layout != request_log.LAYOUT:
        return None
    return [request_log.read_log(table, entry, defaults, gpu, notes)]


@contextlib.contextmanager
def passed_over_if_optional(entry: Measurement, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except (UnknownColumns, Unusable) as error:
        if not entry.optional:
            raise
        cause = "it has no known measurement." if isinstance(error, UnknownColumns) else error.message
        notes.append(f"{entry.file.path.name} is left out: {cause}")


def _read(entry: Measurement, defaults: MeasuredServer, gpu: Gpu, notes: list[str]) -> list[Samples]:
    if (runs := read_runs(entry, defaults, gpu, notes)) is not None:
        if reason := next((run.not_for_fits for run in runs if run.not_for_fits), None):
            raise Unusable(reason, where=str(entry.file.path))
        return [as_samples(run, run.replay()) for run in runs]
    source = open_table(entry, defaults, gpu)
    reader = next(reader for layout, reader in _READERS.items() if layout.name == source.table.layout.name)
    found = list(reader(source))
    notes += source.notes
    return found


def read_measurements(
    entries: Sequence[Measurement], defaults: MeasuredServer, gpu: Gpu
) -> tuple[list[Samples], list[str]]:
    """Return the samples of all the files, and a note on whatever was left out or assumed."""
    found, notes = dict[str, Samples](), list[str]()
    for entry in entries:
        name = entry.file.path.name
        with passed_over_if_optional(entry, notes):
            for part in _read(entry, defaults, gpu, notes):
                if part.digest in found:
                    notes.append(f"{name} repeats measurements already read. They count once.")
                found.setdefault(part.digest, replace(part, file=entry.file))
    if not found:
        raise InputError(f"there is nothing to fit. {' '.join(notes[:3])}", key=("measurements",))
    return list(found.values()), list(dict.fromkeys(notes))
