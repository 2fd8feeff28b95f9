"""Finds the partially separable structure of the scalar graph, by choosing defined variables as in AMPL.

    log(x[0]**2 + ... + x[99]**2)    becomes    d = x[0]**2 + ... + x[99]**2,  f = log(d)

To *cut* a node is to make it a defined variable, like d: its value is stored, and expressions above it end there. Each
defined variable and each output is then a linear form in stored values and *terms*, which are small nonlinear
expressions of stored values: here each x[k]**2, and log(d). The method is greedy: one sweep from the leaves cuts
wherever a term would grow too large. The loops are native routines.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.lowering.scalar_graph import (
    ACTIVE_RESULT,
    FEEDS_NONLINEAR,
    FIRST_OPERATOR,
    LINEAR,
    OUTPUT,
    PASSIVE_RESULT,
    STAGE,
    STAGE_INPUT,
    ScalarGraph,
)
from nlpbridge.errors import counted
from nlpbridge.jit.routines import run
from nlpbridge.jit.subset import Bytes, Ints, Shorts

# A node's roles
STORED = 1  # a variable, a param or a defined variable; outputs carry this role too
TERM = 2  # a nonlinear node that a linear form reads
IN_FORM = 4  # a linear node that is expanded into the coefficients of the forms that read it

# A node's fineness says when to cut it: only if a term would be too large, also if it is shared, or at every operator.
WHEN_LARGE, WHEN_SHARED, ALWAYS = range(3)

# A larger term saves work in the chain rule, but costs compile time. These limits leave room for one Runge-Kutta step
# of a small system, and keep a term's Hessian, which grows with the square of its inputs, to 210 expressions.
MAX_NODES = 800
MAX_INPUTS = 20
# Different summands in a sum inside a term. A wider sum is cut, so that a function of it has one second derivative and
# not one for each pair. It is below MAX_INPUTS to leave the term room for other inputs.
MAX_SUMMANDS = 12
# A sum may have this many summands if they read at most MAX_SUMMANDS inputs in all, as the stages of a Runge-Kutta step
# do. Cutting it would then save no second derivatives.
MAX_SUMMANDS_OF_FEW_INPUTS = 24
# Summands counted with repeats. Expanding a sum walks every path to them, and each shared sum can double the paths.
MAX_PATHS = 200
# A node is taken to be in a recurrence, such as a simulation, once a path from the leaves to it passes this many cuts
# and this many shared nodes; a single large formula seldom has both. A recurrence is cut at every shared node. That
# gives all its steps the same element types, whereas cuts by size would fall at different places in each step.
RECURRENT_CUTS, RECURRENT_SHARING = 3, 12


class Cuts(NamedTuple):
    roles: Bytes
    fineness: Bytes
    levels: Ints  # a stored value or a term can be computed once all stored values of lower levels are

    def summary(self, graph: ScalarGraph) -> str:
        defined = np.count_nonzero((self.roles & STORED > 0) & (graph.codes > STAGE) & (graph.codes != OUTPUT))
        terms, levels = np.count_nonzero(self.roles & TERM), int(self.levels.max(initial=0))
        return f"{counted(int(defined), 'defined variable')}, {counted(int(terms), 'term')}, {counted(levels, 'level')}"


class _Counts(NamedTuple):
    """Upper bounds for the expression under each node, down to stored values; and scratch space."""

    nodes: Shorts
    inputs: Shorts
    paths: Shorts
    cuts_below: Bytes  # the most on any path from the leaves
    shared_below: Bytes
    visited: Ints
    stack: Ints


def choose_cuts(graph: ScalarGraph, fineness: Bytes | None = None) -> Cuts:
    size = graph.size
    if fineness is None:
        fineness = np.full(size, WHEN_LARGE, np.uint8)
    cuts = Cuts(np.zeros(size, np.uint8), fineness, np.zeros(size, np.int32))
    counts = _Counts(
        nodes=np.zeros(size, np.uint16),
        inputs=np.zeros(size, np.uint16),
        paths=np.zeros(size, np.uint16),
        cuts_below=np.zeros(size, np.uint8),
        shared_below=np.zeros(size, np.uint8),
        visited=np.zeros(size, np.int32),
        stack=np.zeros(10 * MAX_NODES, np.int32),
    )
    run(_choose, graph, cuts, counts, work=size)
    return cuts


def refine(graph: ScalarGraph, cuts: Cuts, terms: Ints, fineness: int) -> Cuts:
    """New cuts, which are finer within the given terms."""
    cuts.fineness[terms] = np.maximum(cuts.fineness[terms], fineness)
    run(_spread_fineness, graph, cuts, 0, work=graph.size)
    return choose_cuts(graph, cuts.fineness)


def _choose(graph: ScalarGraph, cuts: Cuts, counts: _Counts) -> None:
    if _cut(graph, cuts, counts):
        _spread_fineness(graph, cuts, 1)
        _cut(graph, cuts, counts)
    _find_terms(graph, cuts)
    _find_levels(graph, cuts, counts.visited)


def _cut(graph: ScalarGraph, cuts: Cuts, counts: _Counts) -> int:
    """Mark the stored nodes. Returns whether it found a recurrence, whose first steps must then be cut again."""
    operands, flags, roles = graph.operands, graph.flags, cuts.roles
    recurrent = 0
    for node in range(graph.size):
        roles[node], counts.visited[node] = 0, 0
        if graph.codes[node] < FIRST_OPERATOR:
            roles[node] = STORED
            continue
        if not graph.uses[node]:
            continue
        shared = graph.uses[node] > 1
        if _is_too_large(graph, cuts, counts, node):
            if not flags[node] & LINEAR:
                for at in range(3 * node, 3 * node + 3):
                    if operands[at] >= 0:
                        roles[operands[at]] = STORED
                _is_too_large(graph, cuts, counts, node)
            elif shared or flags[node] & FEEDS_NONLINEAR:
                roles[node] = STORED
            else:
                counts.paths[node] = MAX_PATHS + 1  # a partial sum: cut later, where it is shared or used
        in_recurrence = counts.cuts_below[node] >= RECURRENT_CUTS and counts.shared_below[node] >= RECURRENT_SHARING
        if shared and in_recurrence and cuts.fineness[node] == WHEN_LARGE:
            cuts.fineness[node] = WHEN_SHARED
            recurrent = 1
        if (shared and cuts.fineness[node]) or (cuts.fineness[node] == ALWAYS and flags[node] & FEEDS_NONLINEAR):
            roles[node] = STORED
        if cuts.fineness[node] == ALWAYS and not flags[node] & LINEAR:
            roles[node] = STORED
    return recurrent


def _is_too_large(graph: ScalarGraph, cuts: Cuts, counts: _Counts, node: int) -> int:
    """Adds up the operands' sizes, and counts exactly only where that bound is over a limit."""
    nodes, inputs, paths, cuts_below, shared_below = 1, 0, 0, 0, 0
    for at in range(3 * node, 3 * node + 3):
        operand = graph.operands[at]
        if operand < 0:
            continue
        is_stored = cuts.roles[operand] & STORED
        if graph.codes[operand] >= FIRST_OPERATOR:
            cuts_below = max(cuts_below, counts.cuts_below[operand] + is_stored)
            shared_below = max(shared_below, counts.shared_below[operand] + (graph.uses[operand] > 1))
        if is_stored:
            inputs += 1
        else:
            nodes += counts.nodes[operand]
            inputs += counts.inputs[operand]
        if is_stored or not graph.flags[operand] & LINEAR:
            paths += 1
        else:
            paths += counts.paths[operand]
    counts.cuts_below[node], counts.shared_below[node] = min(cuts_below, 100), min(shared_below, 100)  # fit a byte
    counts.paths[node] = min(paths, MAX_PATHS + 1)
    if graph.flags[node] & LINEAR:
        if paths > MAX_PATHS:
            return 1
        if paths > MAX_SUMMANDS:
            _count_exactly(graph, cuts, counts, node, 1)
            summands = counts.inputs[node]
            if summands > MAX_SUMMANDS_OF_FEW_INPUTS:
                return 1
            if summands > MAX_SUMMANDS:
                _count_exactly(graph, cuts, counts, node, 0)
                return counts.nodes[node] > MAX_NODES or counts.inputs[node] > MAX_SUMMANDS
    counts.nodes[node], counts.inputs[node] = nodes, inputs
    if nodes > MAX_NODES or inputs > MAX_INPUTS:
        _count_exactly(graph, cuts, counts, node, 0)
    return counts.nodes[node] > MAX_NODES or counts.inputs[node] > MAX_INPUTS


