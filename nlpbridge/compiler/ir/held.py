"""The node of an operation that holds a function (loops/held.py), and that function as a graph of its own."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from nlpbridge.compiler.ir.graph import Node, Opaque


@dataclass(frozen=True, eq=False)
class Body:
    """A recorded function. Its leaves are its arguments, and then the values that it closes over.

    A leaf is a variable if it is differentiated, and otherwise a param.
    """

    leaves: list[Node]
    argument_count: int
    result: Node  # flat, and NaN throughout where a guard fails
    key: Hashable  # equal for two bodies only if they compute the same

    @property
    def sizes(self) -> list[int]:
        return [leaf.size for leaf in self.leaves]


@dataclass(frozen=True, eq=False, kw_only=True)
class Held(Opaque):
    """The node's one argument has the operation's operands, and then the values that the body closes over, all flat.

    `function` gives only its value, for those who replay a graph.
    """

    operation: Any
    body: Body
    is_steady: bool  # the body's params do not change with the variables
