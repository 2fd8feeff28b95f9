"""Cuts the scalar graph into pieces that the chain rule joins. These are native routines.

A *state* is a value that is stored: a variable, a param, a stage's result or a cut node. Every cut
node and output is a *row*: a linear combination of states and of *terms*, which are small nonlinear
expressions of states. Wide sums are cut, and so is whatever would make a term too large.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.lowering.scalar_graph import ACTIVE_RESULT, FIRST_OPERATOR, PASSIVE_RESULT, ROW, STAGE, Scalars
from nlpbridge.compiler.lowering.simplify import FEEDS_NONLINEAR, LINEAR
from nlpbridge.jit.routines import run
from nlpbridge.jit.translate import Bytes, Ints, Shorts

# Roles
STATE = 1
TERM = 2
IN_ROW = 4  # a linear node that rows are expanded through

# How finely to cut around a node
WHEN_LARGE, WHEN_SHARED, ALWAYS = range(3)

MAX_NODES = 800  # in one term
MAX_STATES = 20  # read by one term
MAX_SUMMANDS = 12  # different ones, in a sum inside a term
MAX_PATHS = 200  # summands counted with repeats, which is the cost of expanding a sum
# A node below this many cuts and shared nodes is part of a recurrence. Cutting that at each shared
# node makes all its steps alike, whereas cuts by size would fall at different places in each.
RECURRENT_CUTS, RECURRENT_SHARING = 3, 12


class Cuts(NamedTuple):
    roles: Bytes
    fineness: Bytes
    levels: Ints  # a state or term can be computed once all states of lower levels are


class _Sizes(NamedTuple):
    """Upper bounds for the expression under each node, down to states."""

    nodes: Shorts
    states: Shorts
    paths: Shorts
    cuts_below: Bytes
    shared_below: Bytes
    visited: Ints
    stack: Ints


def choose_cuts(graph: Scalars, fineness: Bytes) -> Cuts:
    size = graph.size
    cuts = Cuts(np.zeros(size, np.uint8), fineness, np.zeros(size, np.int32))
    sizes = _Sizes(
        nodes=np.zeros(size, np.uint16),
        states=np.zeros(size, np.uint16),
        paths=np.zeros(size, np.uint16),
        cuts_below=np.zeros(size, np.uint8),
        shared_below=np.zeros(size, np.uint8),
        visited=np.zeros(size, np.int32),
        stack=np.zeros(10 * MAX_NODES, np.int32),
    )
    run(_choose, graph, cuts, sizes, work=size)
    return cuts


def refine(graph: Scalars, cuts: Cuts, terms: Ints, fineness: int) -> None:
    """Ask for finer cuts within the given terms."""
    cuts.fineness[terms] = np.maximum(cuts.fineness[terms], fineness)
    run(_spread_fineness, graph, cuts, 0, work=graph.size)


def _choose(graph: Scalars, cuts: Cuts, sizes: _Sizes) -> None:
    if _cut(graph, cuts, sizes):
        _spread_fineness(graph, cuts, 1)
        _cut(graph, cuts, sizes)
    _find_terms(graph, cuts)
    _find_levels(graph, cuts, sizes.visited)


def _cut(graph: Scalars, cuts: Cuts, sizes: _Sizes) -> int:
    """Returns whether it came upon a recurrence."""
    operands, flags, roles = graph.operands, graph.flags, cuts.roles
    recurrent = 0
    for node in range(graph.size):
        roles[node], sizes.visited[node] = 0, 0
        if graph.codes[node] < FIRST_OPERATOR:
            roles[node] = STATE
            continue
        if not graph.uses[node]:
            continue
        shared = graph.uses[node] > 1
        if _is_too_large(graph, cuts, sizes, node):
            if not flags[node] & LINEAR:
                for at in range(3 * node, 3 * node + 3):
                    if operands[at] >= 0:
                        roles[operands[at]] = STATE
                _is_too_large(graph, cuts, sizes, node)
            elif shared or flags[node] & FEEDS_NONLINEAR:
                roles[node] = STATE
            else:
                sizes.paths[node] = MAX_PATHS + 1
        in_recurrence = sizes.cuts_below[node] >= RECURRENT_CUTS and sizes.shared_below[node] >= RECURRENT_SHARING
        if shared and in_recurrence and cuts.fineness[node] == WHEN_LARGE:
            cuts.fineness[node] = WHEN_SHARED
            recurrent = 1
        if (shared and cuts.fineness[node]) or (cuts.fineness[node] == ALWAYS and flags[node] & FEEDS_NONLINEAR):
            roles[node] = STATE
        if cuts.fineness[node] == ALWAYS and not flags[node] & LINEAR:
            roles[node] = STATE
    return recurrent


def _is_too_large(graph: Scalars, cuts: Cuts, sizes: _Sizes, node: int) -> int:
    """Adds up the operands' sizes, and counts exactly only where that bound is over a limit."""
    nodes, states, paths, cuts_below, shared_below = 1, 0, 0, 0, 0
    for at in range(3 * node, 3 * node + 3):
        operand = graph.operands[at]
        if operand < 0:
            continue
        is_state = cuts.roles[operand] & STATE
        if graph.codes[operand] >= FIRST_OPERATOR:
            cuts_below = max(cuts_below, sizes.cuts_below[operand] + is_state)
            shared_below = max(shared_below, sizes.shared_below[operand] + (graph.uses[operand] > 1))
        if is_state:
            states += 1
        else:
            nodes += sizes.nodes[operand]
            states += sizes.states[operand]
        if is_state or not graph.flags[operand] & LINEAR:
            paths += 1
        else:
            paths += sizes.paths[operand]
    sizes.cuts_below[node], sizes.shared_below[node] = min(cuts_below, 100), min(shared_below, 100)
    sizes.paths[node] = min(paths, MAX_PATHS + 1)
    if graph.flags[node] & LINEAR:
        if paths > MAX_PATHS:
            return 1
        if paths > MAX_SUMMANDS:
            _count(graph, cuts, sizes, node, 1)
            if sizes.states[node] > MAX_SUMMANDS:
                return 1
    sizes.nodes[node], sizes.states[node] = nodes, states
    if nodes > MAX_NODES or states > MAX_STATES:
        _count(graph, cuts, sizes, node, 0)
    return sizes.nodes[node] > MAX_NODES or sizes.states[node] > MAX_STATES


