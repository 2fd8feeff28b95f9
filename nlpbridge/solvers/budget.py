"""How many iterations further attempts may take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from nlpbridge.solvers.monitor import Monitor
from nlpbridge.solvers.plans import Plan, Tried
from nlpbridge.solvers.settings import Settings
from nlpbridge.solvers.types import Status

# While no feasible point has been seen, further attempts together take at most twice the first one's iterations.
MOST_INFEASIBLE_ATTEMPTS, LEAST_INFEASIBLE_BUDGET = 3, 40
ITERATION_OPTIONS = ("max_iter", "maxiter", "max_iterations")  # of IPOPT, SciPy and Uno


class Budget:
    """What is left after the attempts in `tried`, of which there is at least one."""

    def __init__(self, monitor: Monitor, tried: Sequence[Tried]) -> None:
        self._tried, self._used, self._settings = tried, monitor.iterations, monitor.task.settings
        options, known = self._settings.options or {}, tried[0].plan.solver.limit_options
        self._limits = {name: value for name, value in options.items() if name.lower() in known and value is not None}
        self._counts = {name: value for name, value in self._limits.items() if name.lower() in ITERATION_OPTIONS}

    def iterations_left(self) -> float:
        """Of those that the user allows. A limit in the solver's own options wins over `max_iter`."""
        if self._limits and self._tried[-1].claim.status is Status.ITERATION_LIMIT:
            return 0
        most = min(self._counts.values(), default=self._settings.max_iter)
        return math.inf if most is None else max(most - self._used, 0)

    def may_go_on(self) -> bool:
        return self._tried[-1].verdict.status not in (Status.STOPPED, Status.TIME_LIMIT) and self.iterations_left() > 0

    def seems_infeasible(self) -> bool:
        """Whether the first attempt ended far from feasible, and none has come near since."""
        is_limit = self._tried[0].verdict.status in (Status.ITERATION_LIMIT, Status.DIVERGED, Status.EVALUATION_ERROR)
        return not is_limit and not any(each.is_nearly_feasible for each in self._tried)

    def has_given_up(self) -> bool:
        """On finding a feasible point."""
        is_spent = len(self._tried) >= MOST_INFEASIBLE_ATTEMPTS or self._left_while_infeasible() <= 0
        return is_spent and self.seems_infeasible()

    def settings_for(self, plan: Plan) -> Settings:
        left, options = self.iterations_left(), {**(self._settings.options or {}), **plan.options}
        if self.seems_infeasible():
            left = min(left, max(self._left_while_infeasible(), 1))
        if left == math.inf:
            return replace(self._settings, options=options or None)
        options |= dict.fromkeys(self._counts, int(left))
        return replace(self._settings, max_iter=int(left), options=options or None)

    def _left_while_infeasible(self) -> int:
        first = self._tried[0].nit
        return first + max(2 * first, LEAST_INFEASIBLE_BUDGET) - self._used
