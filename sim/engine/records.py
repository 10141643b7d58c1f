"""What an engine writes while it runs. Its size does not grow with the number of steps.

Times are whole nanoseconds, so that ties are exact and long runs lose no precision.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.sim.cost.kernels import Prefill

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


def int64_fields(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names])


_RUNNING_TOTALS = ("steps", "completed", "emitted_tokens", "computed_tokens", "exclusive_ns")
TOTALS = int64_fields(
    *_RUNNING_TOTALS,
    "discarded_tokens",  # computed, then lost to a preemption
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
_BATCH_FIELDS = ("decodes", "decode_keys", "prefill_tokens", "prefill_pairs")
TIMELINE = int64_fields(*_STEP_FIELDS, *_BATCH_FIELDS, *_RUNNING_TOTALS)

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
    """Empty where there is only one."""
    gap_counts: NDArray[np.int64]
    """A histogram of every gap between two tokens of a request."""
    timeline: NDArray[np.void]
    """Every step until the rows run out, then steps at even intervals of time. By replica."""
    totals: NDArray[np.void]
    """One for each replica."""


def blank_records(
    requests: Requests, timeline_rows: int, replicas: int = 1, *, caches: bool = False
) -> Records:
    count = len(requests.input_tokens)
    return Records(
        sent_ns=requests.arrival_ns if len(requests.arrival_ns) else np.zeros(count, np.int64),
        first_token_ns=np.zeros(count, np.int64),
        finished_ns=np.zeros(count, np.int64),
        preemptions=np.zeros(count, np.int32),
        cached_tokens=np.zeros(count * caches, np.int32),
        replica=np.zeros(count * (replicas > 1), np.int32),
        gap_counts=np.zeros(_GAP_BINS, np.int64),
        timeline=np.zeros(replicas * timeline_rows, TIMELINE),
        totals=np.zeros(replicas, TOTALS),
    )


def of_replica(r: Records, number: int) -> Records:
    """Return a view with one replica's timeline and totals."""
    rows = len(r.timeline) // len(r.totals)
    return Records(*r[:-2], r.timeline[number * rows : (number + 1) * rows], r.totals[number : number + 1])


def replica_of_each(records: Records) -> Counts:
    """Return each request's replica, even where there is only one."""
    return records.replica if len(records.replica) else np.zeros(len(records.sent_ns), np.int32)


def chunks(count: int) -> Iterator[slice]:
    """Split a long array into parts, so that arithmetic on it takes no fresh memory for temporaries."""
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))


def step_duration_ns(now_ns: int, seconds: float) -> int:
    """Round a step up to the clock's tick."""
    if not now_ns + seconds * 1e9 < _LATEST_NS:
        raise OverflowError("simulated time passed a century")
    return int(seconds * 1e9) + 1


def count_gaps(gap_counts: NDArray[np.int64], gap_ns: int, count: int) -> None:
    gap_counts[(np.float64(gap_ns).view(np.int64) >> _GAP_SHIFT) - _FIRST_GAP_BIN] += count


def gap_percentiles_ns(gap_counts: NDArray[np.int64], percents: NDArray[np.float64]) -> NDArray[np.float64]:
    """Interpolate as `np.percentile` does, with each gap at its bin's middle: within 0.025%."""
    bins = np.flatnonzero(gap_counts != 0)
    middles = (((bins + _FIRST_GAP_BIN) << _GAP_SHIFT) + (1 << (_GAP_SHIFT - 1))).view(np.float64)
    ranks = np.cumsum(gap_counts[bins])
    position = percents / 100 * (ranks[-1] - 1)
    low, high = (middles[np.searchsorted(ranks, at(position), side="right")] for at in (np.floor, np.ceil))
    return np.asarray(low + (high - low) * (position % 1))


class Step(NamedTuple):
    start_ns: int
    end_ns: int
    exclusive: bool
    """The policy kept prefill and decode apart."""
    waiting: int
    running: int
    used_pages: int
    decodes: int
    decode_keys: int
    prefill: Prefill


def record_step(timeline: NDArray[np.void], totals: Record, step: Step, is_last: bool) -> None:
    """Add a settled step to the totals, and to the timeline if a row is due."""
    totals["mode_switches"] += totals["steps"] > 0 and totals["exclusive"] != step.exclusive
    totals["exclusive"] = step.exclusive
    totals["steps"] += 1
    totals["computed_tokens"] += step.decodes + step.prefill.tokens
    totals["exclusive_ns"] += (step.end_ns - step.start_ns) * step.exclusive
    totals["peak_running"] = max(totals["peak_running"], step.running)
    if step.end_ns < totals["next_row_ns"] and not is_last:
        return
    if totals["rows"] == len(timeline):
        totals["rows"] = len(timeline) // 2
        for kept in range(totals["rows"]):
            timeline[kept] = timeline[2 * kept]
        totals["row_interval_ns"] = (step.end_ns - timeline[0]["start_ns"]) // totals["rows"] + 1
    row = timeline[totals["rows"]]
    totals["rows"] += 1
    if totals["row_interval_ns"]:
        totals["next_row_ns"] = (step.end_ns // totals["row_interval_ns"] + 1) * totals["row_interval_ns"]
    row["start_ns"], row["end_ns"], row["exclusive"] = step.start_ns, step.end_ns, step.exclusive
    row["waiting"], row["running"], row["used_pages"] = step.waiting, step.running, step.used_pages
    row["decodes"], row["decode_keys"] = step.decodes, step.decode_keys
    row["prefill_tokens"], row["prefill_pairs"] = step.prefill.tokens, step.prefill.pairs
    row["steps"], row["completed"] = totals["steps"], totals["completed"]
    row["emitted_tokens"], row["computed_tokens"] = totals["emitted_tokens"], totals["computed_tokens"]
    row["exclusive_ns"] = totals["exclusive_ns"]
