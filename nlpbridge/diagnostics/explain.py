"""`Result.explain`: why a solve ended as it did."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.diagnostics.conflicts import Conflict, find_conflict
from nlpbridge.diagnostics.findings import Finding, lifted_lines
from nlpbridge.diagnostics.formatting import Text, by_block, duration, listed, wrapped
from nlpbridge.diagnostics.inspection import slow_parts
from nlpbridge.diagnostics.kinks import Kinks
from nlpbridge.diagnostics.nonfinite import nonfinite_curvature, nonfinite_findings
from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from nlpbridge.diagnostics.summary import headline, measures
from nlpbridge.errors import counted
from nlpbridge.modeling.layout import Layout
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Indices, Vector
from nlpbridge.solvers import Status
from nlpbridge.solvers.strategy.forms import takes_lifted
from nlpbridge.solvers.task.types import CUT_SHORT

_SHOWN = 5
_NOTICEABLE = 1e-6  # of a value's own size
_MAY_BE_A_KINK = (Status.FAILED, Status.ITERATION_LIMIT, Status.TIME_LIMIT, Status.INFEASIBLE)

_MEANINGS = {
    Status.SOLVED: "The point is feasible and locally optimal; both were checked apart from the solver.",
    Status.ACCEPTABLE: (
        "The point is feasible and nearly optimal: it met a looser tolerance than was asked for. "
        "If that is not enough, problem.check() may find bad scaling or a kink."
    ),
    Status.INFEASIBLE: (
        "The violation is at a minimum, and is not zero. That minimum is local, so either the limits conflict, "
        "or the solver needs another start."
    ),
    Status.DIVERGED: (
        "The objective fell without limit at feasible points, so the problem is probably unbounded. "
        "Look for a missing bound or constraint, or a wrong sign in the objective."
    ),
    Status.ITERATION_LIMIT: (
        "The solver ran out of iterations. Go on with problem.solve(warm_start=result), or raise max_iter. "
        "If result.plot() shows no progress, run problem.check(result.x)."
    ),
    Status.TIME_LIMIT: "The solver ran out of time. Go on with problem.solve(warm_start=result), or raise max_time.",
    Status.STOPPED: "The solve was stopped before it converged. Go on with problem.solve(warm_start=result).",
    Status.EVALUATION_ERROR: "A function or a derivative gave NaN or infinity, and the solver could not get past it.",
    Status.FAILED: (
        "The solver gave up, or its answer failed the check. Run problem.check(result.x): "
        "kinks, bad scaling and redundant constraints are the usual causes."
    ),
}


def at_solution(solution: Solution) -> ProblemAtPoint:
    """The problem at the point where the solve ended."""
    return ProblemAtPoint(
        capture=solution.require_capture(),
        params=solution.params,
        x=solution.outcome.x if solution.outcome.ended_at is None else solution.outcome.ended_at,
        variables=solution.variables,
        rows=solution.rows,
        bounds=solution.bounds,
        is_fit=solution.residuals is not None,
    )


def nonfinite_causes(solution: Solution, problem: ProblemAtPoint) -> list[Finding]:
    """What is not finite where the solve ended. Second derivatives count only if the solver used them."""
    outcome = solution.outcome
    findings = nonfinite_findings(problem)
    if not findings and outcome.status is Status.EVALUATION_ERROR and outcome.timings["hessian"].calls:
        return nonfinite_curvature(problem)
    return findings


def explain(solution: Solution) -> Text:
    """The status in plain words, what stands in the way or holds the solution, and where the time went."""
    outcome = solution.outcome
    facts = ", ".join(f"{name} {value}" for name, value in measures(solution).items())
    sections = [[f"{headline(solution)}: {facts}.", wrapped(_MEANINGS[outcome.status]), wrapped(outcome.message)]]
    if outcome.success:
        sections += [[wrapped(_evidence(outcome.doubt))], _binding(solution)]
    elif outcome.status is Status.DIVERGED:
        largest = _largest(np.nan_to_num(np.abs(outcome.x), nan=np.inf))
        entries = [f"  {solution.variables.entry(k)} = {outcome.x[k]:.3g}" for k in largest]
        sections.append(["The largest variables:", *entries])
    else:
        sections += [_violations(solution), _best_feasible(solution)]
        sections.append(_causes(solution))
    sections += [_kinks(solution), _attempts(solution), _rescaling(solution), _times(solution), _cliffs(solution)]
    return Text("\n\n".join("\n".join(section) for section in sections if section))


def _evidence(doubt: str | None) -> str:
    if doubt is None:
        return "It is certified: the optimality conditions hold to rounding, and the Hessian curves nowhere downward."
    return f"It has no certificate, since {doubt}. It passed the weaker test, in both absolute and relative terms."


def _largest(sizes: Vector) -> list[int]:
    positions = np.flatnonzero(sizes > 0)
    return positions[np.argsort(-sizes[positions], kind="stable")[:_SHOWN]].tolist()


class _Limited(NamedTuple):
    """The constraint rows or the variables, with their limits. `sizes` are what they are measured against."""

    kind: str
    layout: Layout
    values: Vector
    lower: Vector
    upper: Vector
    multipliers: Vector
    sizes: Vector

    def limit(self, position: int, at_upper: bool) -> str:
        relation = "==" if self.lower[position] == self.upper[position] else "<=" if at_upper else ">="
        return f"{self.layout.entry(position)} {relation} {(self.upper if at_upper else self.lower)[position]:.6g}"

    def excess(self) -> Vector:
        """How far each is beyond its limits, where that is noticeable."""
        with np.errstate(invalid="ignore"):
            excess = np.maximum(self.lower - self.values, self.values - self.upper)
        return np.where(excess > _NOTICEABLE * self.sizes, excess, 0.0)

    def effects(self) -> Vector:
        """How much a move of each limit by its own size would change the objective."""
        return np.abs(self.multipliers) * self.sizes


def _rows_and_variables(solution: Solution) -> tuple[_Limited, _Limited]:
    outcome, bounds, n = solution.outcome, solution.bounds, solution.variables.size
    sizes = (
        np.abs(np.concatenate([outcome.x, outcome.constraints])) if outcome.magnitudes is None else outcome.magnitudes
    )
    return (
        _Limited(
            "constraint", solution.rows, outcome.constraints, bounds.cl, bounds.cu, outcome.multipliers, sizes[n:]
        ),
        _Limited("bound", solution.variables, outcome.x, bounds.lb, bounds.ub, outcome.bound_multipliers, sizes[:n]),
    )


def worst_rows(solution: Solution) -> str:
    """A sentence that names the violated constraints, the worst first."""
    rows, _ = _rows_and_variables(solution)
    excess = rows.excess()
    violated = np.argsort(-excess, kind="stable")[: np.count_nonzero(excess)]
    return f"Violated: {listed(rows.layout, violated)}." if violated.size else ""


def _binding(solution: Solution) -> list[str]:
    lines, both = [], _rows_and_variables(solution)
    with np.errstate(invalid="ignore"):
        strongest = max(np.nanmax(limited.effects(), initial=0.0) for limited in both)
        for limited in both:
            kind, _, values, lower, upper, multipliers, sizes = limited
            effects, gaps = limited.effects(), np.where(multipliers > 0, upper - values, values - lower)
            holds = (gaps <= 1e-3 * sizes) & (effects >= _NOTICEABLE * strongest) & (lower < upper)
            for k in _largest(np.where(holds, effects, 0.0)):
                lines.append(f"  {kind} {limited.limit(k, multipliers[k] > 0)}, multiplier {multipliers[k]:.4g}")
    return ["The inequalities that hold the solution most firmly:", *lines] if lines else []


def _violations(solution: Solution) -> list[str]:
    lines = []
    for limited in _rows_and_variables(solution):
        values, excess = limited.values, limited.excess()
        if count := np.count_nonzero(excess):
            lines.append(f"{counted(int(count), limited.kind)} of {values.size:,} violated, the worst first:")
        for k in _largest(excess):
            limit = limited.limit(k, values[k] > limited.upper[k])
            lines.append(f"  {limit}, but it is {values[k]:.6g} (off by {excess[k]:.3g})")
    return lines


def _kinks(solution: Solution) -> list[str]:
    """Those that were lifted; and those that were not, if they may have stood in the way."""
    if solution.capture is None:
        return []
    outcome, kinks = solution.outcome, Kinks(at_solution(solution))
    lifted = kinks.lifted()
    lines = lifted_lines(lifted) if lifted and outcome.lifted is not None else []
    if outcome.status in _MAY_BE_A_KINK or (outcome.success and outcome.doubt is not None):
        if lifted and not lines:
            why = "" if takes_lifted(outcome.solver) else ", since it takes no sparse constraints"
            lines = [wrapped(f"{outcome.solver} got these kinks as written{why}: {'; '.join(lifted[:_SHOWN])}.")]
        lines += [wrapped(finding.message) for finding in kinks.findings()]
    return lines


def _best_feasible(solution: Solution) -> list[str]:
    """A solve that is cut short returns the iterate that it has reached, which need not be its best."""
    outcome, definition = solution.outcome, solution.definition
    if outcome.status not in CUT_SHORT or definition is None:
        return []
    sizes = _rows_and_variables(solution)[0].sizes
    allowed = _NOTICEABLE * min(sizes.min(where=sizes > 0, initial=1.0), 1.0)
    funs, violations = outcome.history["fun"], outcome.history["violation"]
    feasible = np.flatnonzero((violations <= allowed) & np.isfinite(funs))
    if not feasible.size:
        return []
    best = feasible[np.argmax(funs[feasible]) if definition.maximize else np.argmin(funs[feasible])]
    sentence = f"The best feasible iterate was that of iteration {best}, with an objective of {funs[best]:.6g}."
    return [] if best == outcome.nit else [wrapped(f"{sentence} A callback can keep such a point.")]


def _attempts(solution: Solution) -> list[str]:
    attempts, dropped = solution.outcome.attempts, solution.outcome.dropped
    if len(attempts) < 2:
        return []
    lines = [f"There were {len(attempts)} attempts:"]
    for number, attempt in enumerate(attempts, 1):
        ending = f"{attempt.status.name} after {counted(attempt.nit, 'iteration')}"
        lines.append(wrapped(f"{attempt.solver}, {attempt.note}: {ending}.", f"  {number}. ", "     "))
    if dropped is not None and dropped.size:
        lines.append(wrapped(f"These follow from the other equalities: {listed(solution.rows, dropped)}."))
    return lines


def _rescaling(solution: Solution) -> list[str]:
    units = solution.outcome.units
    if units is None:
        return []
    lines = [f"  the objective: {units.objective:.2g}"] if units.objective != 1 else []
    for kind, layout, sizes in (
        ("variable", solution.variables, units.variables),
        ("constraint", solution.rows, units.rows),
    ):
        for block, positions in list(by_block(layout, np.flatnonzero(sizes != 1)))[:_SHOWN]:
            least, most = sizes[positions].min(), sizes[positions].max()
            lines.append(f"  {kind} {block.name}: {least:.2g}" + (f" to {most:.2g}" if most > least else ""))
    return ["The solver worked in these units; all that is reported is in yours:", *lines] if lines else []


def _causes(solution: Solution) -> list[str]:
    """What only the problem's own functions can tell."""
    if solution.capture is None or not np.isfinite(solution.outcome.x).all():
        return []
    values = solution.outcome.constraints
    problem = at_solution(solution)
    findings = nonfinite_causes(solution, problem)
    if findings:
        return [
            wrapped(finding.advice if finding.message in solution.outcome.message else str(finding))
            for finding in findings
        ]
    lines: list[str] = []
    explained: set[str] = set()
    jacobian = problem.jacobian(problem.x)
    for row in _largest(_rows_and_variables(solution)[0].excess()):
        if solution.rows.block_at(row).name in explained:
            continue
        explained.add(solution.rows.block_at(row).name)
        conflict = find_conflict(problem, values, jacobian, row)
        if conflict is not None:
            explained.update(block.name for block, _ in by_block(solution.rows, conflict.rows))
            lines += _conflict(solution, row, conflict)
    return lines