def _count_exactly(graph: ScalarGraph, cuts: Cuts, counts: _Counts, root: int, only_linear: int) -> None:
    """Count the different nodes under `root`, and the stored values (or summands) at which they end."""
    stack, visited, visit = counts.stack, counts.visited, 2 * root + only_linear + 1
    stack[0] = root
    depth, nodes, ends = 1, 0, 0
    while depth and nodes <= MAX_NODES:
        depth -= 1
        node = stack[depth]
        nodes += 1
        for at in range(3 * node, 3 * node + 3):
            operand = graph.operands[at]
            if operand >= 0 and visited[operand] != visit:
                visited[operand] = visit
                if cuts.roles[operand] & STORED or (only_linear and not graph.flags[operand] & LINEAR):
                    ends += 1
                else:
                    stack[depth] = operand
                    depth += 1
    counts.nodes[root], counts.inputs[root] = nodes, ends


def _spread_fineness(graph: ScalarGraph, cuts: Cuts, past_stored: int) -> None:
    """Pass each node's fineness down to its operands: within its term, or with `past_stored` to the leaves."""
    for node in range(graph.size - 1, -1, -1):
        if cuts.fineness[node]:
            for at in range(3 * node, 3 * node + 3):
                operand = graph.operands[at]
                if operand >= 0 and (past_stored or not cuts.roles[operand] & STORED):
                    cuts.fineness[operand] = max(cuts.fineness[operand], cuts.fineness[node])


