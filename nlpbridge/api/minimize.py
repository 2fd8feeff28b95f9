"""`minimize`: SciPy's calling convention for functions written in PyTorch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse
import torch

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.problem import Problem
from nlpbridge.api.result import Result, State
from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import as_array
from nlpbridge.modeling.constraints import Constraint
from nlpbridge.solvers import Settings, Status

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

# SciPy's codes differ between methods; these are the ones that most of them share.
_CODES = {Status.SOLVED: 0, Status.ACCEPTABLE: 0, Status.ITERATION_LIMIT: 1, Status.STOPPED: 99}
_OTHER_FAILURE = 2


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | None = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResult:
    """`scipy.optimize.minimize` for a `fun` written in PyTorch, with exact derivatives supplied.

    Bounds, constraints, callbacks and the options `maxiter` and `disp` take SciPy's forms; any `jac` or
    `hess` that a constraint carries is not needed, and is ignored. `method` may also be "ipopt". Left
    out, it is chosen as SciPy would: SLSQP with constraints, L-BFGS-B with bounds, otherwise BFGS.

    Returns:
        An OptimizeResult with NumPy values. `success` is checked independently of the solver, and `status` is 0
        on success, 1 at the iteration limit, and 99 when the callback stopped the solve.
    """
    if isinstance(x0, Mapping | torch.nn.Module):
        raise ModelError("minimize takes x0 as a vector, as SciPy does. For a dict or a module, use Problem.")
    device = x0.device if isinstance(x0, torch.Tensor) else torch.device("cpu")
    start = np.atleast_1d(as_array(x0, "x0"))
    lower, upper = _bounds(bounds, start.shape)
    listed = constraints if isinstance(constraints, list | tuple) else [] if constraints is None else [constraints]
    rows = [_constraint(constraint, position, start.size, device) for position, constraint in enumerate(listed)]
    may_switch_solver = method is None
    if method is None:
        method = "SLSQP" if rows else "BFGS" if bounds is None else "L-BFGS-B"
    problem = Problem(
        _with_args(fun, args, "fun"), torch.tensor(start, device=device), lower=lower, upper=upper, constraints=rows
    )
    options = dict(options or {})
    verbose = bool(options.pop("disp", False))
    # The other methods count their own iterations, and then give their full report, such as hess_inv.
    max_iter = options.pop("maxiter", None) if str(method).lower() in ("ipopt", "tnc") else None
    settings = Settings(
        tol=tol, max_iter=max_iter, verbose=verbose, options=options, may_switch_solver=may_switch_solver
    )
    arguments = SolveArguments(solver=method, callback=_callback(callback, method), settings=settings)
    result = problem._instance.solve(arguments, keep=lambda result: None)
    return _optimize_result(result, problem)


def _with_args(fun: Any, args: Any, what: str) -> Callable[[torch.Tensor], Any]:
    if not callable(fun):
        raise ModelError(f"{what} must be a function; got a {type(fun).__name__}.")
    extra = args if isinstance(args, tuple) else (args,)
    return lambda x: fun(x, *extra)


def _bounds(bounds: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    if bounds is None:
        return None, None
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return bounds.lb, bounds.ub
    pairs = bounds if hasattr(bounds, "__len__") else list(bounds)
    below, above = as_array(pairs, "bounds", none=-np.inf), as_array(pairs, "bounds", none=np.inf)
    size = int(np.prod(shape))
    if below.shape == (1, 2):
        return below[0, 0], above[0, 1]
    if below.shape != (size, 2):
        raise ModelError(
            f"bounds must be a Bounds, or a (min, max) pair for each of the {size} variables; got shape {below.shape}."
        )
    return below[:, 0].reshape(shape), above[:, 1].reshape(shape)


def _constraint(constraint: Any, position: int, size: int, device: torch.device) -> Constraint:
    from scipy.optimize import LinearConstraint, NonlinearConstraint

    what = f"constraints[{position}]"
    if isinstance(constraint, Constraint):
        return constraint
    if isinstance(constraint, NonlinearConstraint):
        return Constraint(constraint.fun, constraint.lb, constraint.ub)
    if isinstance(constraint, LinearConstraint):
        if constraint.A.shape[1] != size:
            raise ModelError(f"{what} has a matrix of shape {constraint.A.shape}, but x0 has {size} entries.")
        return Constraint(_product(constraint.A, device), constraint.lb, constraint.ub)
    if not isinstance(constraint, Mapping):
        raise ModelError(
            f"{what} must be a dict, a LinearConstraint or a NonlinearConstraint; got a {type(constraint).__name__}."
        )
    kind = str(constraint.get("type")).lower()
    if kind not in ("eq", "ineq"):
        raise ModelError(f"{what}['type'] must be 'eq' or 'ineq'; got {constraint.get('type')!r}.")
    args = constraint.get("args", ())
    fun = _with_args(constraint.get("fun"), tuple(args) if isinstance(args, list) else args, f"{what}['fun']")
    return Constraint(fun, equals=0) if kind == "eq" else Constraint(fun, lower=0)


def _product(matrix: Any, device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    """`matrix @ x` through the matrix's non-zeros, so that the Jacobian is as sparse as the matrix."""
    sparse = scipy.sparse.coo_array(matrix)
    rows, columns = (torch.tensor(index, dtype=torch.int64, device=device) for index in (sparse.row, sparse.col))
    values = torch.tensor(sparse.data, dtype=torch.float64, device=device)
    return lambda x: x.new_zeros(sparse.shape[0]).index_add(0, rows, values * x.reshape(-1)[columns])


def _callback(callback: Callable[..., Any] | None, method: str) -> Callable[[State], None] | None:
    from scipy.optimize import OptimizeResult

    if callback is None:
        return None
    if not callable(callback):
        raise ModelError(f"callback must be a function; got a {type(callback).__name__}.")
    try:
        parameters = inspect.signature(callback).parameters
    except ValueError:  # some built-ins, such as print, have no signature
        parameters = inspect.Signature().parameters
    wants_result = set(parameters) == {"intermediate_result"}
    wants_state = str(method).lower() == "trust-constr" and len(parameters) > 1

    def report(state: State) -> None:
        if state.iteration == 0:  # SciPy reports after each step, never the start
            return
        x = state.x.cpu().numpy()
        progress = OptimizeResult(x=x, fun=state.fun, nit=state.iteration, constr_violation=state.violation)
        if wants_result:
            callback(intermediate_result=progress)
        elif not wants_state:
            callback(x)
        elif callback(x, progress):
            raise StopIteration

    return report


def _optimize_result(result: Result, problem: Problem) -> OptimizeResult:
    from scipy.optimize import OptimizeResult

    answer = OptimizeResult(result.raw if isinstance(result.raw, OptimizeResult) else {})
    x = result.x.cpu().numpy()
    answer.update(x=x, fun=result.fun, success=result.success, message=result.message, nit=result.nit)
    answer["status"] = _CODES.get(result.status, answer.get("status") or _OTHER_FAILURE)
    answer["maxcv"] = result.violation
    for count, callback in (("nfev", "objective"), ("njev", "gradient"), ("nhev", "hessian")):
        if count not in answer and callback in result.timings:
            answer[count] = result.timings[callback].calls
    if "jac" not in answer:
        answer["jac"] = problem.gradient(x.reshape(-1))
    return answer
