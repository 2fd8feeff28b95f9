"""One solve by our own iteration, with Python at hand for whatever the native routines ask."""

from __future__ import annotations

from contextlib import nullcontext
from functools import lru_cache

from nlpbridge.errors import HessianUnavailableError, SolverError
from nlpbridge.linalg import sequence
from nlpbridge.nlp import FUNCTIONS
from nlpbridge.solvers.backends.interior import iteration
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.entry import NAME, checked_options
from nlpbridge.solvers.backends.interior.workspace import DEFAULT_TOLERANCE, InteriorWorkspace, without_gil
from nlpbridge.solvers.monitor.monitor import Halt, Monitor
from nlpbridge.solvers.task.settings import NEVER_REACHED, Settings
from nlpbridge.solvers.task.types import Claim, Status, Tolerances

LONGEST_WAIT = 0.005  # seconds without a return to Python, which keeps Ctrl-C prompt
ENDINGS = {
    at.CONVERGED: (Status.SOLVED, "A locally optimal point was found."),
    at.NEARLY_CONVERGED: (Status.ACCEPTABLE, "A point was found that is optimal to 100 times the tolerance."),
    at.OUT_OF_ITERATIONS: (Status.ITERATION_LIMIT, "The iteration limit was reached."),
    at.DIVERGING: (Status.DIVERGED, "The iterates grew without limit; the problem may be unbounded."),
    at.NOT_FINITE: (Status.EVALUATION_ERROR, "A function was not finite."),
    at.NO_ACCEPTABLE_STEP: (Status.FAILED, "No step lowered the objective or the constraint violation."),
    at.NO_DIRECTION: (Status.FAILED, "No step could be computed."),
    at.TINY_STEPS: (Status.FAILED, "The steps became too small to make progress."),
    at.CREEPING: (Status.FAILED, "The steps kept being cut short."),
}
OVER_BUDGET = Status.FAILED, f"The iteration did not converge within its budget of {at.BUDGET} iterations."


def solve_with_interior(monitor: Monitor) -> Claim:
    """Run the iteration on the monitor's task."""
    task = monitor.task
    try:
        workspace = InteriorWorkspace.take(task)
    except HessianUnavailableError as error:
        raise SolverError(f"{NAME} needs the exact Hessian; 'ipopt' can do without. {error}") from error
    claim = _solve(workspace, monitor)
    task.workspaces[InteriorWorkspace] = workspace  # not after an exception, which may have cut `grow` short
    return claim


def _solve(workspace: InteriorWorkspace, monitor: Monitor) -> Claim:
    task, s = monitor.task, workspace.state
    settings, options = task.settings, checked_options(task.settings.options)
    tolerance = options.get("tol", tolerance_of(settings))
    limit = int(options.get("max_iter", NEVER_REACHED if settings.max_iter is None else settings.max_iter))
    is_budgeted = "max_iter" not in options and limit > at.BUDGET
    s.words[at.MAX_ITER] = at.BUDGET if is_budgeted else limit
    s.numbers[at.TOLERANCE], s.numbers[at.FIRST_BARRIER] = tolerance, options.get("mu_init", 0.0)
    workspace.load(task)
    monitor.begin_run(may_stall=False)  # it tells by itself, so that a native caller gets the same answer
    # The user's callback may itself evaluate the problem, or wait for a thread that does.
    with task.evaluator.native(True) if task.callback is None else nullcontext() as functions:
        workspace.bind(functions)
        s.words[at.PAUSE_EVERY] = 1 if functions is None or settings.verbose else workspace.most_waiting
        monitor.begin("solver")
        try:
            code = _iterate(workspace, monitor)
            status, message = OVER_BUDGET if is_budgeted and code == at.OUT_OF_ITERATIONS else ENDINGS[code]
        except Halt as halt:
            status, message = halt.status, halt.message
    words, numbers = s.words.tolist(), s.numbers.tolist()
    for code, name in enumerate(FUNCTIONS):
        timing = monitor.timings[name]
        timing.calls += words[at.CALLS + code]
        timing.seconds += numbers[at.SECONDS + code]
    monitor.take_halt()
    if status is Status.EVALUATION_ERROR:
        message = monitor.not_finite(FUNCTIONS[words[at.CULPRIT]])
    x, multipliers, bound_multipliers = s.found
    raw = {
        "x": x.copy(),
        "error": numbers[at.ERROR],
        "factorisations": words[at.FACTORISATIONS],
        "searches": s.newton.counts.item(sequence.SEARCHES),
    }
    tolerances = tolerances_for(tolerance)
    return Claim(x.copy(), status, message, raw, tolerances, multipliers.copy(), bound_multipliers.copy(), True)


def tolerance_of(settings: Settings) -> float:
    return DEFAULT_TOLERANCE if settings.tol is None else float(settings.tol)


@lru_cache(maxsize=16)
def tolerances_for(tolerance: float) -> Tolerances:
    """What the verdict may ask of a point that was solved to this tolerance."""
    return Tolerances().at_least(feasibility=min(tolerance, 1e-4), optimality=10 * tolerance)


def _iterate(workspace: InteriorWorkspace, monitor: Monitor) -> int:
    enter, advance = without_gil(iteration.begin), without_gil(iteration.advance)
    while True:
        workspace.state.numbers[at.PATIENCE] = min(LONGEST_WAIT, monitor.seconds_left())
        code, enter = enter(workspace.address), advance
        if code == at.NEEDS_MEMORY:
            workspace.grow()
        elif code < at.PAUSED:
            _evaluate(workspace.state, monitor, code)
        else:
            _hand_over_iterates(workspace, monitor)
            if code != at.PAUSED:
                return code


def _evaluate(s: at.SolveState, monitor: Monitor, code: int) -> None:
    name, x = FUNCTIONS[code], s.at.x.copy()  # the evaluator may keep the point
    function = getattr(monitor.task.evaluator, name)
    if code == at.OBJECTIVE:
        s.at.objective[0] = monitor.call(name, function, x)
    elif code == at.HESSIAN:
        weights, out = s.at.weights, s.newton.values[: s.newton.hessian_count]
        monitor.call(name, function, x, weights[1:].copy(), weights.item(0), out)
    else:
        monitor.call(name, function, x, getattr(s.at, name))


def _hand_over_iterates(workspace: InteriorWorkspace, monitor: Monitor) -> None:
    words = workspace.state.words
    logged, waiting = words.item(at.LOGGED), words.item(at.WAITING)
    if waiting:
        words[at.WAITING] = 0
        figures = [workspace.log[k % at.LOG_ROWS].tolist() for k in range(logged - waiting, logged)]
        monitor.record_log(workspace.iterates[:waiting].copy(), figures)
