"""The record of a captured function: a graph of immutable float64 tensors, which holds no values."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.ir.reporting import MAX_CHARACTERS, listing, shortened
from nlpbridge.compiler.ir.symbolic import Symbolic
from nlpbridge.errors import UNKNOWN_LINE, counted
from nlpbridge.nlp import Indices

Shape = tuple[int, ...]


class Kind(IntEnum):
    """What a node computes, and what its `data` is."""

    VARIABLE = auto()  # its offset among the flat variables
    PARAM = auto()  # its offset among the flat params
    CONSTANT = auto()  # a float if it has no dimensions, else a contiguous tensor
    ELEMENTWISE = auto()  # an operator's name; the arguments broadcast
    VIEW = auto()  # Strides into the row-major argument
    GATHER = auto()  # a Picks, which chooses among the arguments' entries
    SUM = auto()  # the axes summed, which stay with length 1
    CUMSUM = auto()  # nothing; along the last axis
    SPARSE = auto()  # a CSR matrix that multiplies the two-dimensional argument from the left
    MATMUL = auto()  # nothing; (batch, m, k) times (batch, k, n)
    OPAQUE = auto()  # an Opaque
    # These have a Factoring. Their first argument is the batch of matrices to factorise, without its derivative, and
    # the second is the same with it. Each result has three axes. See matrices/whole.py.
    SOLVE = auto()  # the third argument holds the right sides
    CHOLESKY = auto()
    DET = auto()
    LOGDET = auto()  # log |det|
    SIGN = auto()  # the determinant's; no second argument
    INFO = auto()  # 0 unless the factorisation fails; no second argument


FACTORED = frozenset({Kind.SOLVE, Kind.CHOLESKY, Kind.DET, Kind.LOGDET, Kind.SIGN, Kind.INFO})


class Factoring(NamedTuple):
    method: Literal["lu", "cholesky", "lower", "upper"]  # a triangle is its own factor
    transposed: bool = False  # the node's second argument is the transpose of its first


class Strides(NamedTuple):
    steps: tuple[int, ...]
    offset: int


@dataclass(frozen=True, eq=False)
class Picks:
    """For each entry of the result, the argument that it comes from and its flat position there."""

    sources: Indices
    positions: Indices


@dataclass(frozen=True, eq=False)
class Opaque:
    """An operation without a rule, which autograd differentiates.

    If `differentiable`, it maps a (batch, inputs) first argument to (batch, outputs), row by row.
    """

    name: str
    function: Callable[..., Tensor]
    differentiable: bool
    curved: bool = True  # may have a second derivative
    smooth: bool = True
    gradcheck: Callable[[int], None] | None = None  # raises unless the user's own derivative of that order is right
    is_stationary: bool = False  # its first argument has no slope at any point, only curvature


class Shortcut(NamedTuple):
    """The PyTorch call that a node was expanded from. See capture/rules/shortcuts.py."""

    function: Callable[..., Tensor]  # of the operands' values; autograd can differentiate it twice
    operands: tuple[Node, ...]


class Node(Symbolic):
    """One tensor. It is `active` if it may have a derivative with respect to the variables."""

    __slots__ = ("active", "args", "data", "graph", "kind", "line", "order", "shape")

    def __init__(self, graph: Graph, kind: Kind, args: tuple[Node, ...], shape: Shape, data: Any, active: bool) -> None:
        self.graph, self.kind, self.args, self.shape, self.data, self.active = graph, kind, args, shape, data, active
        self.line, self.order = graph.line, graph.size

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.kind is Kind.CONSTANT

    def tensor(self) -> Tensor:
        """The value of a constant."""
        return self.data if self.shape else torch.tensor(self.data, dtype=torch.float64, device="cpu")

    def is_operator(self, name: str) -> bool:
        return self.kind is Kind.ELEMENTWISE and self.data == name

    def build(self, operator: str, operands: tuple[Any, ...]) -> Node:
        return self.graph.elementwise(operator, operands)

    @property
    def operation(self) -> str:
        """The name of what it computes."""
        if self.kind is Kind.OPAQUE:
            return f"opaque {self.data.name}"
        return self.data if self.kind is Kind.ELEMENTWISE else self.kind.name.lower()

    def __repr__(self) -> str:
        """Such as `%4: [2, 3] = mul(%1, 0.5)`."""
        parts = [arg._reference() for arg in self.args[:MAX_CHARACTERS]]
        if self.kind in (Kind.VARIABLE, Kind.PARAM):
            parts.append(f"offset={self.data}")
        elif self.kind is Kind.VIEW:
            parts += [f"steps={list(self.data.steps)}", f"offset={self.data.offset}"]
        elif self.kind is Kind.SUM:
            parts.append(f"axes={list(self.data)}")
        elif self.kind is Kind.SPARSE:
            parts.append(f"nonzeros={self.data.nnz}")
        elif self.is_constant:
            values = self.tensor().reshape(-1)[:5].tolist()
            parts += [f"{value:g}" for value in values[:4]] + ["..."] * (len(values) > 4)
        return shortened(f"%{self.order}: {list(self.shape)} = {self.operation}({', '.join(parts)})")

    def _reference(self) -> str:
        return f"{self.data:g}" if self.is_constant and not self.shape else f"%{self.order}"


class Graph:
    """Builds nodes, giving equal ones one object, so that functions share the work they repeat."""

    def __init__(self) -> None:
        self.line = UNKNOWN_LINE
        self.size = 0
        self._known: dict[Any, Node] = {}
        # What rules know of nodes, for later rules. ("inverse", node), for one, is the solve that replaces a product.
        self.facts: dict[tuple[str, Node], Any] = {}
        self.shortcuts: dict[Node, Shortcut] = {}

    def __repr__(self) -> str:
        return listing(f"graph of {counted(self.size, 'node')}", map(repr, self._known.values()), len(self._known))

    def forget(self) -> None:
        """Drop the index of nodes, so that each lives only while a result needs it."""
        self._known.clear()
        self.facts.clear()

    def node(self, kind: Kind, args: tuple[Node, ...], shape: Shape, data: Any = None, key: Any = None) -> Node:
        """A node; `key` stands for `data` that cannot be hashed."""
        key = (kind, args, shape, data if key is None else key)
        found = self._known.get(key)
        if found is None:
            found = self._known[key] = Node(self, kind, args, shape, data, _is_active(kind, args, data))
            self.size += 1
        return found

    def number(self, value: float) -> Node:
        value = float(value)
        return self.node(Kind.CONSTANT, (), (), value, value.hex())

    def constant(self, tensor: Tensor) -> Node:
        """A snapshot of a real tensor."""
        if not tensor.ndim:
            return self.number(tensor.item())
        tensor, shape = tensor.detach().to(torch.float64), tuple(tensor.shape)
        flat = tensor.reshape(-1)
        # A checksum of a few entries finds candidates cheaply. After eight that differ, the constant is not shared.
        sample = zlib.crc32(flat[:: len(flat) // 256 + 1].to("cpu", copy=True).numpy().tobytes())
        for attempt in range(8):
            key = (sample, tensor.device, attempt)
            found = self._known.get((Kind.CONSTANT, (), shape, key))
            if found is None:
                break
            if torch.equal(found.data, tensor):
                return found
        else:
            key = (sample, tensor.device, -self.size)
        return self.node(Kind.CONSTANT, (), shape, tensor.clone(memory_format=torch.contiguous_format), key)

    def wrap(self, operand: Node | float) -> Node:
        return operand if isinstance(operand, Node) else self.number(operand)

    def elementwise(self, operator: str, operands: Iterable[Node | float]) -> Node:
        args = tuple([operand if type(operand) is Node else self.number(operand) for operand in operands])  # type: ignore[arg-type]
        shape, varies = args[0].shape, False
        for arg in args:
            varies = varies or arg.kind is not Kind.CONSTANT
            if arg.shape and arg.shape != shape:
                shape = np.broadcast_shapes(shape, arg.shape) if shape else arg.shape
        if not varies:
            return self.constant(OPERATORS[operator].evaluate(*on_one_device(args)))
        if operator == "mul" and args[0] is args[1]:
            operator, args = "square", args[:1]
        return self.node(Kind.ELEMENTWISE, args, shape, operator)


def on_one_device(constants: Sequence[Node]) -> list[Tensor]:
    """Their values. Constants that rules make are on the CPU, so they go to the user's device if they meet it."""
    tensors = [constant.tensor() for constant in constants]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    return tensors if device is None else [tensor.to(device) for tensor in tensors]


def _is_active(kind: Kind, args: tuple[Node, ...], data: Any) -> bool:
    if kind is Kind.ELEMENTWISE and OPERATORS[data].partials is None:
        return False
    if kind is Kind.OPAQUE:
        return data.differentiable
    for arg in args:
        if arg.active:
            return True
    return kind is Kind.VARIABLE


def toposort(roots: Iterable[Node], within: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all they are computed from, arguments first; `within` limits whose arguments count."""
    seen, stack = set(), list(roots)
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            if within is None or within(node):
                stack.extend(node.args)
    return sorted(seen, key=lambda node: node.order)


def format_graph(results: Mapping[str, Node]) -> str:
    """The nodes that the named results need, one a line. Numbers are shown where they are used."""
    nodes = [node for node in toposort(results.values()) if node.shape or not node.is_constant]
    names = ", ".join(f"{name} = {node._reference()}" for name, node in results.items())
    return listing(shortened(f"graph of {names}"), map(repr, nodes), len(nodes))
