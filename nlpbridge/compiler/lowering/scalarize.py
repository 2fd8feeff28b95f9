"""Expands the native part of a tensor graph into the scalar graph (scalarization).

Each tensor becomes an array of scalar nodes, so NumPy does the index work. If x is [s0, s1, s2], then `x[1:]` is [s1,
s2] and adds no node, while `x[1:] * x[:-1]` adds s3 = mul(s1, s0) and s4 = mul(s2, s1). A sum becomes a chain of
additions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.operators import WithTable
from nlpbridge.compiler.lowering import scalar_graph
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.lowering.scalar_graph import CODES, MUL, ZERO, ScalarBuilder, ScalarGraph
from nlpbridge.jit.subset import Ints


class StageNodes(NamedTuple):
    """Where a region meets the scalar graph."""

    region: Region
    inputs: list[Ints]
    marker: int  # the STAGE node, which its results follow


def scalarize(
    steps: Sequence[Node | Region], results: Sequence[Node], variables: int, params: int
) -> tuple[ScalarGraph, list[StageNodes]]:
    scalarizer = _Scalarizer(variables, params)
    stages = []
    for step in steps:
        if isinstance(step, Region):
            stages.append(scalarizer.stage(step))
        elif step.args:
            scalarizer.operation(step)
    for result in results:
        scalarizer.builder.append(scalar_graph.OUTPUT, result.shape, scalarizer.of(result))
    return scalarizer.builder.finish(), stages


class _Scalarizer:
    """Keeps, for each node, the scalars that it holds: an array of them, or an int if it has no axes."""

    def __init__(self, variables: int, params: int) -> None:
        self.builder = ScalarBuilder(variables, params)
        self._variables = variables
        self._scalars: dict[Node, Any] = {}
        self._tables: dict[WithTable, tuple[int, int]] = {}

    def of(self, node: Node) -> Any:
        found = self._scalars.get(node)
        if found is None:
            found = self._keep(node, self._leaf(node))
        return found

    def _keep(self, node: Node, found: Any) -> Any:
        self._scalars[node] = found = found if node.shape else int(found)
        return found

    def _leaf(self, node: Node) -> Any:
        if node.is_constant:
            return self.builder.constant(node.data.cpu().numpy() if node.shape else node.data)
        first = node.data + (self._variables if node.kind is Kind.PARAM else 0)
        return np.arange(first, first + node.size, dtype=np.int32).reshape(node.shape)

    def stage(self, region: Region) -> StageNodes:
        inputs = []
        for node in region.inputs:
            ids = np.array(self.of(node), np.int32).reshape(-1)
            if node.kind is not Kind.PARAM:
                computed = (ids < 0) | (ids >= self._variables)
                ids[computed] = self.builder.append(scalar_graph.STAGE_INPUT, (int(computed.sum()),), ids[computed])
            inputs.append(ids)
        marker = int(self.builder.append(scalar_graph.STAGE, ()))
        for node in region.outputs:
            self._keep(
                node,
                self.builder.append(
                    scalar_graph.ACTIVE_RESULT if node.active else scalar_graph.PASSIVE_RESULT, node.shape
                ),
            )
        return StageNodes(region, inputs, marker)

    def operation(self, node: Node) -> None:
        args = [self.of(arg) for arg in node.args]
        if isinstance(node.data, WithTable):
            if node.data not in self._tables:
                self._tables[node.data] = self.builder.lookup_table(node.data.table.cpu().numpy())
            args += self._tables[node.data]
        if node.kind is Kind.ELEMENTWISE and not node.shape:
            self._scalars[node] = self.builder.append_one(CODES[str(node.data)], *args)
        elif node.kind is Kind.VIEW and not node.shape and node.args[0].shape:
            self._scalars[node] = args[0].item(node.data.offset)
        else:
            self._keep(node, self._on_arrays(node, [np.asarray(arg, np.int32) for arg in args]))

    def _on_arrays(self, node: Node, args: list[Ints]) -> Ints:
        match node.kind:
            case Kind.ELEMENTWISE:
                return self.builder.append(CODES[str(node.data)], node.shape, *args)
            case Kind.VIEW | Kind.GATHER:
                return views.rearranged(node, args)
            case Kind.SUM:
                terms = np.moveaxis(args[0], node.data, range(-len(node.data), 0))
                return self._running_sums(terms.reshape(node.size, -1))[:, -1].reshape(node.shape)
            case Kind.CUMSUM:
                return self._running_sums(args[0])
            case Kind.MATMUL:
                a, b = args[0][:, :, None, :], args[1].swapaxes(1, 2)[:, None, :, :]
                return self._running_sums(self.builder.append(MUL, (*node.shape, a.shape[-1]), a, b))[..., -1]
            case _:
                return self._sparse_product(node.data, args[0])

    def _running_sums(self, terms: Ints) -> Ints:
        return self.builder.running_sums(terms.reshape(-1), slice(None, None, terms.shape[-1])).reshape(terms.shape)

    def _sparse_product(self, matrix: Any, ids: Ints) -> Ints:
        terms = ids.T[:, matrix.indices]
        if (matrix.data != 1).any():
            terms = self.builder.append(MUL, terms.shape, self.builder.constant(matrix.data), terms)
        filled = np.flatnonzero(np.diff(matrix.indptr))
        starts = matrix.indptr[filled] + matrix.nnz * np.arange(len(terms))[:, None]
        sums = self.builder.running_sums(terms.reshape(-1), starts.reshape(-1)).reshape(terms.shape)
        result = np.full((matrix.shape[0], len(terms)), ZERO, np.int32)
        result[filled] = sums[:, matrix.indptr[filled + 1] - 1].T
        return result
