"""A dense stage's Hessian: its pattern, and the cheaper of blocks (blocks.py) and backward passes for its values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from nlpbridge.compiler.autodiff import triplets
from nlpbridge.compiler.autodiff.triplets import check_size, pattern_of
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.lowering.costs import BLAS_GAIN, pass_cost
from nlpbridge.compiler.stages.colouring import Colouring
from nlpbridge.compiler.stages.dense import reach, sparsity
from nlpbridge.compiler.stages.dense.blocks import HessianBlocks, blocks_of, curved_operands
from nlpbridge.compiler.stages.dense.forward_mode import ForwardMode, Route, are_few, room_for_tangents
from nlpbridge.compiler.stages.dense.operations import Operations
from nlpbridge.compiler.stages.dense.ops import DenseOp
from nlpbridge.compiler.stages.dense.point import PointCache
from nlpbridge.compiler.stages.dense.tangents import TangentPlan
from nlpbridge.compiler.stages.dense.tape import last_reads
from nlpbridge.compiler.stages.stage import full_triangle
from nlpbridge.jit.subset import Ints
from nlpbridge.nlp import Indices, Structure
from nlpbridge.pytorch.faults import quote_line

# The most entries of blocks whose places are listed, and the bytes for each while that is done.
MAX_BLOCK_ENTRIES, BYTES_PER_BLOCK_ENTRY = 50_000_000, 50
# Finding the pattern of blocks with more entries than this would take over ten seconds, so it is taken to be dense.
MAX_VISITED_ENTRIES = 2_000_000_000
ENTRIES_AT_ONCE = 4_000_000  # of a pattern that is found piece by piece
# A pass for a row of the Hessian goes through the forward pass and the backward pass.
PASSES_PER_ROW = 2
SLOW = 20_000_000_000  # scalar operations: a Hessian that takes about ten seconds


def hessian_route(forward: ForwardMode, curved: Sequence[DenseOp], is_network: bool) -> Route:
    """Choose how to compute the Hessian. `curved` are the operations that have a second derivative."""
    operations = forward.operations
    operands = [operand for op in curved for operand in curved_operands(op)]
    if is_network and curved:
        _check_first_block(operations, curved[-1])
    try:
        storage = forward.plan(operands)
        terms = {op: list(blocks_of(op, forward.columns)) for op in curved}
        layouts = list({blocks.layout: blocks for own in terms.values() for blocks in own}.values())
        if (listed := sum(blocks.size for blocks in layouts)) > MAX_VISITED_ENTRIES:
            raise sparsity.TooManyColumns
    except sparsity.TooManyColumns:
        return Route(
            full_triangle(operations.input_columns(operands)),
            "Hessian by backward passes, as its entries depend on too many inputs to list",
            warning=_slow_warning(curved, "taken to be dense, and computed row by row"),
        )
    sweep = _Sweep(operations.differentiated, operations.needed_by(operands), terms)
    if not are_few(max(storage, listed)):
        width = sum(node.size for node in operations.active_inputs)
        structure = _triangle_of(layouts, width)
        colouring = Colouring(*structure, width, True, operations.device)
        by_passes = PASSES_PER_ROW * colouring.passes * pass_cost(n for n in operations.region.nodes if n.active)
        storage = sweep.peak(forward.plans)
        if reason := _against_blocks(storage, listed, is_slower=by_passes < sweep.cost(forward.plans)):
            warning = _slow_warning(curved, "computed row by row") if by_passes > SLOW else ""
            return Route(structure, f"Hessian by backward passes, as {reason}", None, colouring, warning)
    structure, compute = _from_blocks(forward, sweep, layouts)
    return Route(structure, f"Hessian of {len(structure[0])} entries from tangents of {storage} numbers", compute)


def _check_first_block(operations: Operations, op: DenseOp) -> None:
    """Refuse a Hessian that this operation's first entry alone makes too large, before tangents are planned."""
    pair = (curved_operands(op) * 2)[:2]
    rows, cols = reach.reached(operations.needed_by(pair), pair, np.array([0, pair[0].size]), operations.active_inputs)
    check_size(len(rows) * len(cols) // 2, order=2, at_least=True)


def _against_blocks(storage: int, listed: int, is_slower: bool) -> str:
    """The reason to take backward passes instead, if there is one."""
    if storage > (limit := room_for_tangents()):
        return f"tangents take {storage} numbers, over {limit}"
    if listed > min(MAX_BLOCK_ENTRIES, triplets.memory_at_hand() // (2 * BYTES_PER_BLOCK_ENTRY)):
        return f"its blocks have {listed} entries"
    return "those cost less than tangents" if is_slower else ""


def _slow_warning(ops: Sequence[DenseOp], route: str) -> str:
    line = max((op.node for op in ops), key=lambda node: node.size).line
    return (
        f"The tensors at {quote_line(line)} depend on too many variables to carry all their derivatives at once, "
        f"so their Hessian is {route}, which is slow. "
        'A smaller batch or hessian="limited-memory" may be faster.'
    )


def _from_blocks(
    forward: ForwardMode, sweep: _Sweep, layouts: Sequence[HessianBlocks]
) -> tuple[Structure, Callable[[PointCache, Tensor], Tensor]]:
    """`layouts` has one of the sweep's blocks for each different layout."""
    (rows, cols), slots = _slots_of(layouts)
    device = forward.operations.device
    by_layout = {blocks.layout: torch.from_numpy(own).to(device) for blocks, own in zip(layouts, slots, strict=True)}
    placed = {op: [(blocks, by_layout[blocks.layout]) for blocks in own] for op, own in sweep.terms.items()}
    # An entry of a block and its transpose fall on one place of the lower triangle only if that is on the diagonal.
    doubling = torch.from_numpy(1.0 + (rows == cols)).to(device)

    def compute(point: PointCache, seed: Tensor) -> Tensor:
        adjoints, sums = forward.operations.backward(point, seed, keep=True), seed.new_zeros(len(rows) + 1)
        forward.begin(point)
        for op, dropped in zip(sweep.ops, sweep.dropped, strict=True):
            if op in sweep.carried:
                forward.add_tangent(op, point)
            for blocks, places in placed.get(op, ()):
                sums.scatter_add_(0, places, blocks.compute(point, adjoints[op.node]).reshape(-1))
            for node in dropped:
                if node not in forward.kept:
                    point.tangents.pop(node, None)
        return sums[:-1] * doubling

    return (rows, cols), compute


class _Sweep:
    """The order of a Hessian's work: at each operation its tangent, then its blocks, then dropping used-up tangents.

    `carried` are the operations whose tangents the blocks need.
    """

    def __init__(
        self,
        every: Sequence[DenseOp],
        carried: Sequence[DenseOp],
        terms: Mapping[DenseOp, list[HessianBlocks]],
    ) -> None:
        self.carried, self.terms = set(carried), terms
        self.ops = [op for op in every if op in self.carried or op in terms]
        self.dropped = last_reads([[*op.active, op.node] for op in self.ops])

    def peak(self, plans: Mapping[Node, TangentPlan]) -> int:
        """The most entries of tangents and temporaries at one time."""
        alive: dict[Node, int] = {}
        total = most = 0
        for op, dropped in zip(self.ops, self.dropped, strict=True):
            scratch = [blocks.scratch + blocks.size for blocks in self.terms.get(op, ())]
            if op in self.carried and op.node in plans:
                alive[op.node] = op.node.size * plans[op.node].columns.shape[-1]
                total += alive[op.node]
                scratch.append(plans[op.node].scratch)
            most = max(most, total + max(scratch, default=0))
            total -= sum(alive.get(node, 0) for node in dropped)
        return most

    def cost(self, plans: Mapping[Node, TangentPlan]) -> int:
        """In scalar operations, like `pass_cost`."""
        planned = [op.node for op in self.carried if op.node in plans]
        carrying = sum(pass_cost([node]) * plans[node].columns.shape[-1] for node in planned)
        terms = [blocks for own in self.terms.values() for blocks in own]
        return carrying + sum(2 * blocks.products // BLAS_GAIN + blocks.scratch + 4 * blocks.size for blocks in terms)


def _slots_of(terms: Sequence[HessianBlocks]) -> tuple[Structure, Sequence[Indices]]:
    """The lower triangle that the blocks fill, and each entry's place in it. Padding goes just past its end."""
    larger = [np.maximum(blocks.rows[:, :, None], blocks.cols[:, None, :]).reshape(-1) for blocks in terms]
    smaller = [np.minimum(blocks.rows[:, :, None], blocks.cols[:, None, :]).reshape(-1) for blocks in terms]
    rows, cols = (np.concatenate([np.zeros(0, np.int32), *side]) for side in (larger, smaller))
    used = rows != sparsity.UNUSED
    structure, places = pattern_of(rows[used], cols[used])
    check_size(len(structure[0]), order=2)
    slots = np.full(len(rows), len(structure[0]), np.int64)
    slots[used] = places
    return structure, np.split(slots, np.cumsum([blocks.size for blocks in terms], dtype=int))[:-1]


def _triangle_of(terms: Sequence[HessianBlocks], width: int) -> Structure:
    """The same triangle, without listing the blocks' entries. It is refused as soon as it is seen to be too large."""

    def incidence(lists: Ints) -> sp.csr_array:
        block, place = np.nonzero(lists != sparsity.UNUSED)
        return sp.csr_array((np.ones(len(block), bool), (block, lists[block, place])), (len(lists), width))

    rows, cols = [incidence(blocks.rows) for blocks in terms], [incidence(blocks.cols) for blocks in terms]
    left, right = sp.vstack(rows + cols).T.tocsr(), sp.vstack(cols + rows, "csr")
    longest = np.minimum(left @ np.diff(right.indptr).astype(np.int64), width)
    starts = np.flatnonzero(np.diff(np.cumsum(longest) // ENTRIES_AT_ONCE, prepend=-1)).tolist()
    found, count = [], 0
    for start, stop in zip(starts, [*starts[1:], width], strict=True):
        piece = sp.tril(left[start:stop] @ right, start, "csr").tocoo()
        count += piece.nnz
        check_size(count, order=2, at_least=stop < width)
        found.append((start + piece.row, piece.col))
    return np.concatenate([piece[0] for piece in found]), np.concatenate([piece[1] for piece in found])
