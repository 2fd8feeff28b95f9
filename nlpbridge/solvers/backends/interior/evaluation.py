"""Evaluates the functions that the next phase wants: natively, or by asking Python."""

from __future__ import annotations

from nlpbridge.jit.clock import read_clock
from nlpbridge.jit.subset import Floats, call_address, floats_at, load_quad, quad_sum, splat
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.state import SolveState

VALUES = 1 << at.OBJECTIVE | 1 << at.CONSTRAINTS
DERIVATIVES = 1 << at.GRADIENT | 1 << at.JACOBIAN


def want(s: SolveState, functions: int, phase: int) -> int:
    """Go on to the phase, once each function whose bit is set has been evaluated at `s.at.x`."""
    s.words[at.WANTED], s.words[at.PHASE] = functions, phase
    return at.RUNNING


def move_to(s: SolveState, entries: Floats) -> None:
    """A side may have been moved outward, but the functions are evaluated only within the bounds as given."""
    for k in range(s.n):
        s.at.x[k] = min(max(entries[k], s.lower[k]), s.upper[k])


def evaluate_wanted(s: SolveState) -> int:
    """Returns RUNNING, or a function that Python must evaluate first."""
    status = _evaluate(s, at.OBJECTIVE, s.at.objective, 1)
    if status == at.RUNNING:
        status = _evaluate(s, at.CONSTRAINTS, s.at.constraints, s.m)
    if status == at.RUNNING:
        status = _evaluate(s, at.GRADIENT, s.at.gradient, s.n)
    if status == at.RUNNING:
        status = _evaluate(s, at.JACOBIAN, s.at.jacobian, s.newton.jacobian_count)
    if status == at.RUNNING:
        status = _evaluate(s, at.HESSIAN, s.newton.values, s.newton.hessian_count)
    return status


def _evaluate(s: SolveState, function: int, out: Floats, count: int) -> int:
    words = s.words
    if not (count and words[at.WANTED] & 1 << function):
        return at.RUNNING
    words[at.WANTED] ^= 1 << function
    if not words[at.RUN]:
        return function
    started, x = nanoseconds(s), s.at.x
    if words[at.FACTORS]:
        x = s.at.unscaled_x
        _copy_scaled(s.at.x, x, words[at.FACTORS], s.n)
    if function == at.HESSIAN:
        _copy_scaled(s.at.weights, floats_at(words[at.WEIGHTS]), words[at.FACTORS + 1], s.m + 1)
    if call_address(words[at.RUN], words[at.JOBS + function], x, out):  # a guard has failed
        return function
    if words[at.FACTORS]:
        _copy_scaled(out, out, words[at.FACTORS + 2 + function], count)
    words[at.CALLS + function] += 1
    s.numbers[at.SECONDS + function] += 1e-9 * float(max(nanoseconds(s) - started, 0))
    return at.RUNNING


def _copy_scaled(source: Floats, target: Floats, factors: int, count: int) -> None:
    for k in range(count):
        target[k] = source[k] * floats_at(factors)[k] if factors else source[k]


def are_finite(s: SolveState, functions: int) -> int:
    """Whether the latest values of these functions are. If not, the first that is not becomes the culprit."""
    return (
        _is_finite(s, functions, at.OBJECTIVE, s.at.objective, 1)
        and _is_finite(s, functions, at.CONSTRAINTS, s.at.constraints, s.m)
        and _is_finite(s, functions, at.GRADIENT, s.at.gradient, s.n)
        and _is_finite(s, functions, at.JACOBIAN, s.at.jacobian, s.newton.jacobian_count)
        and _is_finite(s, functions, at.HESSIAN, s.newton.values, s.newton.hessian_count)
    )


def _is_finite(s: SolveState, functions: int, function: int, values: Floats, count: int) -> int:
    """Zero times a number is zero, and times anything else is NaN."""
    if not functions & 1 << function:
        return 1
    zeros = products = splat(0.0)
    for k in range(0, count - 7, 8):
        products = products + (zeros * load_quad(values, k) + zeros * load_quad(values, k + 4))
    total = quad_sum(products)
    for k in range(count & ~7, count):
        total += 0.0 * values[k]
    if total != 0.0:
        s.words[at.CULPRIT] = function
    return total == 0.0


def nanoseconds(s: SolveState) -> int:
    return read_clock(s.clock, s.time)
