"""Finds where an operation without a rule makes a function's pattern dense, or takes most of its time.

Such an operation is one dense block for each item of its batch, and each call of it goes through Python and autograd.
That is harmless until a block is large, or the calls are many. Costs are estimated from shapes, never timed, so a
function gets the same verdict on every machine. They are in scalar operations of native code, about a nanosecond each.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.capture.rules.opaque import COUPLING, INDEXING, ORDERING
from nlpbridge.compiler.ir.graph import FACTORED, Kind, Node, Opaque, toposort
from nlpbridge.compiler.lowering.costs import is_curved, pass_cost, rank_bounds
from nlpbridge.errors import Line, counted
from nlpbridge.pytorch.faults import quote_line

# A block is large if it takes this many backward passes, and its pattern has this many entries.
MANY_PASSES, MANY_ENTRIES = 64, 10_000
# An operation *makes* a pattern dense if each result depends on this many times the variables that an operand does.
WIDENING = 8
# The fixed cost of a call at one point, with derivatives and without; and that of an entry in one pass.
CALL_COST, PASSIVE_CALL_COST, ENTRY_COST = 300_000, 60_000, 10
# A cost under this is not worth a warning, whatever its share.
NOTICEABLE = 5_000_000
_HELD = ("fixed_point", "root", "odeint")  # where one is not compiled, it couples all that its function does
# A graph with this many nodes takes about a second to record; and with this many, long enough for a warning.
LONG, VERY_LONG = 10_000, 100_000
SWEEPS = 4  # over the rest of the function, for its value and derivatives


class Cliff(NamedTuple):
    """A warning about one line. `words` completes a sentence whose subject is the function."""

    line: Line
    words: str

    def __str__(self) -> str:
        return self.words


def _has_no_rule(node: Node) -> bool:
    """Whether autograd differentiates it. A subclass of Opaque does not count, since it has a stage of its own."""
    return node.kind is Kind.OPAQUE and type(node.data) is Opaque


def may_have_large_blocks(nodes: Sequence[Node]) -> bool:
    return any(_has_no_rule(node) and node.active and node.args[0].shape[1] >= MANY_PASSES for node in nodes)


def slow_calls(results: Sequence[Node]) -> Iterator[Cliff]:
    """Operations that are called so often that their overhead is most of the cost."""
    nodes = toposort(results)
    calls: dict[tuple[Line, str], list[Node]] = defaultdict(list)
    for node in filter(_has_no_rule, nodes):
        calls[node.line, node.data.name].append(node)
    costs = {key: sum(CALL_COST if node.active else PASSIVE_CALL_COST for node in own) for key, own in calls.items()}
    if (total := sum(costs.values())) < NOTICEABLE or total < SWEEPS * _cost_of_the_rest(nodes):
        return
    worst = max(costs, key=costs.__getitem__)
    if len(calls[worst]) > 2:  # not just the results of one call
        yield Cliff(
            worst[0],
            f"spends most of its time on calls of {_call(calls[worst][0])}: it has no rule, so each of its "
            f"{len(calls[worst]):,} results goes through autograd. Stack the arguments and call it once on the batch, "
            "or write it in elementwise operations, sums and products.",
        )


def long_loops(results: Sequence[Node], fewest: int) -> Iterator[Cliff]:
    """A Python loop whose passes have been recorded as at least this many nodes."""
    nodes = toposort(results)
    if len(nodes) >= fewest:
        ((line, _),) = Counter(node.line for node in nodes).most_common(1)
        yield Cliff(
            line,
            f"is slow to set up, as a Python loop around {quote_line(line)} is recorded pass by pass, in "
            f"{len(nodes):,} operations. If each pass goes on from the one before, use nb.scan, which records a single "
            "step. If the passes are independent, work on whole tensors.",
        )


def large_blocks(results: Sequence[Node], order: int) -> Iterator[Cliff]:
    """Operations whose dense blocks make the Jacobian (order 1) or Hessian (order 2) of these results dense or slow."""
    nodes = toposort(results)
    if not may_have_large_blocks(nodes):
        return
    ranks, height = rank_bounds(nodes), sum(node.size for node in results)
    widths, rest, seen = fan_in(nodes, ranks), _cost_of_the_rest(nodes), set()
    bent = set(toposort(filter(is_curved, nodes), lambda node: node.active))  # the Hessian passes through these
    for node in nodes:
        if not _has_no_rule(node) or not node.active or node.line in seen or (order == 2 and node not in bent):
            continue
        (batch, width), name = node.args[0].shape, node.data.name
        inputs = min(width, ranks[node.args[0]])
        rows = min(node.shape[1], height // batch) if order == 1 else inputs
        passes, entries = min(rows, inputs), batch * rows * inputs // order
        if passes < MANY_PASSES or entries < MANY_ENTRIES:
            continue
        one_pass = ENTRY_COST * (node.size + node.args[0].size)
        is_slow = one_pass > rest and passes * one_pass > 2 * NOTICEABLE
        if is_slow or (name not in (*COUPLING, *_HELD) and inputs >= WIDENING * widths[node.args[0]]):
            seen.add(node.line)
            yield Cliff(
                node.line,
                f"has a dense {'Jacobian' if order == 1 else 'Hessian'} through {_call(node)}: it has no rule, so each "
                f"result is taken to depend on {counted(width, 'input')}. That makes up to {entries:,} entries, and "
                f"{passes:,} passes of autograd at each point. {_way_out(name, order)}",
            )


def _call(node: Node) -> str:
    name = node.data.name.strip("_").removesuffix("_ex")
    return f"`{name}` at {quote_line(node.line)}"


def _way_out(name: str, order: int) -> str:
    if name in INDEXING:
        way = "Make the index a constant, or choose among a few candidates with torch.where"
    elif name in ORDERING:
        way = "Apply it along a short axis, or give its results variables of their own and order them by constraints"
    elif name in (*COUPLING, *_HELD):
        way = "Apply it to a batch of smaller parts, or to fewer variables"
    else:
        way = "Write it in elementwise operations, sums and products, or apply it to smaller parts"
    return way + ('; or pass hessian="limited-memory".' if order == 2 else ".")


def _cost_of_the_rest(nodes: Sequence[Node]) -> int:
    return pass_cost(node for node in nodes if node.kind is not Kind.OPAQUE)


def fan_in(nodes: Sequence[Node], ranks: dict[Node, int]) -> dict[Node, int]:
    """For each active node, about how many variables one of its entries depends on."""
    found: dict[Node, int] = {}
    for node in filter(ranks.__contains__, nodes):
        if node.kind is Kind.SUM:
            terms = node.args[0].size // node.size
        elif node.kind in FACTORED:
            terms = node.args[0].size // node.shape[0]
        elif node.kind in (Kind.CUMSUM, Kind.MATMUL, Kind.OPAQUE):
            terms = node.args[0].shape[-1]
        else:
            terms = int(np.diff(node.data.indptr).max()) if node.kind is Kind.SPARSE else 1
        args = [arg for arg in node.args if arg in found]
        found[node] = max((min(terms * found[arg], max(ranks[arg], found[arg])) for arg in args), default=1)
    return found
