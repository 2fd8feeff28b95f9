"""`minimize`: SciPy's calling convention for functions written in PyTorch."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.scipy_forms.inputs import NOT_SCIPYS, read_inputs
from nlpbridge.api.scipy_forms.reuse import problem_for
from nlpbridge.errors import ModelError
from nlpbridge.solvers import Settings
from nlpbridge.solvers.task.settings import plain

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult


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
    *,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    **more_options: Any,
) -> OptimizeResult:
    """`scipy.optimize.minimize` for a `fun` written in PyTorch, with exact derivatives supplied.

    Bounds, constraints, callbacks and the options `maxiter` and `disp` take SciPy's forms, and `kwargs` cyipopt's.
    No `jac`, `hess` or `hessp` is ever called, but `jac=True` says that a function returns a pair, whose first item is
    its value. `method` may also be "ipopt", "uno" or "uno-sqp". Left out, it is chosen as SciPy would: SLSQP with
    constraints, L-BFGS-B with bounds, otherwise BFGS; and with no options either, others are tried if that one fails.

    Further keywords are options, which is how SciPy passes them when this function is its custom `method`.

    Returns:
        An OptimizeResult with NumPy values. `success` is checked independently of the solver, and `status` is 0
        on success, 1 at the iteration limit, 3 at a NaN or an infinity, and 99 when the callback stopped the solve.
    """
    from nlpbridge.api.scipy_forms import reports  # scipy.optimize is slow to load

    if options is not None and not isinstance(options, Mapping):
        raise ModelError(f"options must be a dict from option names to values; got a {type(options).__name__}.")
    if callback is not None and not callable(callback):
        raise ModelError(f"callback must be a function; got a {type(callback).__name__}.")
    inputs = read_inputs(fun, x0, args, kwargs, jac, bounds, constraints)
    solver = method
    if solver is None:
        solver = "SLSQP" if inputs.constraints else "BFGS" if bounds is None else "L-BFGS-B"
    name = str(solver).lower()
    options = {key.decode() if isinstance(key, bytes) else key: value for key, value in (options or {}).items()}
    options |= more_options
    shared = _take_shared_settings(options, name, tol)
    Settings(**shared)  # refuses wrong ones before anything is compiled

    with problem_for(fun, inputs) as (problem, changes):
        reporter = reports.Reporter(problem, bounds is not None, options.get("sparse_jacobian"))
        if callback is not None and name == "trust-constr" and reports.wants_state(callback):
            changes["on_state"] = reporter.each_state(callback)
        elif callback is not None:
            changes["callback"] = reports.each_step(callback)
        settings = Settings(**shared, options=options, may_switch_solver=method is None)
        arguments = SolveArguments(solver=solver, settings=settings, keep_inside=inputs.keep_feasible, **changes)
        return reporter.result(problem._instance.solve(arguments, keep=lambda result: None))


# shgo asks `method.lower()` for the name under which it lists what a local method takes.
minimize.lower = lambda: "_custom"  # type: ignore[attr-defined]


def _take_shared_settings(options: dict[str, Any], name: str, tol: Any) -> dict[str, Any]:
    """Remove the options that no solver should see, and return the arguments of `solve` that they stand for."""
    options.pop("iprint", None)  # how much `disp` shows
    if name in NOT_SCIPYS:
        options.pop("eps", None)  # the step of finite differences
    # SciPy's "no tolerance at all", in a form that every solver takes.
    is_zero = isinstance(plain(tol), numbers.Real) and tol == 0
    return {
        "tol": sys.float_info.min if is_zero else tol,
        "verbose": bool(options.pop("disp", False)),
        # The other methods count their own iterations, and then give their full report, such as hess_inv.
        "max_iter": options.pop("maxiter", None) if name in (*NOT_SCIPYS, "tnc") else None,
    }
