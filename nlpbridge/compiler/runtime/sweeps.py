"""The chain rule at run time: sweeps of one vector through the states, and the sparse vectors of a Chain."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from nlpbridge.compiler.autodiff.sparse_chain import Chain, Vectors
from nlpbridge.compiler.autodiff.triplets import Triplets
from nlpbridge.compiler.runtime.spmv import Sources, assemble
from nlpbridge.jit.plans import Calls, Step, bind, chained, check_indices
from nlpbridge.jit.translate import Floats, Ints
from nlpbridge.nlp import Vector

INFINITY = math.inf


def product(
    entries: Triplets, values: Vector, vector: Vector, out: Vector | None, size: int, strong_zeros: bool
) -> Calls:
    """Add the entries' matrix times `vector` to `out`, entry by entry in order, so that the two may be one array."""
    check_indices(entries.rows, size if out is None else len(out))
    check_indices(entries.cols, len(vector))
    check_indices(entries.sources, len(values))
    return bind(_multiply_in_order, 0, len(entries.rows), *entries, values, vector, int(strong_zeros), out)


def sweep(
    entries: Triplets,
    values: Vector,
    vector: Vector,
    stages: Sequence[tuple[int, Callable[[Vector], None]]],
    strong_zeros: bool,
    backward: bool,
) -> list[Step]:
    """Carry `vector` through the rows of `entries`: tangents forward, or adjoints backward.

    `stages` has, in ascending order, the first slot of each stage's results and the step that passes it.
    """
    entries = entries.take(np.argsort(entries.rows, kind="stable"))
    edges = [0, *np.searchsorted(entries.rows, [slot for slot, _ in stages]), len(entries.rows)]
    steps: list[Step] = []
    for k, (start, stop) in enumerate(zip(edges, edges[1:], strict=False)):
        order = np.arange(start, stop)
        part = entries.take(order[::-1]).transposed() if backward else entries.take(order)
        steps.append(product(part, values, vector, vector, len(vector), strong_zeros))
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


# What follows are native routines. Where the program `strong_zeros`, a zero factor means that a `where`
# is ignoring the other one, so it must win over a NaN.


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
    """A vector without gaps is summed in place, and any other in the scratch space behind the last."""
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
            elif length >= 8 and columns[first + length - 1] - columns[first] == length - 1:
                shift = base + columns[first] - first
                for at in range(first, first + length):
                    values[at + shift] += coefficient * values[at]
            else:
                for at in range(first, first + length):
                    values[base + columns[at]] += coefficient * values[at]
        if not in_place:
            for at in range(start, stop):
                values[at], values[scratch + columns[at]] = values[scratch + columns[at]], 0.0
