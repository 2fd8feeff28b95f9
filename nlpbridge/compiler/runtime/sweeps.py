"""The chain rule at run time: sweeps of one vector through the defined variables, and a Chain's sparse vectors.

A sweep is a sparse triangular solve in place. With local derivatives dd/dx = a and de/dd = b, a forward sweep (jvp)
does `v[d] += a * v[x]; v[e] += b * v[d]`, and a backward sweep (vjp) does `v[d] += b * v[e]; v[x] += a * v[d]`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nlpbridge.compiler.autodiff.sparse_chain import Chain, Vectors
from nlpbridge.compiler.autodiff.triplets import Triplets
from nlpbridge.compiler.runtime.spmv import Sources, assemble
from nlpbridge.jit.plans import Calls, PlanStep, PythonStep, bind, chained, check_indices, read_only
from nlpbridge.jit.subset import Floats, Ints
from nlpbridge.nlp import Vector

INFINITY = math.inf
SHORTEST_VECTORISED = 8  # consecutive columns get a loop without indices once they fill the widest vector


def triplet_product(
    triplets: Triplets, values: Vector, vector: Vector, out: Vector | None, size: int, strong_zeros: bool
) -> Calls:
    """Add the triplets' matrix times `vector` to `out`, one triplet after another, so the two may be one array."""
    check_indices(triplets.rows, size if out is None else len(out))
    check_indices(triplets.cols, len(vector))
    check_indices(triplets.sources, len(values))
    triplets = triplets._replace(factors=read_only(triplets.factors))
    return bind(_multiply_in_order, 0, len(triplets.rows), *triplets, values, vector, int(strong_zeros), out)


def sweep(
    triplets: Triplets,
    values: Vector,
    vector: Vector,
    stages: Sequence[tuple[int, PythonStep]],
    strong_zeros: bool,
    backward: bool,
) -> list[PlanStep]:
    """Carry `vector` through the rows of `triplets`: tangents forward, or adjoints backward.

    `stages` has, in ascending order, the first slot of each stage's results and its jvp or vjp step.
    """
    triplets = triplets.take(np.argsort(triplets.rows, kind="stable"))
    edges = [0, *np.searchsorted(triplets.rows, [slot for slot, _ in stages]), len(triplets.rows)]
    steps: list[PlanStep] = []
    for k, (start, stop) in enumerate(zip(edges, edges[1:], strict=False)):
        order = np.arange(start, stop)
        part = triplets.take(order[::-1]).transposed() if backward else triplets.take(order)
        steps.append(triplet_product(part, values, vector, vector, len(vector), strong_zeros))
        steps += [step for _, step in stages[k : k + 1]]
    return steps[::-1] if backward else steps


def run_chain(chain: Chain, sources: Sources, strong_zeros: bool) -> tuple[Calls, Triplets]:
    """The calls that compute a chain's vectors, which join `sources`, and its matrix in terms of those."""
    vectors, links = chain.vectors, chain.links
    total = int(vectors.starts[-1])
    vectors = vectors._replace(columns=vectors.columns[:total].copy())
    check_indices(vectors.columns, vectors.n)
    coefficients, values = np.zeros(len(vectors.link_sources)), np.zeros(total + vectors.n)
    weigh = assemble(coefficients, len(coefficients), links.rows, links.factors, links.sources, sources)
    filled = np.flatnonzero(np.diff(vectors.starts)).astype(np.int32)
    combine = bind(_combine, 0, len(filled), filled, vectors, coefficients, values, int(strong_zeros))
    return chained([weigh, combine]), chain.result._replace(sources=chain.result.sources + sources.add(values))


# What follows are native routines. With `strong_zeros`, zero times NaN or infinity is zero: the zero may come from
# a `where` that ignores the other factor.


def _multiply_in_order(
    begin: int,
    end: int,
    rows: Ints,
    cols: Ints,
    factors: Floats,
    sources: Ints,
    values: Floats,
    vector: Floats,
    strong_zeros: int,
    out: Floats,
) -> None:
    for k in range(begin, end):
        entry, component = factors[k] * values[sources[k]], vector[cols[k]]
        if not strong_zeros or (entry != 0.0 and component != 0.0):
            out[rows[k]] += entry * component


def _combine(
    begin: int, end: int, filled: Ints, vectors: Vectors, coefficients: Floats, values: Floats, strong_zeros: int
) -> None:
    """Compute each vector from its links. One with consecutive columns is summed in place.

    Any other is scattered into a dense scratch vector at the end of `values`, and gathered from there.
    """
    n, starts, columns = vectors.n, vectors.starts, vectors.columns
    link_starts, link_sources, link_lengths = vectors.link_starts, vectors.link_sources, vectors.link_lengths
    scratch = starts[vectors.total]
    for k in range(begin, end):
        vector = filled[k]
        start, stop, base = starts[vector], starts[vector + 1], scratch
        in_place = columns[stop - 1] - columns[start] == stop - 1 - start
        if in_place:
            base = start - columns[start]
            for at in range(start, stop):
                values[at] = 0.0
        for link in range(link_starts[vector], link_starts[vector + 1]):
            source, length, coefficient = link_sources[link], link_lengths[link], coefficients[link]
            if not length or (strong_zeros and coefficient == 0.0):
                continue
            if source < n:
                values[base + source] += coefficient
                continue
            first = starts[source]
            if strong_zeros and not abs(coefficient) < INFINITY:
                for at in range(first, first + length):
                    if values[at] != 0.0:
                        values[base + columns[at]] += coefficient * values[at]
            elif length >= SHORTEST_VECTORISED and columns[first + length - 1] - columns[first] == length - 1:
                shift = base + columns[first] - first
                for at in range(first, first + length):
                    values[at + shift] += coefficient * values[at]
            else:
                for at in range(first, first + length):
                    values[base + columns[at]] += coefficient * values[at]
        if not in_place:
            for at in range(start, stop):
                values[at], values[scratch + columns[at]] = values[scratch + columns[at]], 0.0
