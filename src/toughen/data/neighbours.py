"""Search millions of signatures for close ones, with a forest of random projection trees.

Each tree halves the points until few are left, however alike they are, and only those are compared. All arithmetic
is on whole numbers that float32 holds exactly, so the answer is the same on every machine.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from toughen.data.signatures import Signatures

_TREES = 8
_LEAF_SIZE = 256
_FEW_QUERIES = 1024  # comparing so few with every point is quicker than growing the trees
_POINTS_AT_ONCE = 4096
_ROW_BITS = 32

type Rows = NDArray[np.int64]


def nearest_neighbours(points: Signatures, count: int, horizon: int) -> tuple[Rows, Rows, NDArray[np.float32]]:
    """Find the nearest `count` other points of each point, as far as `horizon`.

    Returns:
        The rows of the points that have such a neighbour; the neighbours' rows, nearest first; and their
        distances, which are infinite where there are fewer than `count`.
    """
    # A key holds a squared distance above a row, so that sorting keys sorts by distance and breaks ties.
    absent = horizon**2 << _ROW_BITS
    keys = np.full((len(points), count), absent)
    for leaf in _leaves(points):
        squared = _squared_distances(points[leaf], points[leaf])
        np.fill_diagonal(squared, horizon**2)
        has_neighbour = squared.min(1) < horizon**2
        rows = leaf[has_neighbour]
        found = squared[has_neighbour].astype(np.int64) << _ROW_BITS | leaf
        merged = np.sort(np.concatenate([keys[rows], found], 1))[:, : 2 * count]
        merged[:, 1:][merged[:, 1:] == merged[:, :-1]] = absent  # an earlier tree found it too
        keys[rows] = np.sort(merged)[:, :count].clip(max=absent)

    rows = np.flatnonzero(keys[:, 0] < absent)
    keys = keys[rows]
    distances = np.sqrt(keys >> _ROW_BITS, dtype=np.float32)
    distances[keys == absent] = np.inf
    keys &= (1 << _ROW_BITS) - 1
    return rows, keys, distances


def is_within(queries: Signatures, centres: Signatures, radii: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return whether each query is closer to some centre than that centre's radius."""
    queries, positions = np.unique(queries, axis=0, return_inverse=True)
    squared_radii = radii.astype(np.float32) ** 2
    found = np.zeros(len(queries), bool)
    for query_rows, centre_rows in _blocks_to_compare(queries, centres):
        squared = _squared_distances(queries[query_rows], centres[centre_rows])
        found[query_rows] |= (squared < squared_radii[centre_rows]).any(1)
    return found[positions.ravel()]


def _blocks_to_compare(queries: Signatures, centres: Signatures) -> Iterator[tuple[Rows, Rows]]:
    if len(queries) <= _FEW_QUERIES:
        for start in range(0, len(centres), _POINTS_AT_ONCE):
            yield np.arange(len(queries)), np.arange(start, min(start + _POINTS_AT_ONCE, len(centres)))
        return
    for leaf in _leaves(np.concatenate([queries, centres])):
        is_query = leaf < len(queries)
        yield leaf[is_query], leaf[~is_query] - len(queries)


def _leaves(points: Signatures) -> Iterator[Rows]:
    """Yield small sets of rows. Two close points very likely share one."""
    trees = _TREES if len(points) > _LEAF_SIZE else 1
    for tree in range(trees):
        nodes = [np.arange(len(points))]
        while nodes:
            rows = nodes.pop()
            if len(rows) <= _LEAF_SIZE:
                yield rows
            else:
                nodes.extend(_halves(points, rows, tree))


def _halves(points: Signatures, rows: Rows, tree: int) -> tuple[Rows, Rows]:
    """Cut the rows at their median along the line through two of them. Each tree takes another two."""
    values = points.take(rows, 0).astype(np.float32)
    stride = len(rows) // (2 * _TREES)
    direction = values[tree * stride] - values[(tree + _TREES) * stride]
    keys = (values @ direction).astype(np.int64) << _ROW_BITS | rows
    middle = len(rows) // 2
    is_below = keys < np.partition(keys, middle)[middle]
    return rows[is_below], rows[~is_below]


def _squared_distances(first: Signatures, second: Signatures) -> NDArray[np.float32]:
    left = first.astype(np.float32)
    right = second.astype(np.float32)
    squared: NDArray[np.float32] = -2 * left @ right.T
    squared += np.square(left).sum(1)[:, None]
    squared += np.square(right).sum(1)
    return squared
