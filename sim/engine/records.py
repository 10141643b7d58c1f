"""What an engine writes while it runs. Its size does not grow with the number of steps.

Times are whole nanoseconds, so that ties are exact and long runs lose no precision.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.sim.cost.step import Parts

Times = NDArray[np.int64]
Counts = NDArray[np.int32]
Record = Any
"""One element of a structured array. Python and numba both index it by field name."""


class Requests(NamedTuple):
    """What an engine is asked to serve. Every request fits the model and the KV memory."""

    input_tokens: Counts
    output_tokens: Counts
    arrival_ns: Times
    """Empty in a closed loop."""
    concurrency: Counts
    """Empty in an open loop."""
    previous_turn: Counts
    """The request whose answer this one waits for, or -1. Empty where there are no conversations."""
    think_ns: Times
    """How long after that answer it is sent."""


def int64_fields(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names])


_RUNNING_TOTALS = ("steps", "completed", "emitted_tokens", "computed_tokens", "exclusive_ns")
TOTALS = int64_fields(
    *_RUNNING_TOTALS,
    "discarded_tokens",  # computed, then lost to a preemption
    "rejected_tokens",  # drafted and checked, but not kept
    "drafted_steps",  # decodes that checked at least one drafted token
    "accepted_tokens",
    "loaded_tokens",  # copied from the CPU's tier of the cache
    "reused_tokens",  # found in the prefix cache, or received
    "resumed_tokens",  # the reused tokens that were found after a preemption
    "used_pages",
    "peak_running",
    "exclusive",
    "mode_switches",
    "rows",
    "row_interval_ns",
    "next_row_ns",
)
_STEP_FIELDS = ("start_ns", "end_ns", "waiting", "running", "used_pages", "exclusive")
_BATCH_FIELDS = ("decodes", "decode_tokens", "contexts", "chunks", "prefill_tokens", "prefill_keys")
TIMELINE = int64_fields(*_STEP_FIELDS, *_BATCH_FIELDS, *_RUNNING_TOTALS)
STEP = int64_fields(*_STEP_FIELDS, *_BATCH_FIELDS)
"""A step of all a replica's ranks. `contexts` sums decodes' lengths, and `prefill_keys` chunks' ends."""
TRANSFER = int64_fields("replica", "prefilled_ns", "received_ns")

_CHUNK = 1 << 15
_LATEST_NS = 4e18
# A gap's bin is its float64 exponent and first 11 fraction bits, so bins are at most 0.05% wide.
_GAP_SHIFT = 52 - 11
_FIRST_GAP_BIN = 1023 << 11  # of 1 ns
_GAP_BINS = 63 << 11


class Records(NamedTuple):
    sent_ns: Times
    """In an open loop, the arrival times themselves."""
    first_token_ns: Times
    finished_ns: Times
    preemptions: Counts
    cached_tokens: Counts
    """Found in the prefix cache at the first admission. Empty where there is no cache."""
    replica: Counts
    """The one that answers. Empty where there is only one."""
    transfers: NDArray[np.void]
    """Where and when each request was prefilled. Empty unless some replicas only prefill."""
    gap_counts: NDArray[np.int64]
    """A histogram of every gap between two chunks that a request is streamed in."""
    timeline: NDArray[np.void]
    """Every step until the rows run out, then steps at even intervals of time. By replica."""
    totals: NDArray[np.void]
    """One for each replica. Those that prefill come first."""
    part_seconds: NDArray[np.float64]
    """[2, parts]: the time of all steps that only decode, and of those with a prefill."""


def blank_records(
    requests: Requests, timeline_rows: int, replicas: int, *, caches: bool, transfers: bool
) -> Records:
    count = len(requests.input_tokens)
    is_known = len(requests.arrival_ns) and not len(requests.previous_turn)
    return Records(
        sent_ns=requests.arrival_ns if is_known else np.zeros(count, np.int64),
        first_token_ns=np.zeros(count, np.int64),
        finished_ns=np.zeros(count, np.int64),
        preemptions=np.zeros(count, np.int32),
        cached_tokens=np.zeros(count * caches, np.int32),
        replica=np.zeros(count * (replicas > 1), np.int32),
        transfers=np.zeros(count * transfers, TRANSFER),
        gap_counts=np.zeros(_GAP_BINS, np.int64),
        timeline=np.zeros((replicas, timeline_rows), TIMELINE),
        totals=np.zeros(replicas, TOTALS),
        part_seconds=np.zeros((2, len(Parts._fields))),
    )


