"""Cholesky's factorisation and substitution, as scalar code for a batch of (n, n) matrices.

Neither pivots, so both skip what is zero by structure. They serve a small matrix, and a large one with a narrow band.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.matrices.entries import Entries
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.nlp import Mask


def cholesky_work(pattern: Mask) -> int:
    """A bound on the multiplications, from the envelope: each row fills in at most from its first entry on."""
    size = len(pattern)
    firsts = np.minimum(pattern.argmax(1), np.arange(size))
    heights = np.cumsum(np.bincount(firsts, minlength=size)) - np.arange(size)
    return int((heights * (heights + 1) // 2).sum())


def cholesky(matrix: Entries) -> tuple[Node, Node]:
    """The lower factor, from the lower triangle; and the order of the first minor that is not definite, or 0."""
    rest, pivots = matrix.rearranged(np.tril), []
    size = rest.addresses.shape[-1]
    for k in range(size):
        pivots.append(rest[:, k, k : k + 1])
        rest[:, k, k : k + 1] = root = call("sqrt", pivots[-1])
        below = k + 1 + np.flatnonzero(rest.addresses[:, k + 1 :, k].any(0))
        if len(below):
            rest[:, below, k] = rest[:, below, k] / root
            rows, cols = (below[side] for side in np.tril_indices(len(below)))
            rest[:, rows, cols] = rest[:, rows, cols] - rest[:, rows, k] * rest[:, cols, k]
    orders = pivots[0].graph.constant(torch.arange(1, size + 1, device="cpu"))
    is_positive = call("stop_gradient", views.concatenate(pivots, 1) > 0.0)
    first = algebra.fold("minimum", call("where", is_positive, math.inf, orders), [1])
    return rest[...], call("mask", first < math.inf, first)


def substitute(triangle: Entries, right: Node, upper: bool) -> Node:
    """The solution for a (batch, n, k) right side. The other triangle must hold zeros."""
    rest, size = Entries([right], views.addresses(0, right.shape)), right.shape[1]
    pattern = triangle.pattern & ~np.eye(size, dtype=bool)
    for k in reversed(range(size)) if upper else range(size):
        row = slice(k, k + 1)
        rest[:, row] = solved = rest[:, row] / triangle[:, row, row]
        if len(others := np.flatnonzero(pattern[:, k])):
            rest[:, others] = rest[:, others] - triangle[:, others, row] * solved
    return rest[...]
