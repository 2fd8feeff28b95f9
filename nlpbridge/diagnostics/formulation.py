"""Faults in how a problem is posed: what is unused, constant, repeated or too many."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import scipy.sparse

from nlpbridge.diagnostics.differences import direction_inside, first_order_claim
from nlpbridge.diagnostics.findings import Finding
from nlpbridge.diagnostics.formatting import by_block, listed
from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from nlpbridge.errors import counted
from nlpbridge.nlp import Mask, Vector

_SAME = 1e-9
_NOISE = 1e-12  # the most change that rounding shows in a constant such as softmax(x).sum()

Derivatives: TypeAlias = scipy.sparse.csr_array


def largest(derivatives: Sequence[Derivatives], axis: int) -> Vector:
    """The largest absolute value in each row (axis 1) or column (axis 0), over several points."""
    return np.array([abs(matrix).max(axis=axis).toarray().reshape(-1) for matrix in derivatives]).max(axis=0)


def unused_variables(problem: ProblemAtPoint, everywhere: Sequence[Derivatives]) -> Iterator[Finding]:
    unused = np.flatnonzero((largest(everywhere, 0) == 0) & (problem.bounds.lb < problem.bounds.ub))
    names = [
        block.name if positions.size == block.stop - block.start else listed(problem.variables, positions)
        for block, positions in by_block(problem.variables, unused)
    ]
    if names:
        shown = "; ".join(names[:8]) + ("; ..." if len(names) > 8 else "")
        message = f"{counted(unused.size, 'variable')} unused, changing no function at any point tried: {shown}."
        advice = (
            "Remove them, or fix them with equal bounds. If they should matter, see that each function uses the "
            "tensors or module that it receives, not the ones that were passed as x0."
        )
        yield Finding("unused", "warning", message, advice)


def is_constant(
    problem: ProblemAtPoint, everywhere: Sequence[Derivatives], x: Vector, rng: np.random.Generator
) -> Mask:
    """Which rows are constant. Finite differences at `x` tell noise from slopes that are tiny in the row's units."""
    changes = largest([matrix.multiply(problem.lengths).tocsr() for matrix in everywhere], 1)[1:]
    is_tiny = changes <= _NOISE
    if (is_tiny & (changes > 0)).any():
        return is_tiny & ~first_order_claim(problem, x).has_slope(direction_inside(problem, x, rng))[1:]
    return is_tiny


def constant_rows(problem: ProblemAtPoint, is_constant: Mask) -> Iterator[Finding]:
    values = problem.evaluator.constraints(problem.x)
    violated = (values < problem.bounds.cl - _SAME) | (values > problem.bounds.cu + _SAME)
    for _, rows in by_block(problem.rows, np.flatnonzero(is_constant)):
        hopeless = rows[violated[rows]]
        names = listed(problem.rows, hopeless if hopeless.size else rows)
        message = f"Constraint {names} is constant: no variable changes it beyond rounding at any point tried."
        if hopeless.size:
            message += f" Its value, {values[hopeless[0]]:.6g}, is outside its limits, so no point is feasible."
            yield Finding("constant", "error", message, "Correct the limits, or make it depend on the variables.")
        else:
            advice = (
                "Remove it, or make it depend on the variables. A constant equality makes the solver's steps singular."
            )
            yield Finding("constant", "warning", message, advice)


def duplicate_rows(
    problem: ProblemAtPoint, nearby: Sequence[Derivatives], values: Vector, rng: np.random.Generator
) -> list[Finding]:
    """Rows that are multiples of each other, up to an offset. `values` are the rows' values at any one point."""
    # Such rows, and almost surely no others, have proportional derivatives along random directions.
    lengths = problem.lengths[:, None]
    prints = np.hstack([(matrix @ (lengths * rng.normal(size=(lengths.size, 2))))[1:] for matrix in nearby])
    factors = prints[:, :1]
    prints = prints / factors
    low, high = np.sort(np.column_stack([problem.bounds.cl - values, problem.bounds.cu - values]) / factors, axis=1).T
    order = np.argsort(prints[:, -1] + prints[:, 1], kind="stable")
    a, b = np.sort([order[:-1], order[1:]], axis=0)
    parallel = np.isclose(prints[a], prints[b], rtol=_SAME, atol=_SAME).all(axis=1)

    def meet(ours: Vector, theirs: Vector) -> Mask:
        return np.isfinite(ours) & np.isclose(ours, theirs, rtol=_SAME, atol=_SAME)

    touching = meet(low[a], low[b]) | meet(high[a], high[b]) | meet(low[a], high[b]) | meet(high[a], low[b])
    apart = ((low[a] > high[b]) | (low[b] > high[a])) & ~touching
    findings = []
    for chosen, contradictory in ((parallel & apart, True), (parallel & touching, False)):
        pairs = sorted(zip(a[chosen].tolist(), b[chosen].tolist(), strict=True))
        if pairs:
            findings.append(_duplicates(problem, pairs, contradictory))
    return findings


def _duplicates(problem: ProblemAtPoint, pairs: list[tuple[int, int]], contradictory: bool) -> Finding:
    shown = "; ".join(f"{problem.rows.entry(a)} and {problem.rows.entry(b)}" for a, b in pairs[:4])
    shown += f"; and {counted(len(pairs) - 4, 'more pair')}" if len(pairs) > 4 else ""
    if contradictory:
        message = f"These constraints duplicate one expression, with limits that contradict each other: {shown}."
        return Finding("duplicate", "error", message, "No point is feasible: correct the limits of one in each pair.")
    message = f"These constraints are duplicates, up to a factor and an offset: {shown}."
    advice = (
        "Keep one of each pair, with equals= if they meet from opposite sides. "
        "Duplicates leave the multipliers undetermined, and can stall a solver."
    )
    return Finding("duplicate", "warning", message, advice)


def too_many_equalities(problem: ProblemAtPoint) -> Iterator[Finding]:
    bounds = problem.bounds
    equalities, free = int(np.sum(bounds.cl == bounds.cu)), int(np.sum(bounds.lb < bounds.ub))
    if equalities > free:
        message = f"There are more equalities ({equalities:,}) than free variables ({free:,})."
        advice = "That solves only if they agree exactly, as redundant ones do. To fit data, use LeastSquares."
        yield Finding("overdetermined", "warning", message, advice)
