"""The compiled engine's memory: records that stand for the reference's objects, and lists of them."""

import functools
import typing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.sim.cost.attention import Reads
from hwbed.sim.cost.step import MOST_KINDS
from hwbed.sim.engine.fleet import Pool
from hwbed.sim.engine.limits import MOST_DRAFTS
from hwbed.sim.engine.records import STEP, Record

Table = NDArray[np.void]
NONE = -1
NEVER = 2**63 - 1
UNSTEADY = -(2**31)
_SCALARS = {int: np.int64, bool: np.bool, float: np.float64, Any: np.float64}


@functools.cache
def record_type(kind: Any) -> np.dtype[Any]:
    """Return the record that holds a named tuple. Compiled code passes a record as one pointer."""
    if kind in _SCALARS:
        return np.dtype(_SCALARS[kind])
    if typing.get_origin(kind) is tuple:
        item = typing.get_args(kind)[0]
        return np.dtype((record_type(item), (MOST_DRAFTS if item is float else MOST_KINDS,)))
    return np.dtype([(name, record_type(it)) for name, it in typing.get_type_hints(kind).items()], align=True)


def fill(record: Any, value: Any) -> None:
    """Copy a named tuple into a zeroed record."""
    for name, item in zip(value._fields, value, strict=True):
        if hasattr(item, "_fields"):
            fill(record[name], item)
        elif not isinstance(item, tuple):
            record[name] = item
        elif item:
            record[name][: len(item)] = list(item)


def _fields(whole: str, short: str = "", /, **others: Any) -> np.dtype[Any]:
    numbers = [(name, np.int64) for name in whole.split()] + [(name, np.int32) for name in short.split()]
    return np.dtype([*others.items(), *numbers], align=True)


REQUEST = _fields(
    "pages batch streamed_ns ready_ns first_token_ns computed",
    "index input_tokens output_tokens final prompt generated streamed loaded preemptions cached_tokens "
    "steady_until order piece rank holders next older newer wheel junction",
)
"""The reference's `Request`, and more.

It needs no other pages while `computed` is at most `steady_until`, which is UNSTEADY until that is known.
`order` is its place in order of admission, `piece` its last in the prefix tree, and `holders` counts the
pools that need it. `next` links it into a queue or its `wheel`, and `older` and `newer` among the running.
"""

_QUEUE = _fields("first last count")
_BATCH = _fields(
    "number decodes decode_tokens contexts chunks tokens longest prefill_keys whole_budget budget exclusive "
    "stopped most_decodes",
    reads=(record_type(Reads), (MOST_KINDS,)),
)
WHEEL = _fields("first_slot tick count keys squares fresh newest_order batch turned_ns")
RANK = _fields(
    "number replica oldest newest running free_pages backlog admitted completed committed blocked "
    "front_free_ns copy_free_ns send_free_ns unfetched uses_wheels ring_mask first_wheel resting "
    "burst_ns burst_first",
    **dict.fromkeys(("incoming", "waiting", "loading", "sending", "ready", "flying", "finished"), _QUEUE),
    reserve_share=np.float64,
    batch=_BATCH,
)
"""A decoding request is on a wheel, or `ready` for a batch, or `flying` in one, in order of admission."""
REPLICA = _fields(
    "pool first_rank next_rank planned committed planned_ns after_prefill quiet_steps least_step_ns"
)
"""The last two are for `coasting.py`."""
STAGE = _fields("free_ns", step=STEP)
"""A replica has one for each stage. They also hold the ring of its batches in flight."""
POOL = _fields("first_replica routed", settings=record_type(Pool))
CLIENTS = _fields("opener conversations replies now_ns until_ns free used")
"""`free` heads the list of unused request records, and `used` counts those that have ever been taken.

No replica acts at `until_ns` or later.
"""


class Rank(NamedTuple):
    """All that one rank's scheduler reaches."""

    state: Record
    pool: Record
    totals: Record
    requests: Table
    """Those that have been sent and have not finished, of all ranks."""
    pieces: Table
    nodes: Table
    lanes: int
    wheels: Table
    slots: NDArray[np.int32]
    gap_counts: NDArray[np.int64]
    acceptance: NDArray[np.int8]


def push(queue: Record, requests: Table, number: int) -> None:
    if queue.count:
        requests[queue.last].next = number
    else:
        queue.first = number
    queue.last = number
    queue.count += 1


def push_front(queue: Record, requests: Table, number: int) -> None:
    requests[number].next = queue.first
    if queue.count == 0:
        queue.last = number
    queue.first = number
    queue.count += 1


def pop(queue: Record, requests: Table) -> int:
    number: int = queue.first
    queue.first = requests[number].next
    queue.count -= 1
    return number


def drop_last(queue: Record, requests: Table) -> None:
    queue.count -= 1
    queue.last = queue.first
    for _ in range(queue.count - 1):
        queue.last = requests[queue.last].next


def move_front(source: Record, target: Record, requests: Table, last: int, count: int) -> None:
    """Move the first `count` requests, which end with `last`, to the end of another queue."""
    push(target, requests, source.first)
    target.last = last
    target.count += count - 1
    source.first = requests[last].next
    source.count -= count


def merge(queue: Record, requests: Table, number: int, last: int, count: int) -> None:
    """Merge a chain of requests into a queue. Both are in order of admission."""
    other, other_last, left = queue.first, queue.last, queue.count
    queue.count = 0
    while count and left:
        if requests[number].order < requests[other].order:
            push(queue, requests, number)
            number, count = requests[number].next, count - 1
        else:
            push(queue, requests, other)
            other, left = requests[other].next, left - 1
    push(queue, requests, number if count else other)
    queue.last = last if count else other_last
    queue.count += count + left - 1
