"""Moves sums of one element's terms from the linear forms into its kernel.

A Runge-Kutta step's row is `x + h/6 (a + 2 b + 2 c + d)`, and each of those is a sum of terms too. Apart, every term
has a column of values, and another for each derivative, which a sparse product adds up one number at a time. As one
term, they are added in vector registers.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import scipy.sparse as sp

from nlpbridge.compiler.ir.expr import Expr
from nlpbridge.compiler.lowering.element_sets import ElementSet
from nlpbridge.compiler.lowering.program import Program
from nlpbridge.jit.subset import Floats
from nlpbridge.nlp import Indices

Readers = tuple[Indices, Indices, Floats]  # of a term: the forms, the element that each reads, and their factors


def sum_terms(program: Program) -> Program:
    """Only where that at least halves a set's terms: derivatives that terms share are shared no longer."""
    if all(len(each.terms) < 2 for each in program.element_sets):
        return program
    by_slot, element_sets, added = program.forms.tocsc(), [], []
    is_kept = np.ones(program.n_slots, bool)
    for each in program.element_sets:
        terms = _summed(each, by_slot) if len(each.terms) > 1 else []
        is_worthwhile = 0 < 2 * len(terms) <= len(each.terms)
        element_sets.append(replace(each, terms=[term for term, _ in terms]) if is_worthwhile else each)
        if is_worthwhile:
            is_kept[each.first_slot : each.term_slot(len(each.terms))] = False
            added += [(rows, each.term_slot(k) + which, factors) for k, (_, (rows, which, factors)) in enumerate(terms)]
    if not added:
        return program
    old = program.forms.tocoo()
    kept = is_kept[old.col]
    rows, slots, factors = map(np.concatenate, zip((old.row[kept], old.col[kept], old.data[kept]), *added, strict=True))
    indices = rows.astype(np.int32), slots.astype(np.int32)
    return replace(program, forms=sp.csr_array((factors, indices), old.shape), element_sets=element_sets)


def _summed(element_set: ElementSet, by_slot: Any) -> list[tuple[Expr, Readers]]:
    """Terms are summed if, in every element, the same form reads them with the same factors."""
    count, pool, apart = element_set.count, element_set.terms[0].pool, list[tuple[Expr, Readers]]()
    sums: dict[bytes, tuple[Indices, list[Expr]]] = {}
    for number, term in enumerate(element_set.terms):
        starts = by_slot.indptr[element_set.term_slot(number) :][: count + 1]
        rows = by_slot.indices[starts[0] : starts[-1]]
        factors = by_slot.data[starts[0] : starts[-1]]
        lengths = np.diff(starts)
        width = int(lengths[0])
        is_alike = 0 < width <= len(element_set.terms) and (lengths == width).all()
        if not (is_alike and (factors.reshape(count, width) == factors[:width]).all() and np.isfinite(factors).all()):
            apart.append((term, (rows, np.repeat(np.arange(count), lengths), factors)))
            continue
        for k, factor in enumerate(factors[:width].tolist()):
            summand = term if factor == 1 else pool.exact("mul", pool.wrap(factor), term)
            sums.setdefault(rows[k::width].tobytes(), (rows[k::width], []))[1].append(summand)
    every: tuple[Indices, Floats] = np.arange(count), np.ones(count)
    return apart + [
        (reduce(lambda a, b: pool.exact("add", a, b), parts), (rows, *every)) for rows, parts in sums.values()
    ]
