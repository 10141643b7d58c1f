"""The prefix cache of the compiled engine, kept by pieces of the prefix tree instead of by blocks.

A request releases its last block first, so a block is never evicted before those that follow it. The cached
blocks of a piece are therefore always its leading ones, and one count describes them. A request's own blocks,
past its shared ones, are one more piece.

Idle pieces form a ring through the root, oldest release first, and the root's `cached` counts their blocks.
Each tier of each rank is a lane. A piece's nodes of all lanes lie together, for the router to scan.
"""

from typing import NamedTuple

import numpy as np

from hwbed.sim.engine.compiled.state import Table
from hwbed.sim.engine.records import Record

PIECE = np.dtype([("parent", np.int64), ("end", np.int64)])
_NODE = np.dtype([("cached", np.int32), ("users", np.int32), ("older", np.int64), ("newer", np.int64)])


class Cache(NamedTuple):
    pieces: Table
    nodes: Table
    """Each piece's lanes, and then each request's own piece in each tier."""
    lanes: int
    lane: int
    own: int
    """The node of request 0's own piece in this tier."""


def blank_nodes(pieces: int, lanes: int, own_pieces: int) -> Table:
    nodes = np.zeros(pieces * lanes + own_pieces, _NODE)
    nodes["older"][:lanes] = nodes["newer"][:lanes] = np.arange(lanes)
    return nodes


def _unlink(c: Cache, number: int) -> None:
    node = c.nodes[number]
    c.nodes[node.older].newer = node.newer
    c.nodes[node.newer].older = node.older
    c.nodes[c.lane].cached -= node.cached


def _make_idle(c: Cache, number: int) -> None:
    node, root = c.nodes[number], c.nodes[c.lane]
    if node.cached:
        node.older, node.newer = root.older, c.lane
        c.nodes[root.older].newer = number
        root.older = number
        root.cached += node.cached


def evict_to(c: Cache, free_blocks: int) -> None:
    root = c.nodes[c.lane]
    while root.cached > free_blocks:
        number = root.newer
        lost = min(c.nodes[number].cached, root.cached - free_blocks)
        c.nodes[number].cached -= lost
        root.cached -= lost
        if c.nodes[number].cached == 0:
            _unlink(c, number)


def find(c: Cache, request: Record, most: int) -> tuple[int, int, int]:
    """Return the last piece that the request would share, the blocks that it hits, and those in use."""
    piece = last = request.piece
    blocks = in_use = 0
    while piece:
        node = c.nodes[piece * c.lanes + c.lane]
        blocks += node.cached
        in_use += node.cached if node.users else 0
        piece = c.pieces[piece].parent
    if blocks > most:
        in_use -= c.nodes[last * c.lanes + c.lane].users > 0
        last = c.pieces[last].parent
    return last, min(blocks + c.nodes[c.own + request.index].cached, most), in_use


def hold(c: Cache, request: Record) -> None:
    if c.nodes[c.own + request.index].cached:
        _unlink(c, c.own + request.index)
    piece = request.piece
    while piece:
        node = c.nodes[piece * c.lanes + c.lane]
        if node.cached and node.users == 0:
            _unlink(c, piece * c.lanes + c.lane)
        node.users += 1
        piece = c.pieces[piece].parent


def publish(c: Cache, request: Record, blocks: int) -> None:
    piece = request.piece
    while piece:
        node, parent = c.nodes[piece * c.lanes + c.lane], c.pieces[piece].parent
        node.cached = max(node.cached, min(blocks, c.pieces[piece].end) - c.pieces[parent].end)
        piece = parent


def release(c: Cache, request: Record, blocks: int) -> int:
    """Release a request that has `blocks` full blocks. Return how many of them others still use."""
    publish(c, request, blocks)
    piece, in_use = request.piece, 0
    c.nodes[c.own + request.index].cached = max(blocks - c.pieces[piece].end, 0)
    _make_idle(c, c.own + request.index)
    while piece:
        node = c.nodes[piece * c.lanes + c.lane]
        node.users -= 1
        if node.users:
            in_use += node.cached
        else:
            _make_idle(c, piece * c.lanes + c.lane)
        piece = c.pieces[piece].parent
    return in_use