def chunks(count: int) -> Iterator[slice]:
    """Split a long array into parts, so that arithmetic on it takes no fresh memory for temporaries."""
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))


def later_ns(now_ns: int, seconds: float) -> int:
    """Return the time after a duration, which is rounded up to the clock's tick."""
    if not now_ns + seconds * 1e9 < _LATEST_NS:
        raise OverflowError("simulated time passed a century")
    return now_ns + int(seconds * 1e9) + 1


def count_parts(part_seconds: NDArray[np.float64], parts: Parts, has_prefill: bool) -> None:
    row = part_seconds[int(has_prefill)]
    for part, seconds in enumerate(parts):
        row[part] += seconds


def count_gaps(gap_counts: NDArray[np.int64], gap_ns: int, count: int) -> None:
    gap_counts[(np.float64(gap_ns).view(np.int64) >> _GAP_SHIFT) - _FIRST_GAP_BIN] += count


def filled_gap_bins(gap_counts: NDArray[np.int64], longest_ns: int) -> NDArray[np.intp]:
    """Most of the histogram has never been touched, and reading it would cost more than a short run."""
    last = (np.float64(max(longest_ns, 1)).view(np.int64) >> _GAP_SHIFT) - _FIRST_GAP_BIN
    return np.flatnonzero(gap_counts[: last + 1] != 0)


def gap_percentiles_ns(
    gap_counts: NDArray[np.int64], bins: NDArray[np.intp], percents: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Interpolate as `np.percentile` does, with each gap at its bin's middle: within 0.025%."""
    middles = (((bins + _FIRST_GAP_BIN) << _GAP_SHIFT) + (1 << (_GAP_SHIFT - 1))).view(np.float64)
    ranks = np.cumsum(gap_counts[bins])
    position = percents / 100 * (ranks[-1] - 1)
    low, high = (middles[np.searchsorted(ranks, at(position), side="right")] for at in (np.floor, np.ceil))
    return np.asarray(low + (high - low) * (position % 1))


def record_step(timeline: NDArray[np.void], totals: Record, step: Record, is_last: bool) -> None:
    """Add a committed step to the totals, and to the timeline if a row is due."""
    totals["mode_switches"] += totals["steps"] > 0 and totals["exclusive"] != step["exclusive"]
    totals["exclusive"] = step["exclusive"]
    totals["steps"] += 1
    totals["computed_tokens"] += step["decode_tokens"] + step["prefill_tokens"]
    totals["exclusive_ns"] += (step["end_ns"] - step["start_ns"]) * step["exclusive"]
    totals["peak_running"] = max(totals["peak_running"], step["running"])
    if step["end_ns"] < totals["next_row_ns"] and not is_last:
        return
    if totals["rows"] == len(timeline):
        totals["rows"] = len(timeline) // 2
        for kept in range(totals["rows"]):
            timeline[kept] = timeline[2 * kept]
        totals["row_interval_ns"] = (step["end_ns"] - timeline[0]["start_ns"]) // totals["rows"] + 1
    row, interval_ns = timeline[totals["rows"]], totals["row_interval_ns"]
    totals["rows"] += 1
    if interval_ns:
        totals["next_row_ns"] = (step["end_ns"] // interval_ns + 1) * interval_ns
    row["start_ns"], row["end_ns"], row["exclusive"] = step["start_ns"], step["end_ns"], step["exclusive"]
    row["waiting"], row["running"], row["used_pages"] = step["waiting"], step["running"], step["used_pages"]
    row["decodes"], row["decode_tokens"] = step["decodes"], step["decode_tokens"]
    row["contexts"], row["chunks"] = step["contexts"], step["chunks"]
    row["prefill_tokens"], row["prefill_keys"] = step["prefill_tokens"], step["prefill_keys"]
    row["steps"], row["completed"] = totals["steps"], totals["completed"]
    row["emitted_tokens"], row["computed_tokens"] = totals["emitted_tokens"], totals["computed_tokens"]
    row["exclusive_ns"] = totals["exclusive_ns"]