def _count(graph: Scalars, cuts: Cuts, sizes: _Sizes, root: int, only_linear: int) -> None:
    """The different nodes under `root`, and the different states (or summands) at which they end."""
    stack, visited, visit = sizes.stack, sizes.visited, 2 * root + only_linear + 1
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
                if cuts.roles[operand] & STATE or (only_linear and not graph.flags[operand] & LINEAR):
                    ends += 1
                else:
                    stack[depth] = operand
                    depth += 1
    sizes.nodes[root], sizes.states[root] = nodes, ends


def _spread_fineness(graph: Scalars, cuts: Cuts, past_states: int) -> None:
    for node in range(graph.size - 1, -1, -1):
        if cuts.fineness[node]:
            for at in range(3 * node, 3 * node + 3):
                operand = graph.operands[at]
                if operand >= 0 and (past_states or not cuts.roles[operand] & STATE):
                    cuts.fineness[operand] = max(cuts.fineness[operand], cuts.fineness[node])


def _find_terms(graph: Scalars, cuts: Cuts) -> None:
    roles, flags = cuts.roles, graph.flags
    for node in range(graph.size - 1, -1, -1):
        if graph.codes[node] < ROW or not roles[node] & (STATE | IN_ROW):
            continue
        if not flags[node] & LINEAR:
            roles[node] |= TERM
            continue
        for at in range(3 * node, 3 * node + 3):
            operand = graph.operands[at]
            if operand >= 0 and not roles[operand] & STATE:
                if flags[operand] & LINEAR:
                    roles[operand] |= IN_ROW
                else:
                    roles[operand] |= TERM


def _find_levels(graph: Scalars, cuts: Cuts, deepest_state: Ints) -> None:
    """Within a level, terms and stages come first, and then the rows in their order."""
    levels = cuts.levels
    stage_inputs, stage = 0, 0
    for node in range(graph.size):
        code = graph.codes[node]
        level, deepest = 0, 0
        for at in range(3 * node, 3 * node + 3):
            operand = graph.operands[at]
            if operand >= 0:
                level = max(level, levels[operand])
                deepest = max(deepest, deepest_state[operand])
        if code == ROW:
            stage_inputs = max(stage_inputs, level)
        elif code == STAGE:
            stage, stage_inputs = stage_inputs + 1, 0
            level = stage
        elif code in (ACTIVE_RESULT, PASSIVE_RESULT):
            level = stage
        elif code >= FIRST_OPERATOR and not graph.flags[node] & LINEAR:
            level = deepest + 1
        if cuts.roles[node] & STATE:
            deepest = level
        levels[node], deepest_state[node] = level, deepest
