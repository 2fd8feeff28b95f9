"""Proves which entries of which kinks may be *lifted*: replaced by a variable that lies beyond each of their pieces.

For the largest of some pieces that is exact if raising it can only do harm, since the new variable then gains nothing
by staying above them. The least of some pieces is the mirror image. So one backward walk gives each entry its *trend*:

    UP      raising it may raise the objective, or take a row towards a limit
    DOWN    lowering it may
    FELT    that harm has a finite slope, other than zero, even where the entry is zero

A trend passes through sums, factors of known sign, rising functions and lifted kinks. Any other operation gives its
operands both directions. So does a kink that stays, since on its flat side a variable could drift and never be pushed
back. FELT keeps `relu(u) ** 2` as it is: that is smooth enough, and lifting it would only make it degenerate.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.kinks.pieces import Kink, Piece
from nlpbridge.compiler.kinks.signs import ANY, NEGATIVE, POSITIVE, Signs, negated
from nlpbridge.compiler.kinks.survey import KinkSurvey, broadcast_from, only_moves, origins
from nlpbridge.nlp import Indices, Vector

Trends = NDArray[np.uint8]

UP, DOWN, BOTH, FELT = 1, 2, 3, 4
# For a row: limits that every number of one sign meets, as `lower=0` on a norm.
UP_IF_POSITIVE, DOWN_IF_NEGATIVE = 8, 16
_REVERSED = np.array([0, DOWN, UP, BOTH, FELT, FELT | DOWN, FELT | UP, FELT | BOTH], np.uint8)

_GROWING = frozenset({"exp", "expm1", "softplus"})  # these level off only downward
_LEVELLING_OFF = frozenset({"sigmoid", "tanh", "atan", "erf"})
_RISING = _GROWING | _LEVELLING_OFF | {"log1p", "sinh", "asinh"}
_STEEP_AT_ZERO = frozenset({"sqrt", "safe_sqrt", "log"})

# The most that the new rows may cost: entries of their Jacobian, and multiplications to factorise one block of it.
MOST_ENTRIES, MOST_MULTIPLICATIONS = 2e7, 1e10

WRONG_WAY = "it bends the other way: the problem gains where it grows sharper"
BOTH_WAYS = "the problem gains from it in one place and loses in another"
TOO_DENSE = "its pieces would add too large and dense a Jacobian"
CANCELLED = "another kink at the same place has to stay"


def trends_of_rows(lower: Vector, upper: Vector) -> Trends:
    up = np.where(upper == np.inf, 0, np.where(upper >= 0, UP_IF_POSITIVE, UP))
    down = np.where(lower == -np.inf, 0, np.where(lower <= 0, DOWN_IF_NEGATIVE, DOWN))
    return np.where(lower == upper, BOTH, up | down).astype(np.uint8)


class Lifted(NamedTuple):
    """These flat entries of a node are `sense` times consecutive new variables, from number `first` on."""

    entries: Indices
    first: int
    sense: float


class PieceRows(NamedTuple):
    """Each of the new variables `owners` is at least `slope * entry + offset`, for these flat entries of the node."""

    node: Node
    entries: Indices
    owners: Indices
    slope: float
    offset: float


class Obstacle(NamedTuple):
    """What gives an entry both directions: an operation, or else the limits of the function with this name."""

    node: Node | None
    function: str = ""


class Proof:
    """`trends` has those of the results, end to end. The kinks in `held_back` stay, whatever their trend."""

    def __init__(self, survey: KinkSurvey, trends: Trends, signs: Signs, held_back: Container[Node] = ()) -> None:
        self.survey, self._signs, self._held_back = survey, signs, held_back
        self.lifted: dict[Node, Lifted] = {}
        self.one_sided: dict[Node, Piece] = {}  # kinks that the bounds keep on one piece
        self.merged: set[Node] = set()  # kinks whose pieces have become those of another
        self.staying: dict[Node, Obstacle | str] = {}  # with the reason
        self.passed: list[Node] = []  # the nodes that a trend has reached, last first
        self.rows: list[PieceRows] = []
        self.count = self.depth = 0  # of the new variables; and how deeply they nest
        self.may_level_off = False  # whether a function after a kink has a slope that may underflow
        self._trends: dict[Node, Trends] = {}
        self._obstacles: dict[Node, Obstacle] = {}
        self._depths: dict[Node, int] = {}
        self._entries = 0.0
        self._obstacle: Obstacle | None = None  # these two are passed on with a trend
        self._depth = 0
        self._begin(trends)
        for node in reversed(survey.carriers):
            if (own := self._trends.pop(node, None)) is not None:
                self._obstacle, self._depth = self._obstacles.get(node), self._depths[node]
                self._visit(node, own)

    @staticmethod
    def of(survey: KinkSurvey, trends: Trends, signs: Signs) -> Proof:
        """Two kinks at one place may cancel, as in `relu(u) + log1p(exp(-abs(u)))`. If one stays, so does the other."""
        proof, held_back = Proof(survey, trends, signs), set()
        hinges = {node: hinge for node, kink in survey.kinks.items() if (hinge := kink.hinge)}
        staying = [node for node in proof.staying if node in hinges and node not in proof.lifted]
        for result in survey.results.values() if staying and proof.lifted else ():
            own = set(toposort([result]))
            taken = {hinges[node] for node in staying if node in own}
            held_back |= {node for node in proof.lifted if node in own and hinges.get(node) in taken}
        return Proof(survey, trends, signs, held_back) if held_back else proof

    def _begin(self, trends: Trends) -> None:
        end = 0
        for name, result in self.survey.results.items():
            own, end = trends[end : end + result.size], end + result.size
            if result in self.survey.carriers:
                signs = self._signs.of(result) if (own & (UP_IF_POSITIVE | DOWN_IF_NEGATIVE)).any() else ANY
                up = UP * ((own & UP_IF_POSITIVE > 0) & bool(signs & POSITIVE))
                down = DOWN * ((own & DOWN_IF_NEGATIVE > 0) & bool(signs & NEGATIVE))
                own = (own & BOTH | up | down).astype(np.uint8)
                self._obstacle = Obstacle(None, name) if (own == BOTH).any() else None
                self._give(result, _felt(own).reshape(result.shape))

    def _give(self, node: Node, trends: Any, entries: Indices | None = None) -> None:
        """Add to the trends of these flat entries; or of all, from an array that the node broadcasts to."""
        if node not in self.survey.carriers:
            return
        if node not in self._trends:
            self._trends[node] = np.zeros(node.size, np.uint8)
        self._depths[node] = max(self._depths.get(node, 0), self._depth)
        if self._obstacle is not None:
            self._obstacles.setdefault(node, self._obstacle)
        own, trends = self._trends[node], np.asarray(trends, np.uint8)
        if entries is not None:
            np.bitwise_or.at(own, entries, trends)
            return
        if trends.size > node.size or trends.ndim > node.ndim:
            shape = (1,) * (trends.ndim - node.ndim) + node.shape
            axes = tuple(axis for axis, length in enumerate(shape) if length == 1)
            trends = np.bitwise_or.reduce(trends, axes, keepdims=True).reshape(node.shape)
        own.reshape(node.shape)[...] |= trends

    def _visit(self, node: Node, trends: Trends) -> None:
        is_open = _has_one_direction(trends).any()
        if is_open:
            self.passed.append(node)
        if node in self.survey.kinks:
            self._visit_kink(node, trends, is_open)
        elif only_moves(node) and (is_open or node.size < sum(arg.size for arg in node.args)):
            used = np.flatnonzero(trends)
            for arg, which, entries in origins(node, used) if used.size else ():
                self._give(arg, trends[used[which]], entries)
        elif not (is_open and self._pass_on(node, trends.reshape(node.shape))):
            self._stop(node, trends, is_open)

    def _stop(self, node: Node, trends: Trends, is_the_cause: bool) -> None:
        """Give both directions to all that the entries with a trend are computed from."""
        if not trends.any():
            return
        if is_the_cause:
            self._obstacle = Obstacle(node)
        is_entrywise = node.kind is Kind.ELEMENTWISE
        for arg in node.args:
            self._give(arg, (BOTH | FELT) * (trends.reshape(node.shape) > 0) if is_entrywise else BOTH | FELT)

    # Smooth operations.

    def _pass_on(self, node: Node, trends: Trends) -> bool:
        """Returns whether the node is proven to be monotonic in each operand that has a kink beneath it."""
        first = node.args[0]
        if node.kind is Kind.ELEMENTWISE:
            return self._through_operator(node, trends)
        if node.kind is Kind.MATMUL:
            return self._through_product(node, _felt(trends))
        if node.kind is Kind.SUM:
            self._give(first, np.broadcast_to(_felt(trends), first.shape))
        elif node.kind is Kind.CUMSUM:
            self._give(first, np.bitwise_or.accumulate(_felt(trends)[..., ::-1], -1)[..., ::-1])
        elif node.kind is Kind.SPARSE:
            for matrix, own in ((node.data > 0, trends), (node.data < 0, _REVERSED[trends])):
                self._give(first, _felt(sum(bit * (matrix.T @ (own & bit > 0)) for bit in (UP, DOWN))))
        return node.kind in (Kind.SUM, Kind.CUMSUM, Kind.SPARSE)

    def _through_operator(self, node: Node, trends: Trends) -> bool:
        name, first, last, carriers = node.data, node.args[0], node.args[-1], self.survey.carriers
        if name in ("add", "sub"):
            self._give(first, _felt(trends))
            self._give(last, _felt(trends if name == "add" else _REVERSED[trends]))
        elif name == "mul" or (name == "div" and last not in carriers):
            pairs = [(arg, factor) for arg, factor in ((first, last), (last, first)) if arg in carriers]
            for arg, factor in pairs:
                if (sides := self._signs.of_factor(factor)) is None:
                    return False
                self._give(arg, trends * sides[0] | _REVERSED[trends] * sides[1])
        elif name in ("where", "mask") and first not in self.survey.varying:
            for arg in node.args[1:]:
                self._give(arg, trends)
        elif name in _RISING or (name in _STEEP_AT_ZERO and not self._is_a_safeguard(first)):
            self.may_level_off |= name in _LEVELLING_OFF or (name in _GROWING and bool((trends & BOTH == DOWN).any()))
            self._give(first, _felt(trends) if name in _RISING else trends & BOTH)
        elif name == "square" or (name == "pow" and last.is_constant and self._signs.of(last) == POSITIVE):
            signs = self._signs.of(first)
            if signs & NEGATIVE and (signs & POSITIVE or name == "pow"):
                return False
            self._give(first, (_REVERSED[trends] if signs & NEGATIVE else trends) & BOTH)
        else:
            return False
        return True

    def _is_a_safeguard(self, node: Node) -> bool:
        """Whether it keeps an operand off a constant, as in `u.clamp(min=1e-30).sqrt()`. No solution is meant there."""
        return node in self.survey.kinks and any(piece.node.is_constant for piece in self.survey.kinks[node].pieces)

    def _through_product(self, node: Node, trends: Trends) -> bool:
        """A matrix with both signs ends the proof, which leaves a network's activations as they are."""
        side = int(node.args[0] not in self.survey.varying)
        operand, matrix = node.args[side], node.args[1 - side]
        signs = ANY if matrix in self.survey.varying else self._signs.of_given(matrix)
        if signs & NEGATIVE and signs & POSITIVE:
            return False
        spread = np.bitwise_or.reduce(_REVERSED[trends] if signs & NEGATIVE else trends, 2 - side, keepdims=True)
        self._give(operand, np.broadcast_to(spread, operand.shape))
        return True

    # Kinks.

    def _sense(self, kink: Kink) -> float:
        """1 for the largest of the pieces, -1 for the least, and 0 if that differs between entries."""
        signs = self._signs.of_given(kink.bend)
        return float(bool(signs & POSITIVE)) - float(bool(signs & NEGATIVE))

    def _pieces(self, node: Node) -> tuple[Piece, ...]:
        """Only one, if the hinge never changes its sign."""
        bend, pieces, hinge = self.survey.kinks[node]
        if hinge is None or hinge.shape != node.shape or isinstance(bend, Node):
            return pieces
        own, other = pieces if pieces[0].node is hinge else pieces[::-1]
        if own.node is not hinge or not (other.node is hinge or (other.node.is_constant and abs(bend) == 1)):
            return pieces
        signs = self._signs.of(hinge) if bend > 0 else negated(self._signs.of(hinge))
        if not signs & NEGATIVE:
            return (own,)
        return (other,) if other.node is hinge and not signs & POSITIVE else pieces

    def _visit_kink(self, node: Node, trends: Trends, is_open: bool) -> None:
        kink = self.survey.kinks[node]
        is_sharp = trends > 0 if kink.hinge is None else trends & FELT > 0
        reason: Obstacle | str = self._obstacle or BOTH_WAYS
        if (is_sharp & _has_one_direction(trends)).any():
            if len(pieces := self._pieces(node)) == 1:
                self.one_sided[node] = pieces[0]
                self._give(pieces[0].node, (trends if pieces[0].slope > 0 else _REVERSED[trends]).reshape(node.shape))
                return
            sense = self._sense(kink)
            chosen = is_sharp & (trends & BOTH == (UP if sense > 0 else DOWN)) & bool(sense)
            if node in self._held_back:
                reason = CANCELLED
            elif chosen.any() and not self._lift(node, np.flatnonzero(chosen), sense):
                reason = TOO_DENSE
            else:
                trends, is_sharp = trends * ~chosen, is_sharp & ~chosen
                reason = WRONG_WAY if (is_sharp & _has_one_direction(trends)).any() else reason
        if is_sharp.any():
            self.staying[node] = reason
        self._stop(node, trends, is_open)

    def _lift(self, node: Node, entries: Indices, sense: float) -> bool:
        """Returns whether that was affordable."""
        merged: set[Node] = set()
        found = list(self._rows_for(node, entries, sense, merged))
        fan_ins = [(rows.entries.size, self.survey.fan_in.get(rows.node, 0)) for rows in found]
        count, width = sum(count for count, _ in fan_ins), max(width for _, width in fan_ins)
        cost = sum(count * (width + 1.0) for count, width in fan_ins)
        if self._entries + cost > MOST_ENTRIES or cost * min(count, width) > MOST_MULTIPLICATIONS:
            return False
        self.lifted[node] = Lifted(entries, self.count, sense)
        self.count, self._entries, self._depth = self.count + entries.size, self._entries + cost, self._depth + 1
        self.depth = max(self.depth, self._depth)
        self.merged |= merged
        self.rows += found
        for rows in found:
            if rows.slope:
                self._give(rows.node, FELT | (UP if rows.slope > 0 else DOWN), rows.entries)
        return True

    def _rows_for(self, kink: Node, entries: Indices, sense: float, merged: set[Node]) -> Iterator[PieceRows]:
        """The pieces. One that is itself the largest of some gives those, so `u.abs().max()` needs one variable."""

        # By node, the latest first, and then by slope, offset and whether a kink there may be merged.
        waiting: dict[Node, dict[tuple[float, float, bool], list[PieceRows]]] = {}
        queue: list[tuple[int, Node]] = []

        def add(rows: PieceRows, may_merge: bool) -> None:
            if rows.node not in waiting:
                heappush(queue, (-rows.node.order, rows.node))
            may_merge &= rows.node not in self.survey.shared  # or each of its readers would repeat its pieces
            waiting.setdefault(rows.node, {}).setdefault((rows.slope, rows.offset, may_merge), []).append(rows)

        def split(rows: PieceRows) -> None:
            for piece in self._pieces(rows.node):
                own = broadcast_from(piece.node, rows.node, rows.entries)
                slope, offset = rows.slope * piece.slope, rows.slope * piece.offset + rows.offset
                add(PieceRows(piece.node, own, rows.owners, slope, offset), abs(slope) == 1)

        split(PieceRows(kink, entries, self.count + np.arange(entries.size), sense, 0.0))
        while queue:
            node = heappop(queue)[1]
            for (slope, offset, may_merge), parts in waiting.pop(node).items():
                own, owners = np.concatenate([(part.entries, part.owners) for part in parts], axis=1)
                rows, inner = PieceRows(node, own, owners, slope, offset), self.survey.kinks.get(node)
                if inner is not None and may_merge and slope * self._sense(inner) > 0:
                    merged.add(node)
                    split(rows)
                elif only_moves(node) and node in self.survey.active:
                    for arg, which, places in origins(node, own):
                        add(PieceRows(arg, places, owners[which], slope, offset), may_merge)
                else:
                    yield rows


def _felt(trends: Any) -> Trends:
    return np.asarray(trends | FELT * (trends > 0), np.uint8)


def _has_one_direction(trends: Trends) -> Any:
    return (trends ^ trends >> 1) & 1 > 0
