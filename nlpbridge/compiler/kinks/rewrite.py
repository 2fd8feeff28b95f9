"""Builds the lifted problem's graph from a proof.

    minimise abs(u).sum()    becomes    minimise t.sum()  with  u - t <= 0  and  -u - t <= 0

A constant piece becomes a bound on its variable, and no row.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.kinks.proof import Lifted, PieceRows, Proof
from nlpbridge.compiler.kinks.survey import broadcast_from, only_moves, origins
from nlpbridge.nlp import Indices, Vector


class LiftedGraph(NamedTuple):
    results: dict[str, Node]
    rows: Node  # a vector, of which no entry may be positive
    owners: Indices  # for each of those rows, the new variable that it keeps up
    floors: Vector  # the new variables' lower bounds
    hinges: Indices  # for each new variable, the user's own whose zero is its kink; -1 if there is none


def lifted_graph(proof: Proof, first: int) -> LiftedGraph:
    """The new variables begin at the offset `first`."""
    graph = proof.survey.nodes[0].graph
    variables = graph.node(Kind.VARIABLE, (), (proof.count,), first)
    new: dict[Node, Node] = {}
    for node in reversed(proof.passed):
        graph.line, args = node.line, tuple(new.get(arg, arg) for arg in node.args)
        if node in proof.lifted:
            new[node] = _with_variables(node, proof.lifted[node], variables)
        elif node in proof.one_sided:
            operand, slope, _ = proof.one_sided[node]
            new[node] = new.get(operand, operand) if slope > 0 else -new.get(operand, operand)
        elif args != node.args and node.kind is Kind.VIEW:
            new[node] = views.view(args[0], node.shape, *node.data)
        elif args != node.args:
            new[node] = graph.node(node.kind, args, node.shape, node.data, key=node)
    floors, varying = np.full(proof.count, -np.inf), []
    for rows in proof.rows:
        if rows.slope and not rows.node.is_constant:
            varying.append(rows._replace(node=new.get(rows.node, rows.node)))
        else:
            values = rows.node.tensor().numpy(force=True).reshape(-1)[rows.entries] if rows.slope else 0.0
            np.maximum.at(floors, rows.owners, rows.slope * values + rows.offset)
    owners = np.concatenate([np.zeros(0, np.int64), *(rows.owners for rows in varying)])
    pieces = _pieces(varying) - views.gather([variables], owners) if varying else views.gather([variables], owners)
    results = {name: new.get(node, node) for name, node in proof.survey.results.items()}
    return LiftedGraph(results, pieces, owners, floors, _hinges(proof))


def _hinges(proof: Proof) -> Indices:
    found, waiting = np.full(proof.count, -1), []
    for node, (entries, first, _) in proof.lifted.items():
        if (hinge := proof.survey.kinks[node].hinge) is not None:
            waiting.append((hinge, broadcast_from(hinge, node, entries), first + np.arange(entries.size)))
    while waiting:
        node, entries, owners = waiting.pop()
        if node.kind is Kind.VARIABLE and node in proof.survey.active:
            found[owners] = node.data + entries
        elif only_moves(node):
            waiting += [(arg, own, owners[which]) for arg, which, own in origins(node, entries)]
        elif node.is_operator("mul") or node.is_operator("div"):
            inner, factor = node.args[::-1] if node.data == "mul" and node.args[0].is_constant else node.args
            if factor.is_constant and factor.tensor().all() and factor.tensor().isfinite().all():
                waiting.append((inner, broadcast_from(inner, node, entries), owners))
    return found


def _with_variables(node: Node, lifted: Lifted, variables: Node) -> Node:
    own = views.narrow(variables, 0, lifted.first, lifted.entries.size)
    picked = views.addresses(0, node.shape)
    picked.reshape(-1)[lifted.entries] = views.addresses(1, own.shape)
    return views.gather([node, own if lifted.sense > 0 else -own], picked)


def _pieces(listed: list[PieceRows]) -> Node:
    """As a sparse product, which no stage takes in. So a stage differentiates each of its results only once."""
    numbers = {node: number for number, node in enumerate(dict.fromkeys(rows.node for rows in listed))}
    addresses = np.concatenate([(numbers[rows.node] << views.SOURCE_SHIFT) + rows.entries for rows in listed])
    used, columns = np.unique(addresses, return_inverse=True)
    counts = [rows.entries.size for rows in listed]
    slopes, offsets = np.repeat([(rows.slope, rows.offset) for rows in listed], counts, axis=0).T
    matrix = sp.csr_array((slopes, columns, np.arange(columns.size + 1)), (columns.size, used.size))
    pieces = views.flatten(algebra.sparse_product(matrix, views.gather(list(numbers), used[:, None])))
    return pieces + pieces.graph.constant(torch.from_numpy(offsets)) if offsets.any() else pieces
