"""The prefix cache of the compiled engine, kept by pieces of the prefix tree instead of by blocks.

A request releases its last block first, so a block is never evicted before those that follow it. The cached
blocks of a piece are therefore always its leading ones, and one count describes them. A request's own blocks,
past its shared ones, are one more piece.

Idle pieces form a ring through the root, oldest release first. Their blocks count as free, so allocation
ignores the cache. `evict_to` catches up before anything reads the cache or adds to the free blocks.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.sim.traffic.prefixes import Pieces

_NODE = np.dtype([(name, np.int32) for name in ("cached", "users", "older", "newer")])


class Cache(NamedTuple):
    tree: Pieces
    nodes: NDArray[np.void]
    """Each replica's pieces in turn, then each request's own. Empty where there is no cache."""
    root: int
    """Where this replica's pieces start. Its `cached` counts the idle blocks."""
    own: int
    """Where the requests' own pieces start."""


def blank_cache(tree: Pieces, replicas: int) -> Cache:
    size = len(tree.end)
    nodes = np.zeros(replicas * size + len(tree.leaf), _NODE)
    roots = np.arange(replicas if size else 0) * size
    nodes["older"][roots] = nodes["newer"][roots] = roots
    return Cache(tree, nodes, 0, replicas * size)


def _unlink(c: Cache, number: int) -> None:
    node = c.nodes[number]
    c.nodes[node["older"]]["newer"] = node["newer"]
    c.nodes[node["newer"]]["older"] = node["older"]
    c.nodes[c.root]["cached"] -= node["cached"]


def _make_idle(c: Cache, number: int) -> None:
    node, root = c.nodes[number], c.nodes[c.root]
    if node["cached"]:
        node["older"], node["newer"] = root["older"], c.root
        c.nodes[root["older"]]["newer"] = number
        root["older"] = number
        root["cached"] += node["cached"]


def evict_to(c: Cache, free_blocks: int) -> None:
    root = c.nodes[c.root]
    while root["cached"] > free_blocks:
        number = root["newer"]
        lost = min(c.nodes[number]["cached"], root["cached"] - free_blocks)
        c.nodes[number]["cached"] -= lost
        root["cached"] -= lost
        if c.nodes[number]["cached"] == 0:
            _unlink(c, number)


def leading(c: Cache, piece: int) -> tuple[int, int]:
    """Return the blocks that are cached on the way to a piece, and how many of them are in use."""
    blocks = in_use = 0
    while piece:
        node = c.nodes[c.root + piece]
        blocks += node["cached"]
        in_use += node["cached"] if node["users"] else 0
        piece = c.tree.parent[piece]
    return blocks, in_use


def find(c: Cache, request: int, most: int) -> tuple[int, int, int]:
    """Return the last piece that the request would share, the blocks that it hits, and those in use."""
    piece = c.tree.leaf[request]
    blocks, in_use = leading(c, piece)
    if blocks > most:
        in_use -= c.nodes[c.root + piece]["users"] > 0
        piece, blocks = c.tree.parent[piece], most
    return piece, blocks + c.nodes[c.own + request]["cached"], in_use


def hold(c: Cache, request: int, piece: int) -> None:
    c.tree.leaf[request] = piece
    if c.nodes[c.own + request]["cached"]:
        _unlink(c, c.own + request)
    while piece:
        node = c.nodes[c.root + piece]
        if node["cached"] and node["users"] == 0:
            _unlink(c, c.root + piece)
        node["users"] += 1
        piece = c.tree.parent[piece]


def publish(c: Cache, request: int, blocks: int) -> None:
    piece = c.tree.leaf[request]
    while piece:
        node, parent = c.nodes[c.root + piece], c.tree.parent[piece]
        node["cached"] = max(node["cached"], min(blocks, c.tree.end[piece]) - c.tree.end[parent])
        piece = parent


def release(c: Cache, request: int, blocks: int) -> int:
    """Release a request that has `blocks` full blocks. Return how many of them others still use."""
    piece, in_use = c.tree.leaf[request], 0
    c.nodes[c.own + request]["cached"] = max(blocks - c.tree.end[piece], 0)
    _make_idle(c, c.own + request)
    while piece:
        node = c.nodes[c.root + piece]
        node["users"] -= 1
        if node["users"]:
            in_use += node["cached"]
        else:
            _make_idle(c, c.root + piece)
        piece = c.tree.parent[piece]
    return in_use
