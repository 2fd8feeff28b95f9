"""A problem as the user wrote it: all that is needed to build its Model, here or in another process."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.functions.closures import WithClosuresAsParams
from nlpbridge.functions.function_mode import Function
from nlpbridge.functions.reach import Substituted, Wrapper
from nlpbridge.model.model import Capture, Model
from nlpbridge.modeling.coercion import as_scale
from nlpbridge.modeling.constraints import OBJECTIVE, Constraint, Rows, named_constraints, read_limits, read_scale
from nlpbridge.modeling.fit import Fit, RealResiduals
from nlpbridge.modeling.params import Params
from nlpbridge.modeling.snapshot import ArraySnapshot
from nlpbridge.modeling.variables import Variables
from nlpbridge.nlp import Bounds, Vector, pushed_inside
from nlpbridge.pytorch.autograd_graph import leaves_behind
from nlpbridge.pytorch.masked_arrays import require_unmasked
from nlpbridge.pytorch.torch_internals import outside_inference
from nlpbridge.solvers import Scales
from nlpbridge.solvers.task.lifted import Lifting
from nlpbridge.solvers.task.residuals import Loss

ENGINES = ("auto", "compiled", "eager")


class Definition:
    """The checked arguments of Problem, shared by its `with_params` copies and its results."""

    def __init__(
        self,
        objective: Callable[..., Any] | None,
        x0: Any,
        lower: Any,
        upper: Any,
        constraints: Any,
        params: Mapping[str, Any] | None,
        engine: str,
        scale: Any,
        objective_scale: Any,
        *,
        maximize: bool = False,
        loss: Loss | None = None,
    ) -> None:
        """With a `loss`, `objective` returns residuals."""
        if loss is not None and not callable(objective):
            raise ModelError(f"residuals must be a function of the variables; got a {type(objective).__name__}.")
        if objective is not None and not callable(objective):
            raise ModelError(
                f"objective must be a function of the variables, or None; got a {type(objective).__name__}."
            )
        if engine not in ENGINES:
            raise ModelError(f"engine must be 'auto', 'compiled' or 'eager'; got {engine!r}.")
        if not isinstance(maximize, bool | np.bool_):
            raise ModelError(f"maximize must be True or False; got {maximize!r}.")
        self.engine, self.maximize = engine, bool(maximize)
        self.variables = Variables(x0)
        self.lb, self.ub = self.variables.bounds(lower, upper)
        self.params = Params(params, self.variables.layout.device)
        named = named_constraints(constraints)
        self._limits = {name: read_limits(name, constraint) for name, constraint in named.items()}
        self.given_bounds: GivenBounds | None = GivenBounds.of(lower, upper, named)
        self._variable_scales = self.variables.scales(scale)
        self._row_scales = {name: found for name, row in named.items() if (found := read_scale(name, row)) is not None}
        self._objective_scale = None if objective_scale is None else as_scale(objective_scale, "objective_scale")
        if self._objective_scale is not None and self._objective_scale.size != 1:
            raise ModelError(f"objective_scale must be one number; got the shape {self._objective_scale.shape}.")
        self._items: dict[str, list[tuple[int, ...]]] = {name: [] for name in (OBJECTIVE, *named)}
        funs = {OBJECTIVE: objective} | {name: constraint.fun for name, constraint in named.items()}
        for name, fun in funs.items():
            if fun is not None:
                _require_arguments("residuals" if loss and name == OBJECTIVE else name, fun, self.params.given)
        self.functions: dict[str, Function] = {
            name: _Function(
                name, fun, self.variables, self.params, self.maximize and name == OBJECTIVE, self._items[name]
            )
            for name, fun in funs.items()
        }
        self.fit: Fit | None = None
        if loss is not None:
            residuals = _Function(None, objective, self.variables, self.params, negate=False)
            self.fit = Fit(RealResiduals(residuals), loss, (self.lb, self.ub), engine)
            self.functions[OBJECTIVE] = self.fit.cost
        self._rows: Rows | None = None

    def closing_over(self, params: Params, positions: Mapping[int, int]) -> Definition:
        """The same problem with these extended params. Each stands for the tensor whose `id` has its position."""
        other = copy.copy(self)
        other.params, other.given_bounds = params, self.given_bounds
        other.functions = {name: WithClosuresAsParams(fun, positions) for name, fun in self.functions.items()}
        if self.fit is not None:
            residuals = RealResiduals(WithClosuresAsParams(self.fit.function.returned, positions))
            other.fit = replace(self.fit, function=residuals)
            other.functions[OBJECTIVE] = other.fit.cost
        return other

    def inner_start(self) -> Vector:
        """The start, strictly inside the bounds: the point at which the functions are captured."""
        start = self.variables.start
        return np.where((self.lb < start) & (start < self.ub), start, pushed_inside(start, self.lb, self.ub))

    def new_model(self, params: Sequence[Tensor]) -> Model:
        """Capture the functions, with these params."""
        leaves = self.variables.layout.tensors
        return Model(self.functions, leaves, self.inner_start(), (self.lb, self.ub), params, self.engine)

    def rows(self, capture: Capture) -> Rows:
        """The constraints' rows. A new capture can change their number."""
        rows = self._rows
        if rows is None or rows.shapes != capture.shapes:
            rows = self._rows = Rows(capture.shapes, self._limits, self._row_scales, self.variables.layout.device)
            rows.layout.items = {name: list(self._items[name]) for name in self._limits}
        return rows

    def bounds(self, capture: Capture, lower: Any = None, upper: Any = None, limits: Any = None) -> Bounds:
        """The bounds and limits as they are now, with those that the arguments name replaced."""
        self.reread_bounds()
        lb, ub = self.variables.bounds(lower, upper, base=(self.lb, self.ub))
        cl, cu = self.rows(capture).limits(limits)
        return Bounds(lb=lb, ub=ub, cl=cl, cu=cu)

    def reread_bounds(self) -> None:
        """Read the bounds and limits again, if a tensor or an array among them has been changed in place."""
        given = self.given_bounds
        if given is None or not given.snapshot.has_changed():
            return
        given = GivenBounds.of(given.lower, given.upper, given.constraints)
        bounds = self.variables.bounds(given.lower, given.upper)
        limits = {name: read_limits(name, constraint) for name, constraint in given.constraints.items()}
        if self._rows is not None:
            self._rows.set_limits(limits)
        (self.lb, self.ub), self._limits, self.given_bounds = bounds, limits, given

    def freeze_bounds(self) -> None:
        """Keep the bounds and limits as they were last read, and let go of the user's objects."""
        self.given_bounds = None

    def scales(self, capture: Capture) -> Scales:
        """The scales that the user has given."""
        rows, objective = self.rows(capture), self._objective_scale
        return Scales(
            variables=self._variable_scales,
            rows=rows.scales,
            objective=None if objective is None else objective.item(),
            variable_blocks=self.variables.layout.edges,
            row_blocks=rows.layout.edges,
        )

    def lift(self, capture: Capture, bounds: Bounds, params: Sequence[Tensor]) -> Lifting | None:
        """The problem with its kinks lifted; None if there is none that may be."""
        return None if capture.survey is None else capture.liftings.lifting(bounds, params, self.fit is not None)

    def require_variables_used(self, capture: Capture, read_params: Callable[[], Sequence[Tensor]]) -> None:
        """Refuse a function that uses a weight of the user's own module in place of the variable it stands for.

        That function would be a constant, and the solver would report success at the start.
        """
        structure = self.variables.structure
        if not structure.modules:
            return
        with outside_inference():
            leaves = [leaf.requires_grad_() for leaf in self.variables.layout.tensors(self.inner_start())]
            values = capture.run_with_autograd(leaves, read_params())
        weights = {id(weight): (position, name) for name, weight, position in structure.weights()}
        for function, value in values.items():
            reached = set(map(id, leaves_behind(value)))
            for position, name in sorted(weights[key] for key in reached if key in weights):
                if id(leaves[position]) not in reached:
                    raise ModelError(
                        f"The function {function!r} uses {name!r} of the module that was passed as x0, which is only "
                        "the start. Call the module that the function receives, as in lambda net: loss(net(inputs)). "
                        "If the starting weights are meant as constants, use a frozen copy of the module."
                    )

    def state_in_a_copy(self) -> dict[str, Any]:
        return vars(self) | {"_rows": None}

    def __getstate__(self) -> dict[str, Any]:
        self.reread_bounds()
        return vars(self) | {"_rows": None, "given_bounds": None}


