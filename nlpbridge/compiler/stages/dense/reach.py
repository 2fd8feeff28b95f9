"""Which inputs of a dense stage a few chosen entries depend on: sparsity by propagating bits backwards.

Each chosen entry has one bit of a 64-bit word, and every entry that it is computed from gets that bit too. So 64 rows
of a pattern cost about one backward pass, however many inputs there are. sparsity.py works forwards, and costs one
pass for each input of an entry, which suits many rows of few inputs. An axis along which the words do not change may
have length 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.stages.dense.ops import DenseOp
from nlpbridge.nlp import Indices

Words = NDArray[np.uint64]

BITS = 64


def reached(ops: Sequence[DenseOp], chosen: Sequence[Node], entries: Indices, inputs: Sequence[Node]) -> list[Indices]:
    """For each of up to BITS different entries of the joined `chosen` nodes, its columns among the joined `inputs`."""
    bits = np.uint64(1) << np.arange(len(entries), dtype=np.uint64)
    joined = np.zeros(sum(node.size for node in chosen), np.uint64)
    joined[entries] = bits
    words: dict[Node, Words] = {}
    for node, part in _split(joined, chosen):
        words[node] = words.get(node, np.uint64(0)) | part
    for op in reversed(ops):
        if op.node in words:
            for operand, part in _of_operands(op, words.pop(op.node)):
                words[operand] = words[operand] | part if operand in words else part
    found = np.concatenate([_whole(words, node).reshape(-1) for node in inputs])
    marked = np.flatnonzero(found)
    return [marked[found[marked] & bit != 0] for bit in bits]


def _whole(words: Mapping[Node, Words], node: Node) -> Words:
    return np.broadcast_to(words.get(node, np.uint64(0)), node.shape)


def _split(joined: Words, nodes: Sequence[Node]) -> Iterator[tuple[Node, Words]]:
    for node, part in zip(
        nodes, np.split(joined, np.cumsum([node.size for node in nodes[:-1]], dtype=int)), strict=True
    ):
        yield node, part.reshape(node.shape)


def _merged(words: Words, axes: Sequence[int]) -> Words:
    return np.bitwise_or.reduce(words, tuple(axes), keepdims=True) if axes else words


def _of_operands(op: DenseOp, words: Words) -> Iterator[tuple[Node, Words]]:
    node, first = op.node, op.operands[0]
    match node.kind:
        case Kind.ELEMENTWISE:
            for operand in op.active:
                added = node.ndim - operand.ndim
                own = _merged(words, [k for k, length in enumerate((1,) * added + operand.shape) if length == 1])
                yield operand, np.reshape(own, np.shape(own)[added:])
        case Kind.VIEW:
            base, steps = np.zeros(first.shape, np.uint64), node.data.steps
            own = _merged(words, [axis for axis, step in enumerate(steps) if not step])
            shape = views.without_repeats(node)
            _mark(views.strided(base, shape, node.data), np.broadcast_to(own, shape))
            yield first, base
        case Kind.GATHER:
            joined = np.zeros(sum(operand.size for operand in op.operands), np.uint64)
            positions = views.joined_positions(op.operands, node.data)
            np.bitwise_or.at(joined, positions, np.broadcast_to(words, node.shape).reshape(-1))
            yield from (pair for pair in _split(joined, op.operands) if pair[0].active)
        case Kind.SUM:
            yield first, words
        case Kind.CUMSUM:
            yield first, np.bitwise_or.accumulate(words[..., ::-1], -1)[..., ::-1]
        case Kind.SPARSE:
            matrix, own = node.data.tocoo(), np.zeros((first.shape[0], words.shape[1]), np.uint64)
            np.bitwise_or.at(own, matrix.col, np.broadcast_to(words, (node.shape[0], words.shape[1]))[matrix.row])
            yield first, own
        case Kind.MATMUL:
            yield from ((x, _merged(words, [axis])) for x, axis in zip(op.operands, (2, 1), strict=True) if x.active)
        case Kind.OPAQUE:
            yield first, _merged(words, [1])
        case Kind.CHOLESKY:
            yield op.operands[1], _merged(words, [1, 2]) * np.tri(node.shape[1], dtype=bool)
        case _:  # a determinant, or a solve, whose right sides are independent
            pairs = zip(op.operands[1:], ([1, 2], [1]), strict=False)
            yield from ((operand, _merged(words, axes)) for operand, axes in pairs if operand.active)


def _mark(window: Words, words: Words) -> None:
    """`window |= words`, for a window that may hold an entry of its base many times."""
    if not views.may_overlap(window.shape, window.strides):
        window |= words
        return
    _, shortest = min((length, axis) for axis, length in enumerate(window.shape) if length > 1)
    for k in range(window.shape[shortest]):
        at = (*[slice(None)] * shortest, slice(k, k + 1))
        _mark(window[at], words[at])
