"""The warnings about a captured function: slower routes, and gradients that rounding makes zero."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from nlpbridge.compiler import cliffs
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.errors import PerformanceWarning
from nlpbridge.pytorch import faults
from nlpbridge.pytorch.torch_internals import names

_STEPS = names("round floor ceil trunc")
_INDEXING = names("index index_select gather take embedding index_put index_add index_copy scatter scatter_add")
_LARGE_BLOCK = 10_000  # entries of a Jacobian


class Notice(NamedTuple):
    message: str
    category: type[Warning]


def slower_route(name: str, reason: str, is_recorded: bool) -> str:
    if not is_recorded:
        route = "runs on the eager engine, which is slower and dense"
    else:
        route = (
            "is compiled along the path that it takes at the start. Its derivatives count as dense, and any other path "
            "runs on the slower eager engine"
        )
    return faults.with_advice(f"{faults.subject(name)} {route}: {reason}.")


def unsteady(name: str) -> str:
    return (
        f"{faults.subject(name)} does other tensor operations, or uses other numbers, each time that it is run, so it "
        "is compiled again for each solve. Keep counters and logs in Python, or pass recheck=False."
    )


def notices(name: str, result: Node) -> Iterator[Notice]:
    subject = faults.subject(name)
    steps: dict[Node, Node] = {}  # for each node without a derivative, the rounding of a variable that it comes from
    from_variables: set[Node] = set()
    flat, named = None, set()
    for node in toposort([result]):
        if node.active:
            if steps and flat is None and node.kind is Kind.ELEMENTWISE and node.data in ("add", "sub"):
                flat = _step_left_by_cancelling(node, steps)
            if node.kind is Kind.OPAQUE and _is_dense_by_a_param(node, from_variables):
                named.add(node.line)
                yield Notice(
                    f"{subject} uses a param as an index at {faults.quote_line(node.line)}. Sparsity must hold for "
                    f"all params, so that operation's Jacobian is full, with {node.size * node.args[0].shape[-1]:,} "
                    "entries. If the index seldom changes, make it a constant; otherwise use a mask with torch.where.",
                    PerformanceWarning,
                )
            continue
        for arg in node.args:
            if arg.active or arg in from_variables:
                from_variables.add(node)
            if arg.active and node.kind is Kind.ELEMENTWISE and node.data in _STEPS:
                steps[node] = node
            elif arg in steps:
                steps[node] = steps[arg]
    for cliff in (*cliffs.slow_calls([result]), *cliffs.large_blocks([result], order=1)):
        if cliff.line not in named:
            yield Notice(faults.with_advice(f"{subject} {cliff}"), PerformanceWarning)
    for cliff in cliffs.long_loops([result], cliffs.VERY_LONG):
        yield Notice(faults.with_advice(f"{subject} {cliff}"), PerformanceWarning)
    flat = flat or steps.get(result)
    if flat is not None:
        yield Notice(
            f"{subject} has a gradient of zero through `{flat.data}` at {faults.quote_line(flat.line)}, so a solver "
            "cannot tell which way to move. Derivatives are those of the values, which `.detach()` does not change. "
            "Solve without rounding, and round afterwards.",
            RuntimeWarning,
        )


def _is_dense_by_a_param(node: Node, from_variables: set[Node]) -> bool:
    indices = [arg for arg in node.args[1:] if not arg.is_constant]
    is_large = node.data.name in _INDEXING and node.size * node.args[0].shape[-1] >= _LARGE_BLOCK
    return is_large and bool(indices) and from_variables.isdisjoint(indices)


def _step_left_by_cancelling(node: Node, steps: dict[Node, Node]) -> Node | None:
    """The rounding in a straight-through estimator, such as `x + (round(x) - x)`."""
    terms: Counter[Node] = Counter()
    waiting = [(node, 1, 0)]
    while waiting:
        term, sign, depth = waiting.pop()
        if depth < 2 and term.active and term.kind is Kind.ELEMENTWISE and term.data in ("add", "sub"):
            waiting += (term.args[0], sign, depth + 1), (term.args[1], sign if term.data == "add" else -sign, depth + 1)
        else:
            terms[term] += sign
    stepped = [steps[term] for term, weight in terms.items() if weight and term in steps]
    if not stepped:
        return None
    # The rounded value may itself be a sum, which was then split on one side only.
    rounded = stepped[0].args[0]
    if rounded.kind is Kind.ELEMENTWISE and rounded.data in ("add", "sub"):
        weight = terms.pop(rounded, 0)
        terms[rounded.args[0]] += weight
        terms[rounded.args[1]] += weight if rounded.data == "add" else -weight
    return None if any(weight and term.active for term, weight in terms.items()) else stepped[0]