class GivenBounds(NamedTuple):
    """The user's own objects behind the bounds and limits, and what they held when they were read."""

    lower: Any
    upper: Any
    constraints: Mapping[str, Constraint]
    snapshot: ArraySnapshot

    @classmethod
    def of(cls, lower: Any, upper: Any, constraints: Mapping[str, Constraint]) -> GivenBounds:
        limits = [(each.lower, each.upper, each.equals) for each in constraints.values()]
        return cls(lower, upper, constraints, ArraySnapshot([lower, upper, limits]))


def _require_arguments(name: str, fun: Callable[..., Any], with_params: bool) -> None:
    try:
        signature = inspect.signature(fun, follow_wrapped=False)
    except (TypeError, ValueError):  # torch's own functions have none
        return
    try:
        signature.bind(*(None, None) if with_params else (None,))
    except TypeError:
        call = "fun(x, params), since the Problem has params" if with_params else "fun(x), with all variables in x"
        raise ModelError(f"The function {name!r} takes {signature}, but is called as {call}.") from None


@dataclass(frozen=True)
class _Function(Wrapper):
    """One of the user's functions as the engine wants it: from lists of leaves to one tensor."""

    name: str | None  # None for the residuals
    fun: Callable[..., Any] | None
    variables: Variables
    params: Params
    negate: bool
    items: list[tuple[int, ...]] = field(default_factory=list)  # the shapes in the list that it last returned, if any

    def __call__(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        if self.fun is None:
            return self._tensor(0.0)
        x = self.variables.build(variables)
        value = self.fun(x, self.params.structure.build(params)) if self.params.given else self.fun(x)
        if self.name == OBJECTIVE or not isinstance(value, list | tuple):
            return -self._tensor(value) if self.negate else self._tensor(value)
        pieces = [self._tensor(piece) for piece in _flattened(value)]
        self.items[:] = [tuple(piece.shape) for piece in pieces] if any(piece.ndim for piece in pieces) else []
        if not pieces:
            return self._tensor(np.zeros(0))
        if all(piece.ndim == 0 for piece in pieces):
            return torch.stack(pieces)
        return torch.cat([piece.reshape(-1) for piece in pieces])

    def wrapped(self) -> Iterator[Any]:
        yield self.fun
        for structure in (self.variables.structure, self.params.structure):
            replaced = {id(weight) for _, weight, _ in structure.weights()}
            yield from (Substituted(module, replaced) for module in structure.modules.values())

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Real | np.ndarray | np.bool_):
            require_unmasked(value, f"The result of {self.name or 'residuals'!r}")
            array = np.array(value)
            if array.dtype.kind in "biuf":
                dtype = torch.bool if array.dtype.kind == "b" else torch.float64
                value = torch.from_numpy(array).to(self.variables.layout.device, dtype)
        if isinstance(value, Tensor) and value.dtype != torch.bool:
            return value
        found = "a boolean" if isinstance(value, Tensor) else _kind(value)
        if self.name is None:
            raise ModelError(
                f"residuals must return a tensor of numbers, or a list or tuple of them; it returned {found}."
            )
        if self.name == OBJECTIVE:
            raise ModelError(f"The objective must return one number, as a tensor; it returned {found}.")
        if isinstance(value, Tensor):
            raise ModelError(
                f"Constraint {self.name!r} returned booleans, which have no derivative. Return the quantity and give "
                "the limit apart: Constraint(lambda x: x.sum(), upper=1) for x.sum() <= 1."
            )
        raise ModelError(
            f"Constraint {self.name!r} must return a tensor, or a list or tuple of them; it returned {_kind(value)}."
        )


def _kind(value: Any) -> str:
    return "None (is a return missing?)" if value is None else f"a {type(value).__name__}"


def _flattened(value: Sequence[Any]) -> Iterator[Any]:
    for item in value:
        if isinstance(item, list | tuple):
            yield from _flattened(item)
        else:
            yield item
