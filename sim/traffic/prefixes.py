"""Which prompts begin alike."""

import copy
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError

Indices = NDArray[np.int64]


class Prefixes:
    """A list of ids for each request, as Mooncake's `hash_ids`. Each id stands for `tokens_per_id` tokens.

    Two prompts are the same for as long as their ids are. Past its last id, a prompt is like no other.
    """

    def __init__(self, ids: Iterable[Iterable[Hashable]], *, tokens_per_id: int = 512) -> None:
        require_count("tokens_per_id", tokens_per_id)
        children: dict[tuple[int, Hashable], int] = {}
        depths, leaves = [0], []
        try:
            for path in ids:
                node = 0
                for name in path:
                    if (node, name) not in children:
                        children[node, name] = len(depths)
                        depths.append(depths[node] + 1)
                    node = children[node, name]
                leaves.append(node)
        except TypeError as error:
            raise InputError("ids must hold a list of numbers or strings for each request.") from error
        self.tokens_per_id = tokens_per_id
        # A tree, whose root is node 0.
        self._parent = np.array([0, *(parent for parent, _ in children)], np.int64)
        self._depth, self._leaf = np.array(depths, np.int64), np.array(leaves, np.int64)

    def __len__(self) -> int:
        return len(self._leaf)

    def __getitem__(self, chosen: slice | NDArray[np.bool] | Indices) -> Self:
        part = copy.copy(self)
        part._leaf = self._leaf[chosen]
        return part


def path_of(prefixes: Prefixes, request: int) -> list[int]:
    """Return a number for each of the request's ids. Equal numbers mean equal prompts up to there."""
    node, path = int(prefixes._leaf[request]), []
    while node:
        path.append(node)
        node = int(prefixes._parent[node])
    return path[::-1]


def unshared(count: int) -> Prefixes:
    return Prefixes([()])[np.zeros(count, np.int64)]


def require_fitting(prefixes: Prefixes, inputs: NDArray[np.int32]) -> None:
    counts = prefixes._depth[prefixes._leaf]
    if (excess := (counts - 1) * prefixes.tokens_per_id >= inputs).any():
        row = int(excess.argmax())
        raise InputError(
            f"a prompt of {inputs[row]:,} tokens has {counts[row]:,} prefix ids, too many at "
            f"{prefixes.tokens_per_id:,} tokens each. Set workload.tokens_per_hash_id, or `tokens_per_id`."
        )


class Pieces(NamedTuple):
    """The tree in KV blocks, cut so that every prompt's shared blocks end where a piece does.

    Piece 0 is the root, and holds no block.
    """

    parent: Indices
    end: Indices
    """The blocks from the start of a prompt to the end of this piece."""
    leaf: Indices
    """Each request's last piece."""


def pieces(prefixes: Prefixes, inputs: NDArray[np.int32], block_size: int) -> Pieces:
    """A block belongs to the id that covers its last token."""
    leaf, ends = prefixes._leaf, prefixes._depth * prefixes.tokens_per_id // block_size
    shared, span = np.minimum(ends[leaf], inputs // block_size), int(ends.max()) + 1
    own, whole = leaf * span + shared, np.arange(len(ends)) * span + ends
    # A prompt that is cached to its last token computes its last block again, so that is a piece too.
    cuts = np.sort(np.concatenate([whole, own, own[shared * block_size == inputs] - 1]), kind="stable")
    cuts = cuts[np.diff(cuts, prepend=-1) > 0]  # Far quicker than np.unique, as nearly all were in order.
    node, end = np.divmod(cuts, span)
    firsts = np.flatnonzero(np.diff(node, prepend=-1))
    parent = np.arange(len(cuts)) - 1
    parent[firsts] = np.append(firsts[1:], len(cuts))[prefixes._parent] - 1
    return Pieces(parent, end, np.searchsorted(cuts, own))
