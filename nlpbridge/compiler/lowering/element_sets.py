"""An element set: the expressions of one element type, with tables of the inputs and constants of each element.

`(x[:-1] * x[1:] + t).sin()` is the term `sin(u0 * u1 + c0)`, with the tables u0 = [0, 1, ...], u1 = [1, 2, ...]
and c0 = t.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.ir.expr import SYMBOL, Expr, Pool, has_fixed_factor, toposort_exprs
from nlpbridge.compiler.ir.reporting import listing
from nlpbridge.compiler.lowering.elements import ACTIVE_INPUT, PASSIVE_INPUT, TERM_TOKEN
from nlpbridge.compiler.lowering.scalar_graph import ARITY, NAMES
from nlpbridge.errors import counted
from nlpbridge.jit.subset import Floats, Ints

# A column has one value per element and this many more, so that the widest vector, 8 doubles, may run past its end.
PADDING = 8
_LETTERS = {"inputs": "u", "constants": "c", "weights": "w"}


class Column(NamedTuple):
    """What a symbol of an element type stands for: one value per element, from one of the set's tables."""

    table: str  # "inputs", "constants" or "weights"
    number: int

    def __str__(self) -> str:
        return f"{_LETTERS[self.table]}{self.number}"


@dataclass(frozen=True, eq=False)
class ElementSet:
    terms: list[Expr]
    active: dict[Expr, int]  # the symbols to differentiate by, with their rows in `inputs`
    inputs: Ints  # slots, as (symbols, elements)
    constants: Floats  # (symbols, elements)
    levels: Ints  # per element, ascending
    first_slot: int
    lookup_tables: Floats  # all of the program's, end to end

    @property
    def count(self) -> int:
        return len(self.levels)

    @property
    def stride(self) -> int:
        """The distance between two columns of values."""
        return self.count + PADDING

    def term_slot(self, term: int) -> int:
        return self.first_slot + term * self.stride

    def has_param_factor(self) -> bool:
        """Whether a term has a factor that does not vary, yet is not known either, and so may be zero."""
        symbols = (self.terms[0].pool.symbol(Column("inputs", number)) for number in range(len(self.inputs)))
        passive = [symbol for symbol in symbols if symbol not in self.active]
        return bool(passive) and has_fixed_factor(self.terms, self.active, passive)

    def is_fixed(self, exprs: Iterable[Expr], params: range) -> bool:
        """Whether the expressions read no stored value but params."""
        columns = [expr.value for expr in toposort_exprs(exprs) if expr.op == SYMBOL]
        slots = self.inputs[[column.number for column in columns if column.table == "inputs"]]
        return bool(((slots >= params.start) & (slots < params.stop)).all())

    @property
    def line_count(self) -> int:
        return 1 + len(self.inputs) + len(self.constants) + len(self.terms)

    def lines(self) -> Iterator[str]:
        """A title, the tables, and each term with the slots that it fills."""
        first, last = self.levels[0], self.levels[-1]
        yield f"{counted(self.count, 'element')} at " + (
            f"level {first}" if first == last else f"levels {first} to {last}"
        )
        for number, slots in enumerate(self.inputs):
            yield f"  {Column('inputs', number)} = v{_first_few(slots, 'd')}"
        for number, values in enumerate(self.constants):
            yield f"  {Column('constants', number)} = {_first_few(values, 'g')}"
        for number, term in enumerate(self.terms):
            yield f"  v[{self.term_slot(number)}:{self.term_slot(number) + self.count}] = {term}"

    def __repr__(self) -> str:
        lines = self.lines()
        return listing(next(lines), map(str.strip, lines), self.line_count - 1)


def _first_few(row: Ints | Floats, style: str) -> str:
    return f"[{', '.join(format(value, style) for value in row[:6])}{', ...' if len(row) > 6 else ''}]"


def make_element_set(
    tokens: Ints, inputs: Ints, constants: Floats, levels: Ints, first_slot: int, lookup_tables: Floats
) -> ElementSet:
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

    input_count = 0
    for code, *operands in tokens.reshape(-1, 4).tolist():
        if code in (ACTIVE_INPUT, PASSIVE_INPUT):
            value = pool.symbol(Column("inputs", input_count))
            if code == ACTIVE_INPUT:
                active[value] = input_count
            input_count += 1
        elif code == TERM_TOKEN:
            value = values[operands[0]]
            terms.append(value)
        else:
            value = pool.exact(NAMES[code], *[next_constant() if k < 0 else values[k] for k in operands[: ARITY[code]]])
        values.append(value)
    return ElementSet(
        terms, active, inputs, np.array(varying).reshape(-1, len(levels)), levels, first_slot, lookup_tables
    )
