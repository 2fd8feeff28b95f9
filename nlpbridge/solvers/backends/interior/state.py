"""All that one solve reads and writes, as one record of arrays.

Each row has a *slack*, which carries its limits: `g(x) - slack = 0`. The *entries* are the variables, then the slacks.
A *side* is one finite limit of an entry that is not fixed, and its *gap* is the entry's distance from it.
Inputs, outputs and the log are in the task's units. In the rest, the objective and the rows are scaled.
"""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import Bytes, Flags, Floats, Ints, Longs
from nlpbridge.solvers.optimality.typical_matrix import TypicalMatrix

EPSILON = 2.0**-52
BUDGET = 500  # iterations; IPOPT, with its restoration phase, has better chances with a problem that takes more
FILTER_SIZE = 128

# What `advance` returns. First what it needs of Python: one of `nlp.FUNCTIONS`, a look at the log, more memory, or
# another workspace, since this one was analysed for other equalities.
RUNNING = -1  # only between phases
OBJECTIVE, GRADIENT, CONSTRAINTS, JACOBIAN, HESSIAN, PAUSED, NEEDS_MEMORY, NEEDS_ANALYSIS = range(8)
# Then how the solve ended.
CONVERGED, NEARLY_CONVERGED, OUT_OF_ITERATIONS, DIVERGING, NOT_FINITE = range(8, 13)
NO_ACCEPTABLE_STEP, NO_DIRECTION, TINY_STEPS, CREEPING = range(13, 17)

# What each entry is to the Newton step. A row that is OFF has no limit in force, and no multiplier.
MOVING, FIXED, OFF = range(3)
# The phases. Each begins once the functions in `words[WANTED]` have been evaluated.
PLACING, STARTING, ESTIMATING, EXAMINING, STEPPING, SEARCHING, RETREATING = range(7)

# Positions in `words`. The inputs:
IS_WARM = 0  # whether `start` has multipliers
MAX_ITER = 1
PAUSE_EVERY = 2  # iterates that may wait in `iterates` before a pause, at most its rows
IS_FIT = 3  # whether the objective is a sum of squares, or of a robust loss
RUN, WEIGHTS, JOBS = 4, 5, 6  # from `NativeFunctions`, with five jobs; RUN is zero for functions in Python
FACTORS = JOBS + 5  # the addresses of the seven `NativeFunctions.factors`, or zeros
SYSTEM = FACTORS + 7  # the address of the factorisation's `Sequence`, which the workspace keeps up to date
# The outputs, and from here on all is cleared when a solve begins:
STATUS = SYSTEM + 1  # what `advance` last returned
ITERATIONS = STATUS + 1
CULPRIT = STATUS + 2  # the function that was NOT_FINITE, or the factorisation's status under NEEDS_MEMORY
LOGGED = STATUS + 3  # iterates so far, the start included; none if the start has no value
WAITING = STATUS + 4  # those of them that are in `iterates`; whoever reads them clears this
FACTORISATIONS = STATUS + 5
CALLS = STATUS + 6  # five: how often each function has run natively
# The iteration's own:
PHASE, WANTED, BEGAN_AT, RESUMED_AT, SIDES, HAS_FIXED, IS_ACTIVE_SET, IS_RESTART = range(CALLS + 5, CALLS + 13)
FILTER_COUNT, TRIALS, CORRECTIONS, IS_TINY, FILTER_BLOCKED, FILTER_RESETS = range(CALLS + 13, CALLS + 19)
# Successive iterations that were nearly optimal, tiny, short, held back by the filter, singular, or no improvement:
NEAR_RUN, TINY_RUN, SHORT_RUN, BLOCKED_RUN, SINGULAR_RUN, IDLE_RUN = range(CALLS + 19, CALLS + 25)
HAS_SWITCHED, KEEPS_FACTORS, IS_ASSEMBLED, WORDS = range(CALLS + 25, CALLS + 29)

