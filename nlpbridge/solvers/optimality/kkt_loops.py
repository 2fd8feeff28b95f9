"""The arithmetic of the KKT system, as native routines. `kkt_system.py` says what it is."""

from __future__ import annotations

import math
from typing import NamedTuple

from nlpbridge.jit.subset import Flags, Floats, Longs, call_address, record_at
from nlpbridge.linalg.front import NEGATIVE, SCALED, ZERO
from nlpbridge.linalg.multifrontal import DONE, System
from nlpbridge.linalg.sequence import Sequence
from nlpbridge.solvers.optimality.equations import Equations, SparseEntries
from nlpbridge.solvers.optimality.typical_matrix import TypicalMatrix, take_typical_pivots

MOST_REFINEMENTS, CONVERGED, SOLVABLE = 8, 1e-13, 1e-5  # the last two are relative residuals
ENOUGH_FOR_A_STEP = 1e-11  # the residual that a Newton step on unshifted factors may leave
SCALING_SWEEPS = 1
FLAT_GROWTH = 1e9  # of a solution over its right-hand side: within a hundredth of what a step's shift allows
MOST_CANCELLATION = 1e3
LEAST_TRUST = 1e-6  # below this, the shift of the diagonal hides how small the least multipliers are
# The shifts make every pivot order possible. Insisting on large pivots would make a singular matrix's factors dense.
PIVOT_THRESHOLD = 1e-14
LEAST_REPLAYED_PIVOT = 1e-8  # of its terms. A matrix that is at all doubtful gets a search
# Positions in `Kkt.words`: the addresses of a System and of its routines, and the same for a Sequence, if there is one.
LDL, FACTORISE, SUBSTITUTE, SEQUENCE, REPLAY, SUBSTITUTE_REPLAYED = range(6)
BORROWED = 6  # another Sequence that has the typical pivots for these limits, and is in the processor's cache already
REPLAYED = 7  # the Sequence that has the latest factors, if any
FIRST_LIFTED = 8  # the first variable that stands for a kink
MINDS_FLATNESS, WORDS = 9, 10  # see `KktSystem.minds_flatness`


class Kkt(NamedTuple):
    e: Equations
    matrix: SparseEntries  # H, J, and then `diagonal`
    scaled: SparseEntries
    shifted: Floats  # the entries that are factorised
    unknowns: Flags
    diagonal: Floats
    scale: Floats  # zero outside the unknowns
    right: Floats
    solution: Floats
    scratch: Floats
    words: Longs
    typical: TypicalMatrix


def factorise(s: Kkt, stiffening: float, shift: float) -> int:
    """The matrix of `s.e`, with `stiffening` on the diagonal of the scaled H. Returns the LDLᵀ's status."""
    _assemble(s, stiffening)
    return factorise_shifted(s, shift, -shift / max(stiffening, 1.0), PIVOT_THRESHOLD)


def factorise_for_a_step(s: Kkt, shift: float) -> int:
    """The same without stiffening. If the typical pivots show a clear minimum, it needs no shift either."""
    words, sequence = s.words, s.words[BORROWED] or s.words[SEQUENCE]
    if sequence and not words[BORROWED]:
        status = take_typical_pivots(s.typical, sequence, s.e.lower, s.e.upper, s.shifted)
        if status != DONE:
            return status
    _assemble(s, 0.0)
    _shift(s, 0.0, 0.0)
    if sequence and call_address(words[REPLAY], sequence, s.shifted, LEAST_REPLAYED_PIVOT):
        words[REPLAYED] = sequence
        if record_at(Sequence, sequence).system.factors.tallies[NEGATIVE] == s.e.size - s.e.n:
            return DONE
    return factorise_shifted(s, shift, -shift, PIVOT_THRESHOLD)