def _conflict(solution: Solution, row: int, conflict: Conflict) -> list[str]:
    name = solution.rows.entry(row)
    lines = [f"  constraint {listed(solution.rows, rows)}" for _, rows in by_block(solution.rows, conflict.rows)]
    lines += _bounds(solution, conflict.lower_bounds, "lower", solution.bounds.lb)
    lines += _bounds(solution, conflict.upper_bounds, "upper", solution.bounds.ub)
    if not lines:
        return [wrapped(f"{name} is flat here, so no small step improves it: its limit may be out of its reach.")]
    return [f"Near this point, {name} conflicts with:", *lines, "Relax one of these, or try another start."]


def _bounds(solution: Solution, positions: Indices, side: str, bounds: Vector) -> list[str]:
    lines = []
    for _, inside in by_block(solution.variables, positions):
        value = f" ({bounds[inside[0]]:.6g})" if np.ptp(bounds[inside]) == 0 else ""
        lines.append(f"  the {side} bound{value} of {listed(solution.variables, inside)}")
    return lines


def _cliffs(solution: Solution) -> list[str]:
    if solution.capture is None:
        return []
    found = slow_parts(solution.capture, with_hessian=bool(solution.outcome.timings["hessian"].calls))
    return ["What makes it slow:", *(wrapped(words, "  ", "    ") for words in found)] if found else []


def _times(solution: Solution) -> list[str]:
    timings = {name: timing for name, timing in solution.outcome.timings.items() if timing.calls}
    total = sum(timing.seconds for timing in timings.values())
    lines = [f"Where the time went ({duration(total)}):"]
    raw = solution.outcome.raw
    notes = {"setup": "paid once"}
    if isinstance(raw, dict) and "linear_solver" in raw:
        notes["solver"] = f"linear solver: {raw['linear_solver']}"
    for name, timing in sorted(timings.items(), key=lambda item: -item[1].seconds):
        note = notes.get(name, counted(timing.calls, "call") if timing.calls > 1 else "")
        lines.append(f"  {name:<12}{duration(timing.seconds):>9}{timing.seconds / total:>6.0%}  {note}".rstrip())
    return lines
