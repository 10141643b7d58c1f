"""The prefix cache of the compiled engine, kept by pieces of the prefix tree instead of by blocks.

A request releases its last block first, so a block is never evicted before those that follow it. The cached
blocks of a piece are therefore always its leading ones, and one count describes them. A request's own blocks,
past its shared ones, are one more piece.

Idle pieces form a ring through the root, oldest release first, and the root's `cached` counts their pages.
Each tier of each rank is a lane. A piece's nodes of all lanes lie together, for the router to scan.

With checkpoints, a second half of the nodes mirrors the first, and joins the same rings. There `cached` is
the pages of the checkpoint at a piece's end, or of a request's own, and `users` the blocks that it follows.
"""

from typing import NamedTuple

import numpy as np

from hwbed.sim.cost.pages import checkpoint_pages
from hwbed.sim.engine.compiled.state import Table
from hwbed.sim.engine.records import Record

PIECE = np.dtype([("parent", np.int64), ("end", np.int64)])
NODE = np.dtype([("cached", np.int64), ("older", np.int64), ("newer", np.int64), ("users", np.int32)])


class Cache(NamedTuple):
    pieces: Table
    nodes: Table
    """Each piece's lanes, and then each request's own piece in each tier."""
    lanes: int
    lane: int
    own: int
    """The node of request 0's own piece in this tier."""
    mirror: int
    """The first node of a checkpoint."""
    block_pages: int


def blank_nodes(count: int, lanes: int, checkpoints: bool) -> Table:
    nodes = np.zeros(2 * count if checkpoints else count, NODE)
    nodes["older"][:lanes] = nodes["newer"][:lanes] = np.arange(lanes)
    return nodes


def _unit_pages(c: Cache, number: int) -> int:
    return c.block_pages if number < c.mirror else 1


def _unlink(c: Cache, number: int) -> None:
    node = c.nodes[number]
    c.nodes[node.older].newer = node.newer
    c.nodes[node.newer].older = node.older
    c.nodes[c.lane].cached -= node.cached * _unit_pages(c, number)


def _make_idle(c: Cache, number: int) -> None:
    node, root = c.nodes[number], c.nodes[c.lane]
    if node.cached:
        node.older, node.newer = root.older, c.lane
        c.nodes[root.older].newer = number
        root.older = number
        root.cached += node.cached * _unit_pages(c, number)


def evict_to(c: Cache, pages: int) -> None:
    root = c.nodes[c.lane]
    while root.cached > pages:
        number = root.newer
        lost, unit = c.nodes[number].cached, _unit_pages(c, number)
        if number < c.mirror:
            lost = min(lost, (root.cached - pages + unit - 1) // unit)
        c.nodes[number].cached -= lost
        root.cached -= lost * unit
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


def resumable(c: Cache, request: Record, blocks: int) -> int:
    """Return how many of these cached blocks a request can skip."""
    if c.mirror == len(c.nodes):
        return blocks
    own, piece = c.nodes[c.mirror + c.own + request.index], request.piece
    most = own.users if own.cached and own.users <= blocks else 0
    while c.pieces[piece].end > most:
        if c.pieces[piece].end <= blocks and c.nodes[c.mirror + piece * c.lanes + c.lane].cached:
            most = c.pieces[piece].end
        piece = c.pieces[piece].parent
    return int(most)


def _drop(c: Cache, number: int) -> None:
    if c.nodes[number].cached:
        _unlink(c, number)
        c.nodes[number].cached = 0


def keep_checkpoint(c: Cache, layout: Record, request: Record, blocks: int) -> None:
    if blocks == 0 or not layout.checkpoints:
        return
    number, piece = c.mirror + c.own + request.index, request.piece
    _drop(c, number)
    while c.pieces[c.pieces[piece].parent].end >= blocks:
        piece = c.pieces[piece].parent
    if c.pieces[piece].end == blocks:
        number = c.mirror + piece * c.lanes + c.lane
        _drop(c, number)
    c.nodes[number].cached, c.nodes[number].users = checkpoint_pages(layout, blocks), blocks
    _make_idle(c, number)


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