def _assemble(s: Kkt, stiffening: float) -> None:
    e, matrix, first = s.e, s.matrix, s.matrix.entries - s.e.size
    for at in range(e.hessian.entries):
        matrix.values[at] = e.hessian.values[at]
    for at in range(e.jacobian.entries):
        matrix.values[e.hessian.entries + at] = e.jacobian.values[at]
    for k in range(e.size):
        matrix.values[first + k] = s.diagonal[k]
    _equilibrate(s)
    for at in range(matrix.entries):
        factor = s.scale[matrix.rows[at]] * s.scale[matrix.columns[at]]
        s.scaled.values[at] = s.shifted[at] = matrix.values[at] * factor if factor > 0.0 else 0.0
    for k in range(e.size):
        if not s.unknowns[k]:
            s.scaled.values[first + k] = 1.0 if k < e.n else -1.0
        elif k < e.n:
            s.scaled.values[first + k] += 1.0 if _is_idle(s, k) else stiffening


def _shift(s: Kkt, of_variables: float, of_rows: float) -> None:
    first = s.matrix.entries - s.e.size
    for k in range(s.e.size):
        s.shifted[first + k] = s.scaled.values[first + k] + (of_variables if k < s.e.n else of_rows)


def _is_idle(s: Kkt, k: int) -> int:
    """Just after `_equilibrate`: whether this is a lifted variable that is in no equation, and so may stay put."""
    return k >= s.words[FIRST_LIFTED] and s.scratch[k] == 0.0 and s.e.gradient[k] == 0.0


def factorise_shifted(s: Kkt, of_variables: float, of_rows: float, threshold: float) -> int:
    """The same matrix, with other shifts of its diagonal."""
    _shift(s, of_variables, of_rows)
    factors, s.words[REPLAYED] = record_at(System, s.words[LDL]).factors, 0
    for k in range(s.e.size):
        factors.scale[k] = 1.0
    factors.tallies[SCALED] = 1  # so the factors do not depend on earlier ones
    return call_address(s.words[FACTORISE], s.words[LDL], s.shifted, threshold)


def curves_downward(s: Kkt) -> int:
    """Whether H has a negative eigenvalue along the directions that the held rows allow."""
    tallies = record_at(System, s.words[LDL]).factors.tallies
    return not s.words[REPLAYED] and s.e.size - tallies[NEGATIVE] - tallies[ZERO] < s.e.n


def find_flat_direction(s: Kkt, out: Floats) -> int:
    """Returns whether the held rows allow one along which only the shift curves H. The inertia proves nothing there."""
    if s.words[REPLAYED] or not s.words[MINDS_FLATNESS]:
        return 0
    seed, largest = 1, 0.0
    for k in range(s.e.size):
        seed = seed * 48271 % 2147483647
        s.scratch[k] = float(seed) / 2147483647.0 + 0.5 if k < s.e.n and s.unknowns[k] else 0.0
    _substitute(s, s.scratch)
    for k in range(s.e.n):
        largest, out[k] = max(largest, abs(s.scratch[k])), s.scratch[k] * s.scale[k]
    return largest > FLAT_GROWTH


def _equilibrate(s: Kkt) -> None:
    """An unknown's *reach* is the least move that changes some equation by that equation's terms.

    Its first scale is the root of its reach over its own terms. Ruiz's sweeps then bring each row's largest entry
    towards one.
    """
    size, scale, largest = s.e.size, s.scale, s.scratch
    for k in range(size):
        scale[k] = 1.0 / s.e.terms[k] if s.unknowns[k] and s.e.terms[k] > 1e-280 else 0.0
    _find_largest(s)
    for k in range(size):
        scale[k] = math.sqrt(scale[k]) / math.sqrt(largest[k]) if largest[k] > 1e-280 else 0.0
    for _ in range(1 + SCALING_SWEEPS):
        _find_largest(s)
        for k in range(size):
            if scale[k] > 0.0 and largest[k] > 0.0:
                scale[k] = min(math.sqrt(scale[k]) / math.sqrt(largest[k]), 1e140)
            elif s.unknowns[k] and not scale[k] > 0.0:  # all its terms are zero, so its neighbours decide
                scale[k] = 1.0 / largest[k] if largest[k] > 1e-140 else 1.0


def _find_largest(s: Kkt) -> None:
    """Into `scratch`: each row's largest entry, with the columns weighted by `scale`."""
    matrix, largest = s.matrix, s.scratch
    for k in range(s.e.size):
        largest[k] = 0.0
    at = 0
    while at < matrix.entries:  # a row's maximum stays in a register
        row, own = matrix.rows[at], 0.0
        weight = s.scale[row]
        while at < matrix.entries and matrix.rows[at] == row:
            column, entry, at = matrix.columns[at], abs(matrix.values[at]), at + 1
            own = max(own, entry * s.scale[column])  # which passes over infinity times zero
            largest[column] = max(largest[column], entry * weight)
        largest[row] = max(largest[row], own)


