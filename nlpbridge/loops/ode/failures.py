"""Why an integration failed, in words."""

from __future__ import annotations

from nlpbridge.loops.inverse import ConvergenceError
from nlpbridge.loops.ode import workspace as at
from nlpbridge.loops.ode.equation import between
from nlpbridge.loops.ode.workspace import OdeWorkspace
from nlpbridge.nlp import Vector


def failure(w: OdeWorkspace, operands: Vector) -> ConvergenceError | None:
    """For the workspace's latest integration."""
    if w.words[at.STATUS] == at.DONE:
        return None
    interval = min(int(w.numbers[at.FAILED_AT]), w.intervals - 1)
    (first, last), s = operands[w.n + interval :][:2].tolist(), float(w.numbers[at.FAILED_AT]) - interval
    time = between(first, last, s) if s else first
    too_many = (
        "the rate may switch back and forth there, or an entry may be mere rounding noise, which needs an atol"
        if w.tableau.is_implicit
        else 'the equation may be stiff, which method="radau" is for, or the rate may switch back and forth there'
    )
    cause = {
        at.NOT_FINITE: "the state, a time or the rate is NaN or infinite, or the rate refuses the state",
        at.STEP_VANISHED: "its steps shrank to nothing. The solution blows up there, or leaves the rate's domain, "
        "or the rate switches back and forth",
        at.TOO_MANY_STEPS: f"it would take over a million steps to reach the next time: {too_many}",
        at.INCONSISTENT: "the algebraic equations could not be solved. Start their entries nearer to a solution, and "
        "see that they determine those entries (index 1)",
        at.OUT_OF_MEMORY: "its steps, which derivatives need, do not fit into memory. Raise rtol",
    }[int(w.words[at.STATUS])]
    return ConvergenceError(f"odeint stopped at t = {time:.9g}: {cause}.")
