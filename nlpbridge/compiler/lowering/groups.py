"""A group: one expression, with the tables of states and constants that make it each of its elements."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.ir.expr import SYMBOL, Expr, Pool, toposort_exprs
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.lowering.elements import ACTIVE_STATE, PASSIVE_STATE, TERM_TOKEN
from nlpbridge.compiler.lowering.scalar_graph import ARITY, NAMES
from nlpbridge.jit.translate import Floats, Ints

# Columns are this much longer than the group, so that a vector instruction may run past its end.
PADDING = 8


class Column(NamedTuple):
    """What a symbol of a group's expression stands for: a row of one of its tables."""

    table: str  # "states", "constants" or "weights"
    number: int


@dataclass(frozen=True, eq=False)
class Group:
    terms: list[Expr]
    active: dict[Expr, int]  # the symbols to differentiate by, with their rows in `states`
    states: Ints  # (symbols, elements)
    constants: Floats  # (symbols, elements)
    levels: Ints  # ascending
    first_slot: int

    @property
    def count(self) -> int:
        return len(self.levels)

    @property
    def stride(self) -> int:
        """The distance between two columns of values."""
        return self.count + PADDING

    def term_slot(self, term: int) -> int:
        return self.first_slot + term * self.stride

    def has_strong_zeros(self) -> bool:
        return any(expr.args and OPERATORS[expr.op].has_strong_zeros for expr in toposort_exprs(self.terms))

    def is_fixed(self, exprs: Iterable[Expr], params: range) -> bool:
        """Whether the expressions read no state but params."""
        columns = [expr.value for expr in toposort_exprs(exprs) if expr.op == SYMBOL]
        slots = self.states[[column.number for column in columns if column.table == "states"]]
        return bool(((slots >= params.start) & (slots < params.stop)).all())


def make_group(tokens: Ints, states: Ints, constants: Floats, levels: Ints, first_slot: int) -> Group:
    """Constants that all elements agree on become part of the expression."""
    pool, terms, active, columns = Pool(), [], {}, iter(constants)
    varying: list[Floats] = []
    values: list[Expr] = []
    known: dict[bytes, int] = {}

    def next_constant() -> Expr:
        column = next(columns)
        if (column == column[0]).all():
            return pool.wrap(column[0])
        number = known.setdefault(column.tobytes(), len(varying))
        if number == len(varying):
            varying.append(column)
        return pool.symbol(Column("constants", number))

    state_count = 0
    for code, *operands in tokens.reshape(-1, 4).tolist():
        if code in (ACTIVE_STATE, PASSIVE_STATE):
            value = pool.symbol(Column("states", state_count))
            if code == ACTIVE_STATE:
                active[value] = state_count
            state_count += 1
        elif code == TERM_TOKEN:
            value = values[operands[0]]
            terms.append(value)
        else:
            value = pool.exact(NAMES[code], *[next_constant() if k < 0 else values[k] for k in operands[: ARITY[code]]])
        values.append(value)
    return Group(terms, active, states, np.array(varying).reshape(-1, len(levels)), levels, first_slot)
