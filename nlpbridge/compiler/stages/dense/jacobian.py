"""A dense stage's Jacobian: its pattern, and the cheapest of tangents and backward passes for its values."""

from __future__ import annotations

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.stages.colouring import Colouring
from nlpbridge.compiler.stages.dense import by_sample, reach, sparsity
from nlpbridge.compiler.stages.dense.forward_mode import ForwardMode, Route, are_few, room_for_tangents
from nlpbridge.compiler.stages.dense.operations import Operations
from nlpbridge.compiler.stages.dense.ops import OpaqueCall
from nlpbridge.compiler.stages.dense.point import PointCache
from nlpbridge.nlp import Indices, Mask, Structure
from nlpbridge.pytorch.autograd_products import flat

# The route by sample must promise to be this many times cheaper than the others, and to fill this share of its rows.
LEAST_GAIN, LEAST_FILL = 4, 0.25


def jacobian_route(forward: ForwardMode, wanted: Mask, is_network: bool) -> Route:
    """Choose how to compute the Jacobian, with at least the wanted rows."""
    operations, rows = forward.operations, np.flatnonzero(wanted)
    every = operations.region.outputs
    starts = accumulate((node.size for node in every), initial=0)
    outputs = {node: at for node, at in zip(every, starts, strict=False) if wanted[at : at + node.size].any()}
    needed = operations.needed_by(outputs)
    if (route := _by_sample(operations, outputs, rows)) is not None:
        return route
    if is_network and len(rows) and (structure := _pattern_of_long_rows(operations, rows, len(wanted))) is not None:
        return Route(structure, "Jacobian by backward passes, as its rows are few and long")
    try:
        storage = forward.plan(outputs)
    except sparsity.TooManyColumns:
        if len(rows) > reach.BITS**2:  # following so many rows is slow, so first see that dense ones would fit
            check_size(len(rows) * len(operations.input_columns(outputs)), order=1)
        structure = _pattern_of_rows(operations, rows)
        return Route(structure, "Jacobian by backward passes, as its entries depend on too many inputs to list")
    structure, picks = _entries(forward, outputs)
    # The tangent of a custom Function takes a backward pass through it for each of its results.
    custom = [op.node.shape[1] for op in needed if isinstance(op, OpaqueCall) and op.node.data.gradcheck]
    if (passes := max(custom, default=0)) > 2 * len(rows):
        return Route(structure, f"Jacobian by backward passes, as tangents take {passes} through a custom Function")
    if not are_few(storage):
        colouring = Colouring(*structure, len(wanted), False, operations.device)
        # A backward pass reads and writes each tensor about once.
        limit = min(room_for_tangents(), 2 * colouring.passes * sum(op.node.size for op in needed))
        if storage > limit:
            reason = f"tangents take {storage} numbers, over {limit}"
            return Route(structure, f"Jacobian by backward passes, as {reason}", colouring=colouring)
    forward.kept.update(op.node for op in needed)

    def compute(point: PointCache) -> Tensor:
        forward.begin(point)
        for op in needed:
            forward.add_tangent(op, point)
        return flat([point.tangents[node].reshape(-1)[pick] for node, pick in picks.items()])

    return Route(structure, f"Jacobian of {len(structure[0])} entries from tangents of {storage} numbers", compute)


def _by_sample(operations: Operations, outputs: dict[Node, int], rows: Indices) -> Route | None:
    """The route for many rows that each depend on many of the same inputs, as a fit of a network's weights has."""
    width, size = sum(node.size for node in operations.active_inputs), sum(op.node.size for op in operations.ops)
    otherwise = min(len(rows), width) * size  # a backward pass for each row, or a tangent for each input
    most_work = min(otherwise // LEAST_GAIN, room_for_tangents())
    if are_few(otherwise) or size + len(rows) * width > most_work:
        return None
    few = rows[:: -(-len(rows) // reach.BITS)]
    if len(_pattern_of_rows(operations, few)[0]) < LEAST_FILL * len(few) * width:
        return None
    if (passes := by_sample.plan_passes(operations, outputs, most_work)) is None:
        return None
    structure, computed = _pattern_of_rows(operations, rows), np.concatenate([each.rows for each in passes])
    order = np.argsort(computed)
    places = order[np.searchsorted(computed, structure[0], sorter=order)] * width + structure[1]
    picks = torch.from_numpy(places).to(operations.device)

    def compute(point: PointCache) -> Tensor:
        return flat([each.jacobian(point) for each in passes]).index_select(0, picks)

    return Route(structure, f"Jacobian of {len(places)} entries, by sample in {len(passes)} backward passes", compute)


def _entries(forward: ForwardMode, starts: dict[Node, int]) -> tuple[Structure, dict[Node, Tensor]]:
    """The pattern of the outputs that start at these rows, and where its entries are in each one's flat tangent."""
    rows, cols, picks = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)], {}
    for node in filter(forward.columns.__contains__, starts):
        own = forward.columns[node]
        check_size(int((own != sparsity.UNUSED).sum()) * (forward.size_of(node) // own.size), order=1)
        columns = np.broadcast_to(own, (*node.shape, own.shape[-1])).reshape(node.size, -1)
        entry, direction = np.nonzero(columns != sparsity.UNUSED)
        rows.append(starts[node] + entry)
        cols.append(columns[entry, direction])
        picks[node] = torch.from_numpy(direction * node.size + entry).to(forward.operations.device)
    return (np.concatenate(rows), np.concatenate(cols)), picks


def _pattern_of_rows(operations: Operations, rows: Indices) -> Structure:
    found: list[Indices] = []
    for first in range(0, len(rows), reach.BITS):
        chosen = rows[first : first + reach.BITS]
        found += reach.reached(operations.differentiated, operations.region.outputs, chosen, operations.active_inputs)
        check_size(sum(map(len, found)), order=1, at_least=len(found) < len(rows))
    return np.repeat(rows, [len(columns) for columns in found]), np.concatenate(found)


def _pattern_of_long_rows(operations: Operations, rows: Indices, height: int) -> Structure | None:
    """The pattern, if a sample of rows shows that backward passes would be under half as many as tangent directions."""
    few = _pattern_of_rows(operations, rows[:: -(-len(rows) // reach.BITS)])
    directions = np.bincount(few[0]).max(initial=0)
    if len(rows) > reach.BITS:
        return _pattern_of_rows(operations, rows) if 2 * len(rows) < directions else None
    return few if 2 * Colouring(*few, height, False, operations.device).passes < directions else None
