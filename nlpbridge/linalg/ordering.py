"""An elimination order with little fill, by approximate minimum degree (Amestoy, Davis and Duff).

Eliminating a node joins all its neighbours to each other. Instead of adding those edges, the node becomes a *clique*
that lists them, so the graph never grows. Each live node lists its cliques, and then the neighbours that no clique
covers. Nodes whose lists are equal are merged, and `weight` counts how many a node stands for.

    a - b - c, eliminating b:  clique b = [a, c];  a lists [b];  c lists [b];  a and c merge, with weight 2

The next node is one of least degree. Degrees are upper bounds that cost no more to update than the lists do.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nlpbridge.jit.subset import Bytes, Ints, Longs

NONE = -1
DENSE_FACTOR = 10  # a node with this times √n neighbours goes last: updating it at each step would be quadratic


class QuotientGraph(NamedTuple):
    size: int
    start: Longs  # of a node's list in `lists`, or of a clique's in `members`
    length: Ints  # of that list; NONE for a clique that another has absorbed
    clique_count: Ints  # how many of a node's list are cliques
    lists: Ints
    members: Ints
    capacity: int  # of `members`
    weight: Ints  # 0 once a node is eliminated, merged or set aside; negated while it is in the newest clique
    degree: Ints  # for a clique, the weight of its members
    first_of_degree: Ints
    after: Ints  # with `before`, links the nodes of one degree
    before: Ints  # a node that is in no such list has itself here
    outside: Longs  # per clique: the step's stamp, plus the weight of its members outside the newest clique
    seen: Longs
    first_of_hash: Ints
    same_hash: Ints
    hash_of: Ints
    follower: Ints  # links the nodes that were merged into one
    last_follower: Ints
    cliques: Ints  # in the order of their making
    order: Ints


def make_graph(size: int, starts: Longs, neighbours: Ints) -> QuotientGraph:
    """`neighbours` is overwritten. It has no duplicates and no diagonal."""

    def ints(value: int = 0) -> Ints:
        return np.full(size + 1, value, np.int32)

    capacity = 2 * (len(neighbours) + size)  # live cliques never hold more than the graph did
    return QuotientGraph(
        size=size,
        start=starts.copy(),
        length=np.diff(starts).astype(np.int32),
        clique_count=ints(),
        lists=neighbours,
        members=np.empty(capacity, np.int32),
        capacity=capacity,
        weight=ints(1),
        degree=ints(),
        first_of_degree=ints(NONE),
        after=ints(NONE),
        before=np.arange(size, dtype=np.int32),
        outside=np.zeros(size, np.int64),
        seen=np.zeros(size, np.int64),
        first_of_hash=ints(NONE),
        same_hash=ints(),
        hash_of=ints(),
        follower=ints(NONE),
        last_follower=np.arange(size, dtype=np.int32),
        cliques=ints(),
        order=np.empty(size, np.int32),
    )


def minimum_degree(graph: QuotientGraph, waits: Bytes) -> None:
    """Fill `graph.order`. A node that `waits`, having a zero diagonal, is taken only after one of its neighbours."""
    size, weight = graph.size, graph.weight
    remaining = _set_dense_nodes_aside(graph)
    for node in range(size):
        if weight[node] and not waits[node]:
            _enlist(graph, node)
    placed, steps, top, least, stamp, unlisted = 0, 0, 0, 0, 0, 0
    while placed < remaining:
        while least < size and graph.first_of_degree[least] == NONE:
            least += 1
        if least == size and remaining - placed <= size - remaining:
            _follow_dense_nodes(graph, placed, remaining)
            return
        if least == size:  # only waiting nodes are left
            while not weight[unlisted]:
                unlisted += 1
            pivot = unlisted
        else:
            pivot = graph.first_of_degree[least]
        if top + size > graph.capacity:
            top = _compact(graph, steps)
        graph.cliques[steps] = pivot
        steps += 1
        stamp += size + 1
        top = _form_clique(graph, pivot, top)
        _measure_older_cliques(graph, pivot, stamp)
        first, last = graph.start[pivot], top
        for at in range(first, last):
            _update_list(graph, graph.members[at], pivot, stamp)
        for at in range(first, last):
            _merge_equal_nodes(graph, graph.members[at], stamp)
        node = pivot
        while node != NONE:
            graph.order[placed] = node
            placed += 1
            node = graph.follower[node]
        least = min(least, _settle_degrees(graph, pivot, remaining - placed))
        top = first + graph.length[pivot]


def _set_dense_nodes_aside(graph: QuotientGraph) -> int:
    """They go to the end of the order. Returns how many other nodes there are."""
    remaining, dense = graph.size, max(16.0, float(DENSE_FACTOR) * math.sqrt(float(graph.size)))
    for node in range(graph.size - 1, -1, -1):
        graph.degree[node] = graph.length[node]
        if float(graph.length[node]) > dense:
            remaining -= 1
            graph.order[remaining], graph.weight[node] = node, 0
    return remaining


def _follow_dense_nodes(graph: QuotientGraph, placed: int, first_dense: int) -> None:
    """The nodes that still wait have only dense neighbours, and so must come after them."""
    for at in range(first_dense, graph.size):
        graph.order[placed] = graph.order[at]
        placed += 1
    for node in range(graph.size):
        if graph.weight[node]:
            graph.order[placed] = node
            placed += 1


def _enlist(graph: QuotientGraph, node: int) -> None:
    head = graph.first_of_degree[graph.degree[node]]
    graph.after[node], graph.before[node] = head, NONE
    graph.first_of_degree[graph.degree[node]] = node
    if head != NONE:
        graph.before[head] = node


def _delist(graph: QuotientGraph, node: int) -> None:
    before, after = graph.before[node], graph.after[node]
    if before == node:
        return
    if before == NONE:
        graph.first_of_degree[graph.degree[node]] = after
    else:
        graph.after[before] = after
    if after != NONE:
        graph.before[after] = before
    graph.before[node] = node


def _compact(graph: QuotientGraph, steps: int) -> int:
    top = 0
    for step in range(steps):
        clique = graph.cliques[step]
        first = graph.start[clique]
        graph.start[clique] = top
        for at in range(first, first + graph.length[clique]):
            graph.members[top] = graph.members[at]
            top += 1
    return top


def _form_clique(graph: QuotientGraph, pivot: int, first: int) -> int:
    """The pivot's neighbours, direct or through its cliques, which it absorbs. Returns the end of their list."""
    _delist(graph, pivot)
    graph.weight[pivot] = 0
    top, start = first, graph.start[pivot]
    neighbours = start + graph.clique_count[pivot]
    for at in range(start, neighbours):
        clique = graph.lists[at]
        top = _take(graph, graph.members, graph.start[clique], graph.start[clique] + graph.length[clique], top)
        graph.length[clique] = NONE
    top = _take(graph, graph.lists, neighbours, start + graph.length[pivot], top)
    graph.start[pivot], graph.length[pivot] = first, top - first
    return top