# Positions in `numbers`. The inputs:
TOLERANCE = 0
FIRST_BARRIER = 1  # zero leaves it to the iteration
PATIENCE = 2  # seconds, after which `advance` pauses at the next iterate
# The outputs, and from here on all is cleared when a solve begins:
SECONDS = 3  # five: the time in each native function
ERROR = 8  # the scaled error in the optimality conditions
# The iteration's own:
BARRIER, OBJECTIVE_SCALE, FUN, INFEASIBILITY, PRIMAL_ERROR, DUAL_ERROR, VIOLATION, BEST_ERROR = range(9, 17)
SHIFT, LAST_SHIFT, ROW_SHIFT, THRESHOLD = range(17, 21)  # of the matrix's two diagonal blocks; for its pivots
MERIT, DESCENT, LENGTH, CORRECTED_LENGTH, LAST_INFEASIBILITY, SMALL_INFEASIBILITY, MOST_INFEASIBILITY = range(21, 28)
RESIDUAL_ERROR = 28  # the error, complementarity apart
MOST_PRODUCT, LEAST_PRODUCT, PRODUCT_UNIT = range(29, 32)  # of a gap and its multiplier
# Of the gaps at the iterate, and at the trial point: minus their logarithms, with the damping.
PENALTY, TRIAL_PENALTY, NUMBERS = range(32, 35)

# The columns of `log`. Iterate k is in row k % LOG_ROWS, so a solve within the budget overwrites none.
LOG_FUN, LOG_VIOLATION, LOG_DUAL_INFEASIBILITY, LOG_BARRIER, LOG_SECONDS, LOG_COLUMNS = range(6)
LOG_ROWS = BUDGET + 1


class PrimalDual(NamedTuple):
    """At a solution, `∇f + Jᵀ multipliers + bound_multipliers = 0`."""

    x: Floats
    multipliers: Floats
    bound_multipliers: Floats


class Evaluations(NamedTuple):
    """The latest values of the functions, unscaled. The Hessian's go straight into the matrix."""

    x: Floats
    weights: Floats  # of the objective and of each row, in the Hessian
    objective: Floats
    gradient: Floats
    constraints: Floats
    jacobian: Floats
    unscaled_x: Floats  # for functions that have `NativeFunctions.factors`


class Sides(NamedTuple):
    entry: Ints
    sign: Floats  # 1 for a lower limit and -1 for an upper one
    limit: Floats
    damping: Floats  # the sign if the entry has no other side, or else zero
    gap: Floats
    multiplier: Floats
    change: Floats  # of the multiplier, in a full step


class Direction(NamedTuple):
    entries: Floats
    multipliers: Floats


class NewtonSystem(NamedTuple):
    """The triplets are the Hessian's, the Jacobian's, and then the diagonal. The slacks have been eliminated."""

    hessian_count: int
    jacobian_count: int
    rows: Ints
    columns: Ints
    row_start: Ints  # where each row begins among the Hessian's and the Jacobian's triplets
    is_equality: Flags  # per row, as the analysis took it
    values: Floats
    curvature: Floats  # per entry: the barrier's second derivative, in its primal-dual form
    repulsion: Floats  # per entry: the barrier's first derivative
    right: Floats
    solution: Floats
    remainder: Floats  # what the solution leaves of `right`
    may_be_idle: Flags  # per variable: whether it is in neither the Hessian nor an equality
    typical: TypicalMatrix
    tallies: Longs  # the factorisation's
    counts: Longs
    factorise: int  # the addresses of its routines
    substitute: int


class SolveState(NamedTuple):
    n: int
    m: int
    words: Longs
    numbers: Floats
    # Inputs, which are only read. The limits are the variables' and then the rows'.
    start: PrimalDual
    lower: Floats
    upper: Floats
    # Outputs.
    found: PrimalDual
    log: Floats
    iterates: Floats  # for each one that is waiting: x, then the constraints
    # The iterate.
    entries: Floats
    multipliers: Floats
    sides: Sides
    role: Bytes  # per entry: MOVING, FIXED or OFF
    row_scale: Floats
    residual: Floats  # per row: g(x) - slack
    slope: Floats  # per entry: the Lagrangian's derivative, without the sides' multipliers
    # The way to the next one.
    at: Evaluations
    newton: NewtonSystem
    step: Direction
    corrected: Direction
    trial: Floats
    trial_residual: Floats
    corrected_residual: Floats
    filter: Floats  # pairs of an infeasibility and a merit
    best: PrimalDual  # of a warm start's active-set steps
    clock: int  # the address of C's timespec_get
    time: Longs
