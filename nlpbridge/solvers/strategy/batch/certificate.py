"""Drives the certificate's Newton steps for one item, with no return to Python. These are native routines."""

from __future__ import annotations

from nlpbridge.jit.subset import Floats, call_address, record_at
from nlpbridge.linalg.multifrontal import System
from nlpbridge.linalg.sequence import Sequence
from nlpbridge.linalg.shelf import put_replayed, put_searched
from nlpbridge.solvers.backends.interior.state import SYSTEM, SolveState
from nlpbridge.solvers.optimality import newton_loops as loops
from nlpbridge.solvers.optimality.equations import DUST, STRICT_ERROR, Equations
from nlpbridge.solvers.optimality.kkt_loops import BORROWED, FIRST_LIFTED, LDL, REPLAYED, SEQUENCE, Kkt
from nlpbridge.solvers.optimality.newton_loops import Steps
from nlpbridge.solvers.strategy.batch import lane as ln
from nlpbridge.solvers.strategy.batch.found import Refined, store_point
from nlpbridge.solvers.strategy.batch.lane import LaneRecord

NEARLY_BORDERLINE = 1e-9  # a gap or a force, relative to its terms: a hundred times what a Layer warns of


def certify(lane: LaneRecord, most_violation: float, s: SolveState, steps: Steps) -> int:
    """As `Newton.run`."""
    e, status = steps.kkt.e, loops.FINISHED
    steps.numbers[loops.MOST_VIOLATION] = most_violation
    steps.kkt.words[BORROWED] = s.words[SYSTEM] if steps.kkt.words[SEQUENCE] else 0
    for may_not_guess in range(2):
        for k in range(e.size):
            e.lower[k], e.upper[k] = s.lower[k], s.upper[k]
            if k < s.n:
                e.values[k] = s.found.x[k]
            else:
                e.forces[k] = s.found.multipliers[k - s.n]
        status = _take_steps(lane, steps, 0, may_not_guess)
        is_certified = steps.words[loops.HAS_BEST] and steps.numbers[loops.BEST_ERROR] <= 1.0
        if status != loops.FINISHED or is_certified or not steps.words[loops.HAS_GUESSED]:
            break
    steps.kkt.words[BORROWED] = 0
    return status


def _take_steps(lane: LaneRecord, steps: Steps, is_thorough: int, may_not_guess: int) -> int:
    """From the equations' point. Returns as `newton_loops.advance` does, with EVALUATE if a guard has failed."""
    for k in range(loops.WORDS):
        steps.words[k] = 0
    steps.words[loops.FACTORISATIONS] = loops.MOST_STEPS if is_thorough else lane.factorisations
    steps.words[loops.IS_THOROUGH], steps.words[loops.MAY_NOT_GUESS] = is_thorough, may_not_guess
    status = loops.EVALUATE
    while status == loops.EVALUATE and ln.evaluate(lane, steps.kkt.e):
        status = call_address(lane.advance_steps, steps)
    return status


def refine(lane: LaneRecord, refined: Refined, item: int, steps: Steps) -> int:
    """From a clean point. Near a pole, its last digits decide the derivative; a quadratic problem has no pole."""
    e, status = steps.kkt.e, loops.FINISHED
    if _has_singular_bound(steps):
        return status
    if not e.figures[STRICT_ERROR] <= (1.0 if lane.is_quadratic else loops.EXACT / 100.0):
        status = _take_steps(lane, steps, 1, 1)
        if status != loops.FINISHED or not steps.words[loops.IS_CLEAN] or _has_singular_bound(steps):
            return status
    if not _has_final_scales(steps):
        return status
    store_point(refined.points, item, steps)
    for k in range(e.size):
        refined.scales[item * e.size + k] = steps.kkt.scale[k]
    if steps.kkt.words[REPLAYED]:
        put_replayed(refined.factors, item, record_at(Sequence, steps.kkt.words[REPLAYED]))
    else:
        put_searched(refined.factors, item, record_at(System, steps.kkt.words[LDL]))
    refined.is_found[item], refined.is_borderline[item] = 1, _may_be_borderline(steps.kkt)
    return status


def _has_final_scales(steps: Steps) -> int:
    """Whether the latest matrix was that of the limits that hold the point. Its scales then tell which those are."""
    kkt, count = steps.kkt, 0
    for k in range(kkt.e.size):
        count += (kkt.scale[k] > 0.0) == ((steps.sides[k] == 0.0) == (k < kkt.e.n))
    return count == kkt.e.size


def _has_singular_bound(steps: Steps) -> int:
    count = 0
    for k in range(steps.kkt.e.n):
        count += steps.singular[k] == steps.singular[k]
    return count


def _may_be_borderline(kkt: Kkt) -> int:
    """Whether a limit is touched, or nearly so, without being clearly pressed."""
    e, pressures, largest = kkt.e, kkt.scratch, 0.0
    _find_pressures(e, pressures)
    for k in range(e.n):
        largest = max(largest, abs(e.values[k]))
    for k in range(e.size):
        gap, is_held = min(e.values[k] - e.lower[k], e.upper[k] - e.values[k]), kkt.unknowns[k] != (k < e.n)
        is_touched = is_held or gap <= NEARLY_BORDERLINE * (
            abs(e.values[k]) + DUST * largest if k < e.n else e.terms[k]
        )
        if is_touched and not pressures[k] > 0.0 and e.lower[k] < e.upper[k]:
            return 1
    return _may_be_at_a_hinge(kkt) if kkt.words[FIRST_LIFTED] < e.n else 0


def _may_be_at_a_hinge(kkt: Kkt) -> int:
    """A piece of abs(x) has no terms but x. So its gap is compared with the move that x's own equation could hide."""
    e, hidden, count = kkt.e, kkt.scratch, 0
    for k in range(e.size):
        hidden[k] = 0.0
    for entry in range(e.jacobian.entries):
        row, column = e.n + e.jacobian.rows[entry], e.jacobian.columns[entry]
        if e.stiffness[column] > 0.0:
            hidden[row] += NEARLY_BORDERLINE * abs(e.jacobian.values[entry]) * e.terms[column] / e.stiffness[column]
    for entry in range(e.jacobian.entries):
        row, column = e.n + e.jacobian.rows[entry], e.jacobian.columns[entry]
        if column >= kkt.words[FIRST_LIFTED] and not kkt.unknowns[row]:
            count += e.upper[row] - e.values[row] <= hidden[row]
        elif column >= kkt.words[FIRST_LIFTED] and kkt.unknowns[column]:
            count += e.values[column] - e.lower[column] <= hidden[row]
    return count > 0


def _find_pressures(e: Equations, out: Floats) -> None:
    """Positive where a limit's force clearly counts in the equation of some variable."""
    for k in range(e.size):
        out[k] = abs(e.forces[k]) - NEARLY_BORDERLINE * e.terms[k] if k < e.n else 0.0
    for at in range(e.jacobian.entries):
        row, terms = e.n + e.jacobian.rows[at], e.terms[e.jacobian.columns[at]]
        out[row] = max(out[row], abs(e.jacobian.values[at] * e.forces[row]) - NEARLY_BORDERLINE * terms)
