"""SciPy's and cyipopt's forms of a function, of bounds and of constraints, as those of a Problem."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch

from nlpbridge.errors import ModelError, warn
from nlpbridge.modeling.coercion import Array, as_array, unknown_name
from nlpbridge.modeling.constraints import Constraint

Function = Callable[[torch.Tensor], Any]

NOT_SCIPYS = ("ipopt", "uno", "uno-sqp")  # the methods that take cyipopt's options, and report its `info`
CONSTRAINT_KEYS = ("type", "fun", "args", "kwargs", "jac", "hess", "hessp")


@dataclass(frozen=True, slots=True)
class Inputs:
    """The problem of one call of `minimize`."""

    objective: Function
    start: torch.Tensor
    lower: Any
    upper: Any
    keep_feasible: bool
    constraints: list[Constraint]


def read_inputs(fun: Any, x0: Any, args: Any, kwargs: Any, jac: Any, bounds: Any, constraints: Any) -> Inputs:
    if isinstance(x0, Mapping | torch.nn.Module):
        raise ModelError("minimize takes x0 as a vector, as SciPy does. For a dict or a module, use Problem.")
    device = x0.device if isinstance(x0, torch.Tensor) else torch.device("cpu")
    start = np.atleast_1d(as_array(x0, "x0"))
    lower, upper = _bounds(bounds, start.shape)
    is_several = isinstance(constraints, Iterable) and not isinstance(constraints, Mapping | str)
    listed = list(constraints) if is_several else [] if constraints is None else [constraints]
    return Inputs(
        _objective(fun, args if isinstance(args, tuple) else (args,), _kwargs(kwargs, "kwargs"), jac is True),
        torch.tensor(start, device=device),
        lower,
        upper,
        bool(np.any(getattr(bounds, "keep_feasible", False))),
        [_constraint(constraint, f"constraints[{k}]", start.size, device) for k, constraint in enumerate(listed)],
    )


def _objective(fun: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], is_pair: bool) -> Function:
    # Under jac=True, SciPy hands its custom method a wrapper that splits the pair, and that would take x to NumPy.
    # shgo puts one more around that.
    if _is_scipys(fun, "_FunctionWrapper"):
        fun, args = fun.f, (*fun.args, *args)
    if _is_scipys(fun, "MemoizeJac"):
        fun, is_pair = fun.fun, True
    return _function(fun, args, kwargs, is_pair, "fun")


def _is_scipys(fun: Any, name: str) -> bool:
    return type(fun).__name__ == name and type(fun).__module__.startswith("scipy.")


def _function(fun: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], is_pair: bool, what: str) -> Function:
    if not callable(fun):
        raise ModelError(f"{what} must be a function; got a {type(fun).__name__}.")

    def value(x: torch.Tensor) -> Any:
        returned = fun(x, *args, **kwargs)
        if is_pair and not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise ModelError(f"With jac=True, {what} must return a pair: its value, and its derivative.")
        return returned[0] if is_pair else returned

    return value


def _kwargs(kwargs: Any, what: str) -> Mapping[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise ModelError(f"{what} must be a dict; got a {type(kwargs).__name__}.")
    return kwargs or {}


def _bounds(bounds: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    if bounds is None:
        return -np.inf, np.inf
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return as_array(bounds.lb, "bounds.lb", none=-np.inf), as_array(bounds.ub, "bounds.ub", none=np.inf)
    size = int(np.prod(shape))
    wanted = f"bounds must be a Bounds, or a (min, max) pair for each of the {size} variables"
    if not isinstance(bounds, Iterable) or isinstance(bounds, Mapping):
        raise ModelError(f"{wanted}; got a {type(bounds).__name__}.")
    pairs = bounds if isinstance(bounds, np.ndarray | torch.Tensor) else list(bounds)
    below: Array = as_array(pairs, "bounds", none=-np.inf)
    above: Array = as_array(pairs, "bounds", none=np.inf)
    if below.shape in ((1, 2), (2,)):
        return below.flat[0], above.flat[1]
    if below.shape != (size, 2):
        raise ModelError(f"{wanted}; got shape {below.shape}.")
    return below[:, 0].reshape(shape), above[:, 1].reshape(shape)


def _constraint(constraint: Any, what: str, size: int, device: torch.device) -> Constraint:
    from scipy.optimize import LinearConstraint, NonlinearConstraint

    if isinstance(constraint, Constraint):
        return constraint
    if isinstance(constraint, Mapping):
        return _from_dict(constraint, what)
    if not isinstance(constraint, LinearConstraint | NonlinearConstraint):
        raise ModelError(
            f"{what} must be a dict, a LinearConstraint or a NonlinearConstraint; got a {type(constraint).__name__}."
        )
    if np.any(constraint.keep_feasible):
        warn(
            f"{what} has keep_feasible, which only bounds honour: the functions may be evaluated where it is violated. "
            "Where they give NaN or fail an assert, the solver steps back.",
            UserWarning,
        )
    if isinstance(constraint, NonlinearConstraint):
        fun = _function(constraint.fun, (), {}, constraint.jac is True, f"{what}.fun")
    elif constraint.A.shape[1] == size:
        fun = _product(constraint.A, device)
    else:
        raise ModelError(f"{what} has a matrix of shape {constraint.A.shape}, but x0 has {size} entries.")
    return Constraint(fun, constraint.lb, constraint.ub)


def _from_dict(constraint: Mapping[str, Any], what: str) -> Constraint:
    for key in constraint:
        if key not in CONSTRAINT_KEYS:
            raise unknown_name(what, key, CONSTRAINT_KEYS, "constraint key")
    kind = str(constraint.get("type")).lower()
    if kind not in ("eq", "ineq"):
        raise ModelError(f"{what}['type'] must be 'eq' or 'ineq'; got {constraint.get('type')!r}.")
    # SciPy unpacks a constraint's args, whatever they are; the objective's only if they are a tuple.
    args = constraint.get("args", ())
    args = tuple(args) if np.iterable(args) else (args,)
    kwargs = _kwargs(constraint.get("kwargs"), f"{what}['kwargs']")
    fun = _function(constraint.get("fun"), args, kwargs, constraint.get("jac") is True, f"{what}['fun']")
    return Constraint(fun, equals=0) if kind == "eq" else Constraint(fun, lower=0)


def _product(matrix: Any, device: torch.device) -> Function:
    """`matrix @ x` through the matrix's non-zeros, so that the Jacobian is as sparse as the matrix."""
    sparse = scipy.sparse.coo_array(matrix)
    rows, columns = (torch.tensor(index, dtype=torch.int64, device=device) for index in (sparse.row, sparse.col))
    values = torch.tensor(sparse.data, dtype=torch.float64, device=device)
    return lambda x: x.new_zeros(sparse.shape[0]).index_add(0, rows, values * x.reshape(-1)[columns])
