"""Why an integration failed, or has no derivative, in words."""

from __future__ import annotations

from nlpbridge.errors import ModelError
from nlpbridge.loops.inverse import ConvergenceError
from nlpbridge.loops.ode.equation import between
from nlpbridge.loops.ode.integrator import workspace as at
from nlpbridge.loops.ode.integrator.workspace import OdeWorkspace
from nlpbridge.nlp import Vector


def failure(w: OdeWorkspace, operands: Vector) -> ConvergenceError | None:
    """For the workspace's latest integration."""
    if w.words[at.STATUS] == at.DONE:
        return None
    time = _time(w, operands, float(w.numbers[at.FAILED_AT]))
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


def jump_time(w: OdeWorkspace, operands: Vector) -> float | None:
    """Where the latest integration first met a jump that moves, if it did."""
    is_met = w.words[at.STATUS] == at.DONE and w.words[at.HAS_JUMP]
    return _time(w, operands, float(w.numbers[at.JUMP_AT])) if is_met else None


def moving_jump(time: float) -> ModelError:
    return ModelError(
        f"odeint has no derivative here: its rate jumps at t = {time:.6g}, and the place of that jump depends on the "
        "state or on something else that is differentiated. Smooth the jump, as with tanh(v / width) for sign(v). Or "
        "make its time an entry of times, and choose the rate's side by inputs."
    )


def _time(w: OdeWorkspace, operands: Vector, position: float) -> float:
    interval = min(int(position), w.intervals - 1)
    (first, last), s = operands[w.n + interval :][:2].tolist(), position - interval
    return between(first, last, s) if s else first
