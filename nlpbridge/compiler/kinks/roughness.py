"""The operations that keep a function from being smooth, even once its kinks are lifted."""

from __future__ import annotations

from collections.abc import Iterable

from nlpbridge.compiler.capture.function import Captured
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.held import Held
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.kinks.proof import Proof


def rough_nodes(functions: Iterable[Captured], proof: Proof | None) -> list[Node]:
    """In order. A known kink counts as one node, without the comparison or the search that chooses its piece."""
    found, seen = [], {each.guarded.args[0] if each.has_guards else each.guarded for each in functions}
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        kink = None if proof is None else proof.survey.kinks.get(node)
        rule = OPERATORS[node.data] if node.kind is Kind.ELEMENTWISE else node.data
        if proof is not None and kink is not None:
            is_gone = node in proof.lifted or node in proof.merged or node in proof.one_sided
            found += [node] if node in proof.staying or not is_gone else []
        elif not getattr(rule, "smooth", True) and any(arg.active for arg in node.args):
            found.append(node)
        if not node.is_operator("stop_gradient"):
            operands = set(node.args if kink is None else (piece.node for piece in kink.pieces)) - seen
            operands |= {node.data.body.result} - seen if isinstance(node.data, Held) else set()
            seen |= operands
            waiting += operands
    return sorted(found, key=lambda node: node.order)
