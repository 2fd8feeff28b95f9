"""Tracing a NaN or an infinity to the function, the entry, the variable and the line."""

from __future__ import annotations

import numpy as np

from nlpbridge.diagnostics.findings import Finding
from nlpbridge.diagnostics.formatting import listed
from nlpbridge.diagnostics.inspection import first_nonfinite
from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from nlpbridge.errors import HessianUnavailableError
from nlpbridge.nlp import Indices

_VALUE_ADVICE = (
    "Start where every function is defined, and keep the solver there with bounds on the variables "
    "(such as lower=0 under a log or a square root): constraints may be violated on the way, bounds are not."
)
_DERIVATIVE_ADVICE = (
    "Start elsewhere, bound the variable away from this point, or smooth the operation, "
    "as in (t**2 + 1e-12).sqrt() for a length."
)


def nonfinite_findings(problem: ProblemAtPoint) -> list[Finding]:
    """One finding for each function whose value or first derivative is not finite at the point."""
    values = problem.values(problem.x)
    derivatives = problem.derivatives(problem.x).tocoo()
    steep = ~np.isfinite(derivatives.data)
    bad_values, bad_derivatives = np.flatnonzero(~np.isfinite(values)), np.unique(derivatives.row[steep])
    if not (bad_values.size or bad_derivatives.size):
        return []
    origins = {
        origin.function: f" It was first made by {origin.operation} at {origin.line}."
        for origin in reversed(first_nonfinite(problem.capture, problem.x, problem.params))
    }
    findings = {}
    for function, positions in problem.by_function(bad_values):
        message = f"The value of {_named(problem, positions)} is {_spelt(values[positions[0]])}."
        findings[function] = Finding("non-finite", "error", message + origins.get(function, ""), _VALUE_ADVICE)
    for function, positions in problem.by_function(bad_derivatives):
        if function not in findings:
            in_row = steep & (derivatives.row == positions[0])
            columns = derivatives.col[in_row]
            message = (
                f"The derivative of {_named(problem, positions)} with respect to {listed(problem.variables, columns)} "
                f"is {_spelt(derivatives.data[in_row][0])}, where {_setting(problem, int(columns[0]))}."
            )
            findings[function] = Finding("non-finite", "error", message + origins.get(function, ""), _DERIVATIVE_ADVICE)
    return list(findings.values())


def nonfinite_curvature(problem: ProblemAtPoint) -> list[Finding]:
    """A finding if the Lagrangian Hessian is not finite at the point."""
    evaluator, x, lagrange = problem.evaluator, problem.x, np.ones(problem.rows.size)
    try:
        structure = np.array(evaluator.hessianstructure())
        columns = np.unique(structure[:, ~np.isfinite(evaluator.hessian(x, lagrange, 1.0))])
    except HessianUnavailableError:
        columns = np.flatnonzero(~np.isfinite(evaluator.hessian_vector(x, np.ones(x.size), lagrange, 1.0)))
    if not columns.size:
        return []
    message = (
        f"A second derivative with respect to {listed(problem.variables, columns)} is not finite, "
        f"where {_setting(problem, int(columns[0]))}."
    )
    advice = f"{_DERIVATIVE_ADVICE} Or solve with hessian='limited-memory', which needs no second derivatives."
    return [Finding("non-finite", "error", message, advice)]


def _named(problem: ProblemAtPoint, positions: Indices) -> str:
    others = f" (and {positions.size - 1:,} more of its entries)" if positions.size > 1 else ""
    return problem.value_name(int(positions[0])) + others


def _spelt(value: float) -> str:
    return "NaN" if np.isnan(value) else "infinite"


def _setting(problem: ProblemAtPoint, position: int) -> str:
    return f"{problem.variables.entry(position)} = {problem.x[position]:.6g}"
