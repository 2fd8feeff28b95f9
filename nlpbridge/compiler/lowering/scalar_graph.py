"""The scalar graph: one node per number, held in arrays.

A node is an index. The variables come first and then the params. A negative index `k` is the
constant `constants[~k]`; -1 is zero, and also fills the place of an absent operand.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.ir.reporting import listing
from nlpbridge.errors import counted
from nlpbridge.jit.subset import Bytes, Floats, Ints

# A stage appears as a STAGE_INPUT for each number that is computed for it, then one STAGE node, then its results.
# An OUTPUT marks one entry of a function's value.
VARIABLE, PARAM, STAGE, ACTIVE_RESULT, PASSIVE_RESULT, STAGE_INPUT, OUTPUT, FIRST_OPERATOR = range(8)
CODES = {name: FIRST_OPERATOR + k for k, name in enumerate(OPERATORS)}
NAMES = {code: name for name, code in CODES.items()}
ADD, SUB, MUL, DIV = (CODES[name] for name in ("add", "sub", "mul", "div"))
ZERO = -1
_SPECIAL_NAMES = ("variable", "param", "stage", "active_result", "passive_result", "stage_input", "output")

# A node's flags, which `simplify` sets
LINEAR = 1  # a sum, a difference, or a constant multiple of one node
ACTIVE = 2  # may have a derivative
FEEDS_NONLINEAR = 4  # an operand of a node that is not LINEAR
HUB = 8  # used so widely that two terms which share it need not belong together

ARITY = np.array([0] * STAGE_INPUT + [1, 1] + [operator.arity for operator in OPERATORS.values()], np.uint8)
DIFFERENTIABLE = np.array([1] * FIRST_OPERATOR + [op.partials is not None for op in OPERATORS.values()], np.uint8)


class ScalarGraph(NamedTuple):
    size: int
    codes: Bytes
    operands: Ints  # three per node
    constants: Floats
    uses: Ints  # how many live nodes read each; all 0 until `simplify` has counted them
    flags: Bytes
    lookup_tables: Floats  # end to end

    def summary(self) -> str:
        live = np.count_nonzero(self.uses)
        return counted(self.size, "scalar") + (f", {live:,} live" if live else "")

    def __repr__(self) -> str:
        """One line for each node; once it is simplified, for each live node."""
        shown = np.flatnonzero(self.uses) if self.uses.any() else np.arange(self.size)
        return listing(f"scalar graph of {self.summary()}", (self._line(int(k)) for k in shown), len(shown))

    def _line(self, node: int) -> str:
        code = int(self.codes[node])
        operands = self.operands[3 * node : 3 * node + ARITY[code]]
        texts = ", ".join(f"s{k}" if k >= 0 else f"{self.constants[~k]:g}" for k in operands)
        return f"s{node} = {NAMES.get(code) or _SPECIAL_NAMES[code]}" + (f"({texts})" if texts else "")


class ScalarBuilder:
    """Appends nodes, a whole array at a time or, for Python loops over scalars, cheaply one by one."""

    def __init__(self, variables: int, params: int) -> None:
        self.size = 0
        self._codes = np.empty(variables + params + 1024, np.uint8)
        self._operands = np.empty((len(self._codes), 3), np.int32)
        self._pending: list[tuple[int, int, int, int]] = []
        self._constants: list[Any] = [np.zeros(1)]
        self._constant_count = 1
        self._lookup_tables: list[Any] = [np.zeros(0)]
        self._lookup_count = 0
        self.append(VARIABLE, (variables,))
        self.append(PARAM, (params,))

    def constant(self, values: Any) -> Any:
        values = np.asarray(values)
        first, self._constant_count = self._constant_count, self._constant_count + values.size
        self._constants.append(values.reshape(-1))
        return ~np.arange(first, self._constant_count, dtype=np.int32).reshape(values.shape) if values.ndim else ~first

    def lookup_table(self, values: Floats) -> tuple[int, int]:
        """Keep a table. Returns two constants: where it starts, and its length."""
        first, self._lookup_count = self._lookup_count, self._lookup_count + values.size
        self._lookup_tables.append(values.reshape(-1))
        return self.constant(float(first)), self.constant(float(values.size))

    def append_one(self, code: int, a: int, b: int = ZERO, c: int = ZERO) -> int:
        self._pending.append((code, a, b, c))
        self.size += 1
        return self.size - 1

    def append(self, code: int, shape: tuple[int, ...], *operands: Any) -> Ints:
        """Operands broadcast to `shape`."""
        self._flush()
        first = self.size
        self.size += math.prod(shape)
        self._reserve(first)
        self._codes[first : self.size] = code
        block = self._operands[first : self.size].reshape(*shape, 3)
        for k in range(3):
            block[..., k] = operands[k] if k < len(operands) else ZERO
        return np.arange(first, self.size, dtype=np.int32).reshape(shape)

    def running_sums(self, terms: Ints, starts: Any) -> Ints:
        """For each of the flat `terms`, the sum up to it, counting again from each of `starts`."""
        before = np.arange(self.size - 1, self.size - 1 + len(terms), dtype=np.int32)
        before[starts] = ZERO
        return self.append(ADD, terms.shape, before, terms)

    def finish(self) -> ScalarGraph:
        """The graph, in which equal constants are one."""
        self._flush()
        bits, renumbered = np.unique(np.concatenate(self._constants).view(np.uint64), return_inverse=True)
        constants = bits.view(np.float64)
        renumbered[constants[renumbered] == 0] = 0
        operands = self._operands[: self.size].reshape(-1)
        for part in np.array_split(operands, self.size // 1_000_000 + 1):  # in parts, to bound the temporaries
            fixed = part < ZERO
            part[fixed] = ~renumbered[~part[fixed]]
        uses, flags = np.zeros(self.size, np.int32), np.zeros(self.size, np.uint8)
        tables = np.concatenate(self._lookup_tables)
        return ScalarGraph(self.size, self._codes[: self.size], operands, constants, uses, flags, tables)

    def _reserve(self, filled: int) -> None:
        if self.size > len(self._codes):
            codes, operands = np.empty(2 * self.size, np.uint8), np.empty((2 * self.size, 3), np.int32)
            codes[:filled], operands[:filled] = self._codes[:filled], self._operands[:filled]
            self._codes, self._operands = codes, operands

    def _flush(self) -> None:
        if self._pending:
            first, rows = self.size - len(self._pending), np.array(self._pending, np.int32)
            self._reserve(first)
            self._codes[first : self.size], self._operands[first : self.size] = rows[:, 0], rows[:, 1:]
            self._pending.clear()
