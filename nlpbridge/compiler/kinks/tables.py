"""Recognises linear interpolation in a constant table that is convex or concave.

After `cell = searchsorted(edges, x)`, arithmetic on `x` and on look-ups by `cell` is followed for all cells at once.
A result that is a line in each cell, without jumps and with slopes that only rise, is the largest of those lines.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.operators import OPERATORS, WithTable
from nlpbridge.compiler.kinks.pieces import Kink, Piece
from nlpbridge.nlp import Vector

ROUNDING = 64 * 2.0**-52  # of a line's terms


class _Lines(NamedTuple):
    """`slopes * x + offsets`, with an entry for each cell of `search`. Without slopes it is constant in each."""

    search: Node
    offsets: Vector
    slopes: Vector | None = None


def table_kinks(nodes: Sequence[Node]) -> dict[Node, Kink]:
    """For these nodes, given in order."""
    known: dict[Node, _Lines] = {}
    found = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            if node.kind is not Kind.ELEMENTWISE:
                continue
            if is_search(node):
                known[node] = _Lines(node, np.arange(node.data.table.numel() + 1.0))
            elif search := next((known[arg].search for arg in node.args if arg in known), None):
                operands = [_operand(arg, search, known) for arg in node.args]
                if all(operands) and (lines := _combined(node, [each for each in operands if each])):
                    known[node] = lines
                    if kink := _as_kink(lines):
                        found[node] = kink
    return found


def is_search(node: Node) -> bool:
    return isinstance(node.data, WithTable) and str(node.data) == "searchsorted"


def _operand(node: Node, search: Node, known: dict[Node, _Lines]) -> _Lines | None:
    cells = np.ones_like(known[search].offsets)
    if node is search.args[0]:
        return _Lines(search, 0 * cells, cells)
    if node.is_constant:
        values = node.tensor().reshape(-1)
        is_uniform = not node.shape or (node.shape == search.shape and bool((values == values[0]).all()))
        return _Lines(search, values[0].item() * cells) if is_uniform else None
    return known[node] if node in known and known[node].search is search else None


def _combined(node: Node, operands: list[_Lines]) -> _Lines | None:
    """None unless the result is a line in each cell too."""
    a, b = operands[0], operands[-1]
    offsets = OPERATORS[node.data].evaluate(*(torch.from_numpy(each.offsets) for each in operands)).numpy()
    if all(each.slopes is None for each in operands):
        return _Lines(a.search, offsets)
    if node.data in ("add", "sub"):
        first, second = (np.zeros_like(offsets) if each.slopes is None else each.slopes for each in operands)
        return _Lines(a.search, offsets, first + second if node.data == "add" else first - second)
    if node.data == "mul" and a.slopes is None:
        a, b = b, a
    if node.data in ("mul", "div") and a.slopes is not None and b.slopes is None:
        return _Lines(a.search, offsets, a.slopes * b.offsets if node.data == "mul" else a.slopes / b.offsets)
    return None


def _as_kink(lines: _Lines) -> Kink | None:
    offsets, slopes, edges = lines.offsets, lines.slopes, lines.search.data.table.numpy(force=True)
    if slopes is None or not (np.isfinite([offsets, slopes]).all() and (np.diff(edges) > 0).all()):
        return None
    widths, bends = np.concatenate([[0.0], np.diff(edges), [0.0]]), np.diff(slopes)
    reach = np.maximum(widths[:-1], widths[1:])  # from each edge, across the wider of its cells that have an end
    steepness = np.abs(slopes[:-1]) + np.abs(slopes[1:])
    terms = np.abs(offsets[:-1]) + np.abs(offsets[1:]) + steepness * (np.abs(edges) + reach)
    if not (np.abs(np.diff(offsets) + bends * edges) <= ROUNDING * terms).all():
        return None
    is_bent = np.abs(bends) * np.where(reach > 0, reach, np.inf) > ROUNDING * terms
    senses = np.unique(np.sign(bends[is_bent]))
    if senses.size != 1:
        return None
    cells, x = np.flatnonzero(np.append(True, is_bent)), lines.search.args[0]
    return Kink(senses.item(), tuple(Piece(x, slopes.item(cell), offsets.item(cell)) for cell in cells))
