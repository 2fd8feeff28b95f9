"""The Python values that a function takes from varying tensors, and on which its recording therefore rests.

if x.sum() > 0: ...     a *guard*: it depends on the variables, so compiled code tests it at each point
if p["mode"]: ...       an *assumption*: it depends on params alone, so it is tested once for each set of them
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.errors import Line
from nlpbridge.pytorch import faults


class Assumption(NamedTuple):
    node: Node
    value: Node  # a constant
    line: Line


class Decision(NamedTuple):
    line: Line
    is_first_here: bool  # the first with this call stack
    operations_before: int


class TookOtherBranch(BaseException):
    """Ends a trial run once its reversed decision has proved to do more than raise."""


class Decisions:
    """The decisions of one run. Number `reverse` gets the opposite answer, to show what its other side does."""

    def __init__(self, reverse: int | None) -> None:
        self.guards: list[Node] = []
        self.taken: list[Decision] = []
        self.assumptions: list[Assumption] = []
        self._reverse = reverse
        self._reversed: Node | None = None
        self._places: set[tuple[tuple[Any, int], ...]] = set()
        self._depends: dict[Node, bool] = {}
        self._all_hold: list[Node] = []  # once made, the one node for the first `_joined` guards
        self._joined = 0

    @property
    def is_reversed(self) -> bool:
        return self._reversed is not None

    def take(self, truth: Node, answer: bool, operations_before: int) -> bool:
        """The answer to give the function, which asks whether all of `truth` holds."""
        if not self.depends_on_variables(truth):
            self.assume(truth, truth.graph.number(answer))
            return answer
        if self._reversed is not None:  # code that is only about to raise takes no new decision
            if truth is not self._reversed:
                raise TookOtherBranch
            return not answer
        if len(self.taken) == self._reverse:
            self._reversed = truth
            return not answer
        place = _stack()
        self.guards.append(truth if answer else call("not", truth))
        self.taken.append(Decision(faults.user_line(), place not in self._places, operations_before))
        self._places.add(place)
        return answer

    def all_hold(self) -> Node:
        """The node that says whether every guard so far holds. There must be at least one."""
        if self._joined < len(self.guards):
            truths = [*self._all_hold, *self.guards[self._joined :]]
            self._all_hold, self._joined = [all_of(truths)], len(self.guards)
        return self._all_hold[0]

    def withdraw(self, first: int, is_wanted: Callable[[Node], bool]) -> list[Node]:
        """Take out the wanted guards from number `first` on, which a held function then tests at each of its calls."""
        wanted = [guard for guard in self.guards[first:] if is_wanted(guard)]
        if wanted:
            self.guards[first:] = [guard for guard in self.guards[first:] if not is_wanted(guard)]
            self._all_hold, self._joined = [], 0
        return wanted

    def assume(self, node: Node, value: Node) -> None:
        self.assumptions.append(Assumption(node, value, faults.user_line()))

    def depends_on_variables(self, root: Node) -> bool:
        """Unlike `active`, this also counts what has no derivative, such as a comparison."""
        known, waiting = self._depends, [root]
        while waiting:
            node = waiting[-1]
            if node.active or node.kind is Kind.VARIABLE or any(known.get(arg) for arg in node.args):
                known[node] = True
            elif unknown := [arg for arg in node.args if arg not in known]:
                waiting.extend(unknown)
                continue
            else:
                known[node] = False
            waiting.pop()
        return known[root]


def all_of(truths: list[Node]) -> Node:
    """Whether every entry of these nodes is true."""
    failures = algebra.sum_over(call("not", views.concatenate(list(map(views.flatten, truths)), 0)), [0])
    return call("eq", views.reshape(failures, ()), 0.0)


def _stack() -> tuple[tuple[Any, int], ...]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(frames)
