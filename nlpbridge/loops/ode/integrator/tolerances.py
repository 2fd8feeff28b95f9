"""Native routines for the error that a step may make in each entry.

That is `rtol` times the entry, plus the noise that rounding causes in it, plus `atol`. With no `atol`, a millionth of
the entry's *peak*, the largest that it has been, stands in for its size where it passes through zero or dies away.

An entry that grows from nothing has no peak yet, and no step could follow t¹² from zero to a relative tolerance. So it
is judged by a *guess* of its size. A guess excuses no error: the integration stands only if the entry's peak turns out
as large as was `needed`, and is otherwise repeated with that peak as the guess.
"""

from __future__ import annotations

import math

from nlpbridge.jit.subset import Floats
from nlpbridge.loops.ode.integrator.workspace import ROUNDING, OdeWorkspace, evaluate, fill

FLOOR = 1e-6
TINY = 1e-300
# A step this short, beside its s, is closing in on a jump of the rate, which no step can place more exactly than time
# is rounded. It is held to the peak, without the FLOOR.
SHORT = 1e-12
NUDGE = 1e-9  # relative; its square is below rounding
NOISE_MARGIN, FORGETTING = 4.0, 0.5


def guess_sizes(w: OdeWorkspace, start: Floats) -> None:
    largest = 0.0
    for i in range(w.n):
        largest = max(largest, abs(start[i]))
    for i in range(w.n):
        w.accuracy.guesses[i] = largest if largest > 0.0 else 1.0


def unit(w: OdeWorkspace, i: int) -> float:
    """A size for an entry that is never zero."""
    return max(w.accuracy.peaks[i], FLOOR * w.accuracy.guesses[i])


def set_allowed(w: OdeWorkspace, is_short: int) -> None:
    """For the step from `y` to the last of the stages."""
    a, last = w.accuracy, (w.tableau.stages - 1) * w.n
    floor = 1.0 if is_short else FLOOR
    for i in range(w.n):
        size = max(abs(w.y[i]), abs(w.stages[last + i]))
        if not a.has_atol:
            size = max(size, max(floor, a.rounding / a.rtol) * a.peaks[i])
            if a.peaks[i] < floor * a.guesses[i]:
                size = max(size, floor * a.guesses[i])
        a.allowed[i] = a.atol[i] + a.rtol * size + TINY


def scaled_error(w: OdeWorkspace) -> float:
    """The largest of the `errors`, each as a share of what it may be; infinite if one is NaN."""
    a, largest = w.accuracy, 0.0
    for i in range(w.n):
        share = abs(a.errors[i]) / (a.allowed[i] + a.noise[i])
        largest = max(largest, share) if share == share else math.inf
    return largest


def measure_noise(w: OdeWorkspace, s: float, variant: int) -> None:
    """Terms that cancel at every state, as in a mass balance, show in no slope. Second differences find their noise.

    A jump of the rate would pass for noise, but it lies on only one side of `y`, and the quieter side counts.
    """
    n, a = w.n, w.accuracy
    fill(w.side, n, math.inf)
    for side in range(-1, 2, 2):
        for j in range(4):
            nudge = NUDGE * float(side * (j + 1)) * (1.0 + 0.1 * float(variant % 7))
            for i in range(n):
                w.stages[j * n + i] = w.y[i] * (1.0 + nudge * a.irregular[i])
            if not evaluate(w, s, w.stages, j * n, w.rates):
                return
        for i in range(n):
            first, second, third, fourth = w.rates[i], w.rates[n + i], w.rates[2 * n + i], w.rates[3 * n + i]
            w.side[i] = min(w.side[i], max(abs(first - 2.0 * second + third), abs(second - 2.0 * third + fourth)))
    for i in range(n):
        a.hidden_terms[i] = max(a.hidden_terms[i], NOISE_MARGIN * ROUNDING * w.side[i] / a.rounding)


def note_state(w: OdeWorkspace, is_short: int) -> None:
    """`y` has been accepted."""
    a = w.accuracy
    for i in range(w.n):
        if a.peaks[i] < FLOOR * a.guesses[i]:
            a.needed[i] = max(a.needed[i], FLOOR * a.guesses[i])
        if is_short:
            a.needed[i] = max(a.needed[i], (abs(a.errors[i]) - a.noise[i]) / a.rtol)
        a.peaks[i] = max(a.peaks[i], abs(w.y[i]))
        a.hidden_terms[i] *= FORGETTING


def correct_guesses(w: OdeWorkspace) -> int:
    """After an integration that reached its end. Returns whether a guess was too large."""
    a, is_refuted = w.accuracy, 0
    for i in range(w.n):
        if a.peaks[i] > 0.0:
            is_refuted |= a.peaks[i] < a.needed[i]
            a.guesses[i] = a.peaks[i]
    return is_refuted


def lower_guesses(w: OdeWorkspace, start: Floats) -> int:
    """After a failure, which an entry far below its guess may have caused unseen. Returns whether there is one."""
    a, is_lowered = w.accuracy, 0
    for i in range(w.n):
        if a.needed[i] > 0.0:
            a.guesses[i], is_lowered = max(abs(start[i]), FLOOR * FLOOR * FLOOR * a.guesses[i]), 1
    return is_lowered
