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


class Tree(NamedTuple):
    """Which tokens requests have in common. Node 0 is the root, and a parent comes before its children."""

    parent: Indices
    end: Indices
    """The tokens from the start of a prompt to the end of this node."""
    leaf: Indices
    """Each request's last node."""
    tokens: NDArray[np.int32]
    """How many of a request's tokens the tree may describe: its prompt, and in a conversation its answer."""

    def path(self, request: int) -> list[int]:
        node, path = int(self.leaf[request]), []
        while node:
            path.append(node)
            node = int(self.parent[node])
        return path[::-1]


def tree_of(prefixes: Prefixes, inputs: NDArray[np.int32]) -> Tree:
    return Tree(prefixes._parent, prefixes._depth * prefixes.tokens_per_id, prefixes._leaf, inputs)


def with_turns(tree: Tree, previous_turn: NDArray[np.int32], outputs: NDArray[np.int32]) -> Tree:
    """Give each request a node for all that it computes, which the next turn of its conversation follows."""
    inputs, first = tree.tokens, len(tree.end)
    begins = tree.leaf.copy()
    while (too_long := tree.end[begins] >= inputs).any():  # An id may reach past the prompt's end.
        begins[too_long] = tree.parent[begins[too_long]]
    parent = np.where(previous_turn < 0, begins, first + previous_turn.astype(np.int64))
    computed = inputs + outputs - 1
    nodes = first + np.arange(len(inputs))
    return Tree(np.concatenate([tree.parent, parent]), np.concatenate([tree.end, computed]), nodes, computed)


class Pieces(NamedTuple):
    """The tree in KV blocks, cut so that every prompt's shared blocks end where a piece does.

    Piece 0 is the root, and holds no block.
    """

    parent: Indices
    end: Indices
    """The blocks from the start of a prompt to the end of this piece."""
    leaf: Indices
    """Each request's last piece."""


def pieces(tree: Tree, inputs: NDArray[np.int32], block_size: int, *, checkpoints: bool) -> Pieces:
    """A block belongs to the node that covers its last token. A checkpoint needs a piece that ends at it."""
    leaf, ends = tree.leaf, tree.end // block_size
    if len(ends) == 1:
        return Pieces(tree.parent, ends, np.zeros(len(leaf), np.int64))
    shared, span = np.minimum(ends[leaf], tree.tokens // block_size), int(ends.max()) + 1
    own, whole = leaf * span + shared, np.arange(len(ends)) * span + ends
    # A prompt that is cached to its last token computes its last block again, so that is a piece too.
    again = (shared * block_size == inputs) & (tree.tokens == inputs)
    inner = own[again] - 1
    if checkpoints:
        last = (inputs - 1) // block_size
        inner = (leaf * span + last)[last < shared]
    cuts = np.sort(np.concatenate([whole, own, inner]), kind="stable")
    cuts = cuts[np.diff(cuts, prepend=-1) > 0]  # Far quicker than np.unique, as nearly all were in order.
    node, end = np.divmod(cuts, span)
    firsts = np.flatnonzero(np.diff(node, prepend=-1))
    parent = np.arange(len(cuts)) - 1
    parent[firsts] = np.append(firsts[1:], len(cuts))[tree.parent] - 1
    return Pieces(parent, end, np.searchsorted(cuts, own))