def solve(s: Kkt) -> int:
    """From `right` to `solution`. Returns whether there is one; if not, `solution` lies far along a null vector."""
    return _refined_residual(s, ENOUGH_FOR_A_STEP if s.words[REPLAYED] else CONVERGED) <= SOLVABLE


def solve_to(s: Kkt, enough: float, most: float) -> int:
    """The same, until the relative residual is small `enough`. Returns whether it is at `most` this."""
    return _refined_residual(s, enough) <= most


def _refined_residual(s: Kkt, enough: float) -> float:
    size, length, error = s.e.size, 0.0, math.inf
    for k in range(size):
        s.right[k] = s.solution[k] = s.scale[k] * s.right[k] if s.unknowns[k] else 0.0
        length = max(length, abs(s.right[k]))
    _substitute(s, s.solution)
    for _ in range(MOST_REFINEMENTS):
        multiply(s.scaled, size, s.solution, s.scratch)
        previous, error = error, 0.0
        for k in range(size):
            s.scratch[k] = s.right[k] - s.scratch[k]
            error = max(error, abs(s.scratch[k]))
        if error <= enough * length or not error < previous / 2.0:
            break
        _substitute(s, s.scratch)
        for k in range(size):
            s.solution[k] += s.scratch[k]
    for k in range(size):
        s.solution[k] *= s.scale[k]
    return error / length if length > 0.0 else error


def _substitute(s: Kkt, x: Floats) -> None:
    if s.words[REPLAYED]:
        call_address(s.words[SUBSTITUTE_REPLAYED], s.words[REPLAYED], x)
    else:
        call_address(s.words[SUBSTITUTE], s.words[LDL], x)


def multiply(matrix: SparseEntries, size: int, vector: Floats, out: Floats) -> None:
    """`matrix` is one triangle of a symmetric one. An infinite entry times zero is zero."""
    for k in range(size):
        out[k] = 0.0
    for at in range(matrix.entries):
        row, column, entry = matrix.rows[at], matrix.columns[at], matrix.values[at]
        if vector[column] != 0.0:
            out[row] += entry * vector[column]
        if row != column and vector[row] != 0.0:
            out[column] += entry * vector[row]


def find_trust(s: Kkt, forces: Floats, out: Floats, at: int) -> None:
    """Into `out[at]`: how much of the multipliers in `forces` may count among the terms.

    Dependent rows allow huge multipliers that only cancel each other, and those must not excuse an error. So they are
    compared with the least multipliers that have the same effect.
    """
    n, size, matrix, given, least = s.e.n, s.e.size, s.matrix, 0.0, 0.0
    for k in range(size):
        s.scratch[k] = 0.0
        if k >= n and s.unknowns[k]:
            s.scratch[k] = forces[k] / s.scale[k]
            given = max(given, abs(s.scratch[k]))
    is_unique = s.words[REPLAYED] and not _has_a_diagonal(s)  # those factors are of a regular matrix, with no shift
    if given > 0.0 and not is_unique:
        for entry in range(s.e.hessian.entries, matrix.entries - size):  # the Jacobian, scaled as it was factorised
            row = matrix.rows[entry]
            s.scratch[matrix.columns[entry]] += s.scaled.values[entry] * s.scratch[row]
        for k in range(n, size):
            s.scratch[k] = 0.0
        _substitute(s, s.scratch)
        for k in range(n, size):
            least = max(least, abs(s.scratch[k]))
    trust = 1.0 if is_unique or MOST_CANCELLATION * least >= given else MOST_CANCELLATION * least / given
    out[at] = trust if trust > LEAST_TRUST else 0.0


def _has_a_diagonal(s: Kkt) -> int:
    """Whether the latest matrix had one of its own, as that of Tapia's indicator does."""
    count = 0
    for k in range(s.matrix.entries - s.e.size, s.matrix.entries):
        count += s.matrix.values[k] != 0.0
    return count