def _find_terms(graph: ScalarGraph, cuts: Cuts) -> None:
    """Walk down from each stored node through linear nodes. The nonlinear nodes reached are the terms."""
    roles, flags = cuts.roles, graph.flags
    for node in range(graph.size - 1, -1, -1):
        if graph.codes[node] < STAGE_INPUT or not roles[node] & (STORED | IN_FORM):
            continue
        if not flags[node] & LINEAR:
            roles[node] |= TERM
            continue
        for at in range(3 * node, 3 * node + 3):
            operand = graph.operands[at]
            if operand >= 0 and not roles[operand] & STORED:
                if flags[operand] & LINEAR:
                    roles[operand] |= IN_FORM
                else:
                    roles[operand] |= TERM


def _find_levels(graph: ScalarGraph, cuts: Cuts, deepest_stored: Ints) -> None:
    """A term or a stage is one level above the highest stored value that it reads; a linear form adds no level.

    Within a level, terms and stages run first, and then the linear forms in their order.
    """
    levels = cuts.levels
    stage_inputs, stage = 0, 0
    for node in range(graph.size):
        code = graph.codes[node]
        level, deepest = 0, 0
        for at in range(3 * node, 3 * node + 3):
            operand = graph.operands[at]
            if operand >= 0:
                level = max(level, levels[operand])
                deepest = max(deepest, deepest_stored[operand])
        if code == STAGE_INPUT:
            stage_inputs = max(stage_inputs, level)
        elif code == STAGE:
            stage, stage_inputs = stage_inputs + 1, 0
            level = stage
        elif code in (ACTIVE_RESULT, PASSIVE_RESULT):
            level = stage
        elif code >= FIRST_OPERATOR and not graph.flags[node] & LINEAR:
            level = deepest + 1
        if cuts.roles[node] & STORED:
            deepest = level
        levels[node], deepest_stored[node] = level, deepest
