"""`Problem.check`: every test of a problem at a point, gathered in one report."""

from __future__ import annotations

import numpy as np

from nlpbridge.diagnostics import formulation
from nlpbridge.diagnostics.differences import derivative_findings
from nlpbridge.diagnostics.findings import Finding, Report
from nlpbridge.diagnostics.kinks import Kinks
from nlpbridge.diagnostics.nonfinite import nonfinite_findings
from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from nlpbridge.diagnostics.scaling import bad_scaling
from nlpbridge.nlp import Vector

_NUDGE = 1e-3
_NEAR = (0.5, -0.5)
_FAR = (30.0, -30.0)


def check(problem: ProblemAtPoint) -> Report:
    """Test the problem at its point. The random directions are seeded, so a report can be repeated."""
    kinks = Kinks(problem)
    with np.errstate(all="ignore"):
        findings = [*formulation.too_many_equalities(problem), *kinks.findings()]
        findings += nonfinite_findings(problem) or _where_finite(problem, np.random.default_rng(0))
    return Report(sorted(findings, key=lambda finding: finding.severity != "error"), kinks.lifted())


def _where_finite(problem: ProblemAtPoint, rng: np.random.Generator) -> list[Finding]:
    x, step = problem.x, problem.random_move(rng)
    here = problem.derivatives(x)
    # A start is often special: it sits on a kink, or a wrong derivative happens to vanish there.
    nudged = problem.moved(_NUDGE * step)
    beside = _probe(problem, [nudged])
    generic = nudged if beside else x
    near = beside + _probe(problem, [problem.moved(distance * step) for distance in _NEAR])
    everywhere = [here, *near, *_probe(problem, [problem.moved(distance * step) for distance in _FAR])]

    is_constant = formulation.is_constant(problem, everywhere, generic, rng)
    findings = derivative_findings(problem, generic, is_constant, rng)
    difference = problem.capture.disagreement(generic, problem.params)
    if difference is not None:
        message = f"A function gives different values when called again at one point: {difference.rstrip('.')}."
        findings.append(
            Finding("derivative", "error", message, "Remove its hidden state, or pass that through params.")
        )
    findings += formulation.unused_variables(problem, everywhere)
    findings += formulation.constant_rows(problem, is_constant)
    if len(near) > 1:
        findings += formulation.duplicate_rows(problem, near, problem.evaluator.constraints(generic), rng)
    findings += bad_scaling(problem, here, near, is_constant)
    return findings


def _probe(problem: ProblemAtPoint, points: list[Vector]) -> list[formulation.Derivatives]:
    """The derivatives at those of `points` where the functions are defined."""
    found = []
    for point in points:
        try:
            values, derivatives = problem.values(point), problem.derivatives(point)
        except Exception:  # the user never asked for this point, so a function may refuse it as it likes
            continue
        if np.isfinite(values).all() and np.isfinite(derivatives.data).all():
            found.append(derivatives)
    return found