def _take(graph: QuotientGraph, nodes: Ints, first: int, last: int, top: int) -> int:
    for at in range(first, last):
        node = nodes[at]
        if graph.weight[node] > 0:
            graph.weight[node] = -graph.weight[node]
            _delist(graph, node)
            graph.members[top] = node
            top += 1
    return top


def _measure_older_cliques(graph: QuotientGraph, pivot: int, stamp: int) -> None:
    for at in range(graph.start[pivot], graph.start[pivot] + graph.length[pivot]):
        node = graph.members[at]
        for entry in range(graph.start[node], graph.start[node] + graph.clique_count[node]):
            clique = graph.lists[entry]
            so_far = graph.outside[clique]
            graph.outside[clique] = (so_far if so_far >= stamp else stamp + graph.degree[clique]) + graph.weight[node]


def _update_list(graph: QuotientGraph, node: int, pivot: int, stamp: int) -> None:
    """Drop what the pivot's clique covers, add that clique, and bound the node's degree outside it."""
    lists, first = graph.lists, graph.start[node]
    kept, degree, digest = first, 0, 0
    for at in range(first, first + graph.clique_count[node]):
        clique = lists[at]
        if graph.outside[clique] == stamp:
            graph.length[clique] = NONE
        if graph.length[clique] != NONE:
            degree += graph.outside[clique] - stamp
            lists[kept] = clique
            kept, digest = kept + 1, digest + clique
    neighbours = kept
    for at in range(first + graph.clique_count[node], first + graph.length[node]):
        other = lists[at]
        if graph.weight[other] > 0:
            degree += graph.weight[other]
            lists[kept] = other
            kept, digest = kept + 1, digest + other
    if kept == first:  # it has no other neighbours, so eliminating it now adds no fill
        _merge(graph, pivot, node)
        return
    # The pivot, or a clique that it absorbed, has left the list, so there is room.
    lists[kept] = lists[neighbours]
    lists[neighbours] = pivot
    graph.clique_count[node], graph.length[node] = neighbours - first + 1, kept - first + 1
    graph.degree[node] = min(graph.degree[node], degree)
    digest %= graph.size
    graph.hash_of[node], graph.same_hash[node] = digest, graph.first_of_hash[digest]
    graph.first_of_hash[digest] = node


def _merge(graph: QuotientGraph, leader: int, node: int) -> None:
    graph.follower[graph.last_follower[leader]] = node
    graph.last_follower[leader] = graph.last_follower[node]
    graph.weight[node] = 0


def _merge_equal_nodes(graph: QuotientGraph, member: int, stamp: int) -> None:
    """Among the nodes that share this one's hash."""
    if not graph.weight[member]:
        return
    node = graph.first_of_hash[graph.hash_of[member]]
    graph.first_of_hash[graph.hash_of[member]] = NONE
    while node != NONE and graph.same_hash[node] != NONE:
        if graph.weight[node]:
            mark, length = stamp + node, graph.length[node]
            for at in range(graph.start[node], graph.start[node] + length):
                graph.seen[graph.lists[at]] = mark
            other = graph.same_hash[node]
            while other != NONE:
                if graph.weight[other] and graph.length[other] == length and _all_seen(graph, other, mark):
                    graph.weight[node] += graph.weight[other]
                    _merge(graph, node, other)
                other = graph.same_hash[other]
        node = graph.same_hash[node]


def _all_seen(graph: QuotientGraph, node: int, mark: int) -> int:
    for at in range(graph.start[node], graph.start[node] + graph.length[node]):
        if graph.seen[graph.lists[at]] != mark:
            return 0
    return 1


def _settle_degrees(graph: QuotientGraph, pivot: int, remaining: int) -> int:
    """Drop the merged nodes from the pivot's clique, and list the others again. Returns their least degree."""
    first = graph.start[pivot]
    kept, total, least = first, 0, graph.size
    for at in range(first, first + graph.length[pivot]):
        node = graph.members[at]
        if graph.weight[node]:
            graph.weight[node] = -graph.weight[node]
            total += graph.weight[node]
            graph.members[kept] = node
            kept += 1
    graph.length[pivot], graph.degree[pivot] = kept - first, total
    for at in range(first, kept):
        node = graph.members[at]
        graph.degree[node] = min(graph.degree[node] + total, remaining) - graph.weight[node]
        least = min(least, graph.degree[node])
        _enlist(graph, node)
    return least
