"""Bounds compile time, by splitting element types that would not repay a kernel of their own.

250 constraints that each chain five unlike functions would need 250 kernels. Cut at every operator, they need one
for sin, one for tanh and so on, joined by defined variables. That runs slower, but compiles in a bounded time.
"""

from __future__ import annotations

import logging

import numpy as np

from nlpbridge.compiler.lowering.cuts import ALWAYS, WHEN_SHARED, Cuts, refine
from nlpbridge.compiler.lowering.elements import ACTIVE_INPUT, Elements, find_elements
from nlpbridge.compiler.lowering.scalar_graph import ScalarGraph
from nlpbridge.errors import counted
from nlpbridge.nlp import Mask

logger = logging.getLogger(__name__)

# Costs count about the instructions of a type's Hessian kernel, which is what LLVM's time follows.
COST_PER_KERNEL = 150  # the loop and the function around even the smallest expression
# With fewer elements than this, a kernel runs about one vector, so a long one cannot repay its compile time.
RARE, COST_OF_A_RARE_TYPE = 8, 3000
COST_IN_ALL = 25_000  # room for about 150 small kernels or eight long ones; the commonest types get it first


def split_costly_types(graph: ScalarGraph, cuts: Cuts, elements: Elements) -> tuple[Cuts, Elements]:
    """Cut costly types at their shared nodes and, if that is not enough, at every operator."""
    for fineness, where in ((WHEN_SHARED, "shared node"), (ALWAYS, "operator")):
        costly = _costly_types(elements)
        if not costly.any():
            break
        if logger.isEnabledFor(logging.DEBUG):
            types = counted(int(costly.sum()), "element type")
            logger.debug("slower route: %s split at every %s, to bound compile time", types, where)
        in_costly = np.repeat(costly[elements.types], np.diff(elements.term_starts))
        cuts = refine(graph, cuts, elements.terms[in_costly], fineness)
        elements = find_elements(graph, cuts)
    return cuts, elements


def _costly_types(elements: Elements) -> Mask:
    counts = np.bincount(elements.types)
    codes = [elements.tokens_of(element_type)[::4] for element_type in range(len(counts))]
    sizes, reads = np.array([(len(c), (c == ACTIVE_INPUT).sum()) for c in codes], np.int64).reshape(-1, 2).T
    costs = sizes * (reads + 2)  # forward over reverse: a value, an adjoint, and a tangent for each active input
    costly = (counts < RARE) & (costs > COST_OF_A_RARE_TYPE)
    commonest_first = np.argsort(-counts, kind="stable")
    spent = np.cumsum(np.where(costly, 0, costs + COST_PER_KERNEL)[commonest_first])
    costly[commonest_first[spent > COST_IN_ALL]] = True
    return costly
