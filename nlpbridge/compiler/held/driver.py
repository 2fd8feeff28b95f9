"""What runs an operation that holds a function: native calls for its values, and for its local derivatives.

The derivatives join the sparse chain rule as triplets, like a kernel's. So a driver needs no product of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from nlpbridge.compiler.ir.held import Body
from nlpbridge.jit.plans import Calls, bind
from nlpbridge.jit.procedures import Procedure, call
from nlpbridge.jit.subset import Floats
from nlpbridge.nlp import Indices, Mask, Vector


class InnerMatrix(NamedTuple):
    """A sparse matrix of the inner function, sorted by row. `compute` fills `entries`."""

    rows: Indices
    cols: Indices
    entries: Vector
    compute: Procedure


class Inner(ABC):
    """The held function, compiled, as a map from `x` to `out`. Several drivers may share it, one after another.

    `x` has its arguments, and from `n_arguments` on what it closes over. It fails by giving NaN.
    """

    body: Body
    x: Vector
    n_arguments: int
    out: Vector
    values: Procedure
    weights: Vector  # one for each entry of `out`
    is_native: bool

    @property
    @abstractmethod
    def jacobian(self) -> InnerMatrix:
        """Its columns index `x`. To be computed just after the values at this `x`."""

    @property
    @abstractmethod
    def hessian(self) -> InnerMatrix:
        """One triangle of that of `weights` · `out`. To be computed just after the Jacobian at this `x`."""

    @abstractmethod
    def linear_rows(self) -> Mask: ...

    @abstractmethod
    def beside(self, key: Hashable, make: Callable[[], Body]) -> Inner:
        """Another body that is made from a part of this one. It is compiled once for each key."""


class LocalBlock(NamedTuple):
    """Local derivatives, in which repeats add up. `calls` fill `values`.

    Inputs are numbered from 0, and results after the last input; only a Jacobian's rows count results from 0. A result
    may depend on earlier ones.
    """

    rows: Indices
    cols: Indices
    values: Vector
    calls: Calls
    is_constant: Mask | bool = False  # for a Jacobian, whether an entry is proven the same at all inputs


class Driver(ABC):
    """Each method builds calls, once. At a point they run in this order, so each may use what those before it left.

    `inputs` has the operands and then what the function closes over, and `active` tells which have a derivative.
    """

    def __init__(self, operation: Any, inner: Inner, inputs: Vector, active: Mask, results: Vector) -> None:
        self.operation, self.inner, self.inputs, self.active, self.results = operation, inner, inputs, active, results
        self.is_native = inner.is_native  # otherwise it calls back into Python
        self.closed = len(inner.x) - inner.n_arguments
        self.first_closed = len(inputs) - self.closed

    @classmethod
    def objection(cls, operation: Any, body: Body, compiled: Callable[[], Inner]) -> str:
        """In words, why plain PyTorch is the better way to this operation's derivatives, if it is."""
        return ""

    @abstractmethod
    def values(self) -> Calls:
        """They fill `results`; with NaN throughout, if the operation fails."""

    @abstractmethod
    def jacobian(self) -> LocalBlock: ...

    @abstractmethod
    def hessian(self, seed: Vector) -> LocalBlock:
        """One triangle of that of seed · results."""

    def failure(self) -> Exception | None:
        """Why the latest values are NaN, if the driver can tell. Otherwise a plain run is asked."""
        return None

    def is_doubtful(self) -> bool:
        """Whether its derivatives at the latest values may not be those of the values, so that they need a check."""
        return False

    def closing(self) -> Calls:
        """Calls that give the inner function what it closes over. They come first at each of the three turns."""
        return copying(self.inputs[self.first_closed :], self.inner.x[self.inner.n_arguments :])


def calling(procedure: Procedure) -> Calls:
    return bind(_call, 0, 1, procedure)


def _call(begin: int, end: int, procedure: int) -> None:
    call(procedure)


def copying(source: Vector, target: Vector) -> Calls:
    assert len(source) == len(target)
    return bind(copy, 0, len(source), source, target)


def copy(begin: int, end: int, source: Floats, out: Floats) -> None:
    for k in range(begin, end):
        out[k] = source[k]
