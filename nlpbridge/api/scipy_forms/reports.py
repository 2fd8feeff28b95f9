"""A solve's progress and its result, in the forms that SciPy and cyipopt give them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from scipy.optimize import OptimizeResult

from nlpbridge.api.problem import Problem
from nlpbridge.api.result import Result, State
from nlpbridge.api.scipy_forms.inputs import NOT_SCIPYS
from nlpbridge.nlp import Vector
from nlpbridge.solvers import Status

# SciPy's codes differ between methods; these are the ones that most of them share.
CODES = {
    Status.SOLVED: 0,
    Status.ACCEPTABLE: 0,
    Status.ITERATION_LIMIT: 1,
    Status.EVALUATION_ERROR: 3,
    Status.STOPPED: 99,
}
OTHER_FAILURE = 2
LARGEST_DENSE_JACOBIAN = 10**6


def _parameters(callback: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(callback).parameters)
    except ValueError:  # some built-ins, such as print, have no signature
        return []


def wants_state(callback: Callable[..., Any]) -> bool:
    """Whether a callback of trust-constr's takes more than the point."""
    parameters = _parameters(callback)
    return parameters == ["intermediate_result"] or len(parameters) > 1


def each_step(callback: Callable[..., Any]) -> Callable[[State], None]:
    """SciPy's callback as `solve`'s."""
    wants_result = _parameters(callback) == ["intermediate_result"]

    def report(state: State) -> None:
        if state.iteration == 0:  # SciPy reports after each step, never the start
            return
        x = state.x.cpu().numpy()
        if wants_result:
            progress = OptimizeResult(x=x, fun=state.fun, nit=state.iteration, constr_violation=state.violation)
            callback(intermediate_result=progress)
        else:
            callback(x)

    return report


@dataclass(frozen=True)
class Reporter:
    """Reports on one call of `minimize`."""

    problem: Problem
    has_bounds: bool
    sparse_jacobian: bool | None  # trust-constr's option

    def each_state(self, callback: Callable[..., Any]) -> Callable[..., None]:
        """trust-constr's callback, as its `on_state` hook."""
        wants_result = _parameters(callback) == ["intermediate_result"]

        def report(state: OptimizeResult, multipliers: Vector, bound_multipliers: Vector) -> None:
            state.update(self._by_constraint(state, multipliers, bound_multipliers))
            if callback(intermediate_result=state) if wants_result else callback(state.x.copy(), state):
                raise StopIteration

        return report

    def result(self, result: Result) -> OptimizeResult:
        outcome = result._solution.outcome
        answer = OptimizeResult(result.raw if isinstance(result.raw, OptimizeResult) else {})
        own_code = answer.get("status", OTHER_FAILURE)
        answer.update(
            x=result.x.cpu().numpy(),
            fun=result.fun,
            success=result.success,
            status=CODES.get(result.status, OTHER_FAILURE if own_code in (0, 1, 99) else own_code),
            message=result.message,
            nit=result.nit,
            maxcv=result.violation,
        )
        for count, part in (("nfev", "objective"), ("njev", "gradient"), ("nhev", "hessian")):
            if count not in answer or len(result.attempts) > 1:
                answer[count] = result.timings[part].calls
        if result.solver == "trust-constr":
            answer.update(self._by_constraint(answer, outcome.multipliers, outcome.bound_multipliers))
            answer["nit"] = answer["niter"] = result.nit + 1  # it counts the start
            answer["constr_violation"], answer["optimality"] = result.violation, result.optimality
        elif "jac" not in answer or not result.success:  # a failure returns the best point, not always the last
            answer["jac"] = self.problem.gradient(outcome.x)
        if result.solver in NOT_SCIPYS:
            answer["info"] = {
                "x": outcome.x.copy(),
                "g": outcome.constraints.copy(),
                "obj_val": result.fun,
                "mult_g": outcome.multipliers.copy(),
                "mult_x_L": np.maximum(-outcome.bound_multipliers, 0),
                "mult_x_U": np.maximum(outcome.bound_multipliers, 0),
                "status": (result.raw or {}).get("status", answer.status),
                "status_msg": result.message.encode(),
            }
        return answer

    def _by_constraint(self, report: OptimizeResult, multipliers: Vector, bound_multipliers: Vector) -> dict[str, Any]:
        """trust-constr's lists, with an item for each of the user's constraints and then one for the bounds.

        The method itself saw all rows as one constraint.
        """
        problem, x = self.problem, np.ravel(report.x)
        ends = np.cumsum([0, *(np.prod(block.shape, dtype=int) for block in problem._rows.layout)])
        parts = [slice(*pair) for pair in zip(ends[:-1], ends[1:], strict=True)]
        values, jacobian, gradient = problem.constraints(x), problem.jacobian_matrix(x), problem.gradient(x)

        def split(of_rows: Any, of_bounds: Any) -> list[Any]:
            return [of_rows[part].copy() for part in parts] + [of_bounds] * self.has_bounds

        matrices = split(jacobian, scipy.sparse.eye_array(x.size, format="csr"))
        is_sparse = self.sparse_jacobian
        if is_sparse is None:
            is_sparse = not parts or x.size * (values.size + x.size) > LARGEST_DENSE_JACOBIAN
        counts = {
            name: (report.get(name) or [0])[:1] * len(parts) + [0] * self.has_bounds
            for name in ("constr_nfev", "constr_njev", "constr_nhev")
        }
        return counts | {
            "v": split(multipliers, bound_multipliers.copy()),
            "constr": split(values, x.copy()),
            "jac": matrices if is_sparse else [matrix.toarray() for matrix in matrices],
            "grad": gradient,
            "lagrangian_grad": gradient + jacobian.T @ multipliers + bound_multipliers,
        }
