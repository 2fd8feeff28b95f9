"""Problem: the user's description, its flat view, and the way to solve it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.flat_view import CONSTRAINTS, GRADIENT, HESSIAN, JACOBIAN, OBJECTIVE, FlatView
from nlpbridge.api.instance import Instance
from nlpbridge.api.result import Result, State
from nlpbridge.api.scipy_view import ScipyView
from nlpbridge.diagnostics import plots
from nlpbridge.diagnostics.findings import Report
from nlpbridge.diagnostics.inspection import bytes_by_line
from nlpbridge.diagnostics.memory import MemoryReport
from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from nlpbridge.errors import ModelError, counted
from nlpbridge.model.model import Model
from nlpbridge.modeling.coercion import as_array
from nlpbridge.modeling.constraints import Constraint, Rows
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.pytree import entries
from nlpbridge.nlp import Evaluator, Structure, Vector, hessian_matrix, jacobian_matrix
from nlpbridge.pytorch.torch_internals import never_compiled, outside_inference
from nlpbridge.solvers import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Problem:
    """A nonlinear program written in PyTorch.

    Args:
        objective: A function that returns one number as a tensor; None for a feasibility problem.
        x0: The start: a tensor, array, list or number, an `nn.Module`, or a dict of those. Functions receive
            the same structure in float64. A module arrives callable, its trainable parameters being the variables.
        lower: Lower bounds: a number, anything that broadcasts to each variable, or a dict by name, such as
            "net.head.weight". Missing or None means unbounded.
        upper: Upper bounds, likewise.
        constraints: One Constraint, a list (named "0", "1", ...), or a dict by name.
        params: A dict of tensors or modules that may change between solves without recompiling. When it is
            given, every function is called as `fun(x, params)`.
        maximize: Maximise the objective. The flat view and the multipliers then use its negative.
        engine: "auto" compiles what it can and warns about the rest; "compiled" raises instead; "eager" uses
            autograd only.
        scale: The variables' typical magnitudes, in the forms of `lower`. Whatever is left out is inferred.
        objective_scale: The objective's typical magnitude, likewise.

    Attributes:
        last_result: The Result of the latest solve, even one that an exception or Ctrl-C ended; None before any.

    A Problem is also a problem object for cyipopt, on flat NumPy vectors.
    """

    @never_compiled
    def __init__(
        self,
        objective: Callable[..., Any] | None,
        x0: Any,
        *,
        lower: Any = None,
        upper: Any = None,
        constraints: Constraint | Sequence[Constraint] | Mapping[str, Constraint] | None = None,
        params: Mapping[str, Any] | None = None,
        maximize: bool = False,
        engine: str = "auto",
        scale: Any = None,
        objective_scale: float | None = None,
    ) -> None:
        definition = Definition(
            objective, x0, lower, upper, constraints, params, engine, scale, objective_scale, maximize=maximize
        )
        self._define(definition, params)

    def _define(self, definition: Definition, params: Mapping[str, Any] | None) -> None:
        self._adopt(Instance(definition, dict(entries(params or {}))))
        capture = self._model.capture  # captures now, so that a faulty function or limit is reported here
        definition.rows(capture)
        definition.require_variables_used(capture, self._instance.read_params)

    def _adopt(self, instance: Instance) -> None:
        self._instance, self._definition = instance, instance.definition
        self._flat = FlatView(instance)
        self.last_result: Result | None = None

    def _drop_notes(self) -> None:
        self._flat.forget()
        self._model.drop_notes()

    @property
    def _model(self) -> Model:
        return self._instance.model

    @property
    def _evaluator(self) -> Evaluator:
        return self._flat.evaluator()

    @property
    def _rows(self) -> Rows:
        return self._definition.rows(self._flat.capture())

    @never_compiled
    def solve(
        self,
        solver: str | None = None,
        *,
        x0: Any = None,
        params: Mapping[str, Any] | None = None,
        lower: Any = None,
        upper: Any = None,
        limits: Mapping[str, tuple[Any, Any]] | None = None,
        warm_start: Result | Mapping[str, Any] | None = None,
        hessian: str = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        max_time: float | None = None,
        callback: Callable[[State], object] | None = None,
        verbose: bool = False,
        options: Mapping[str, Any] | None = None,
        recheck: bool = True,
    ) -> Result:
        """Solve the problem. A solve that does not converge returns `success=False`; it does not raise.

        The point, params, bounds and limits that are given hold for this solve only. docs/api.md, under "Solving",
        describes each argument.
        """
        arguments = SolveArguments(
            solver=solver,
            x0=x0,
            params=params,
            lower=lower,
            upper=upper,
            limits=limits,
            warm_start=warm_start,
            recheck=recheck,
            callback=callback,
            settings=Settings(
                hessian=hessian, tol=tol, max_iter=max_iter, max_time=max_time, verbose=verbose, options=options
            ),
        )
        try:
            return self._instance.solve(arguments, partial(setattr, self, "last_result"))
        finally:
            self._flat.forget()

    @never_compiled
    def solve_many(
        self, cases: Iterable[Mapping[str, Any]], *, executor: Executor | None = None, **shared: Any
    ) -> list[Result]:
        """Solve once for each case, and return the results in order.

        A case that raises loses no other: its result has `success=False`, and the exception as `raw`.

        Args:
            cases: Dicts of `solve`'s arguments.
            executor: Any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`. Each worker
                compiles the problem once. None solves here, one case after another.
            shared: `solve`'s arguments for every case; a case's own win. `verbose=True` counts the finished cases.
        """
        from nlpbridge.api.many.driver import solve_many

        return solve_many(self._instance, cases, executor, shared)

    @never_compiled
    def with_params(self, params: Mapping[str, Any]) -> Problem:
        """A problem with other values for some or all of the params, sharing all that is compiled."""
        other = object.__new__(type(self))
        other._adopt(self._instance.with_params(params))
        self._model.variant(other._instance.read_params())  # so that wrong params are reported here
        return other

    @never_compiled
    def refresh(self) -> None:
        """Notice now all that has changed in Python, even what the flat callbacks would not; `solve` does so itself."""
        self._instance.refresh()
        self._flat.forget()

    @property
    def engines(self) -> dict[str, str]:
        """For the objective and each constraint, "compiled" or "eager"."""
        return self._model.capture.engines

    # The flat view.

    @property
    def n(self) -> int:
        """The number of variables."""
        return self._definition.variables.layout.size

    @property
    def m(self) -> int:
        """The number of constraint rows."""
        return self._rows.layout.size

    @property
    def x0(self) -> Vector:
        """The flat start."""
        return self._definition.variables.start.copy()

    @property
    def lb(self) -> Vector:
        """The flat lower bounds; -inf where there is none."""
        self._definition.reread_bounds()
        return self._definition.lb.copy()

    @property
    def ub(self) -> Vector:
        """The flat upper bounds; inf where there is none."""
        self._definition.reread_bounds()
        return self._definition.ub.copy()

    @property
    def cl(self) -> Vector:
        """The lower limit of each constraint row."""
        self._definition.reread_bounds()
        return self._rows.cl.copy()

    @property
    def cu(self) -> Vector:
        """The upper limit of each constraint row."""
        self._definition.reread_bounds()
        return self._rows.cu.copy()

    def pack(self, structured: Any) -> Vector:
        """The flat vector for values that are structured like `x0` or `Result.x`."""
        return self._definition.variables.pack(structured, "structured")

    def unpack(self, flat: ArrayLike) -> Any:
        """A flat vector as fresh tensors, structured like `Result.x`."""
        vector = as_array(flat, "flat")
        if vector.shape != (self.n,):
            raise ModelError(f"flat has shape {vector.shape}, but the problem has {self.n} variables.")
        with outside_inference():
            return self._definition.variables.layout.unpack(vector)

    def objective(self, x: Vector) -> float:
        """The objective that is minimised."""
        return self._flat.evaluator(OBJECTIVE, x).objective(x)

    def gradient(self, x: Vector) -> Vector:
        """The objective's gradient."""
        return self._flat.evaluator(GRADIENT, x).gradient(x)

    def constraints(self, x: Vector) -> Vector:
        """The constraint rows."""
        return self._flat.evaluator(CONSTRAINTS, x).constraints(x)

    def jacobian(self, x: Vector) -> Vector:
        """The constraint Jacobian's entries, in the order of `jacobianstructure()`."""
        return self._flat.evaluator(JACOBIAN, x).jacobian(x)

    def jacobianstructure(self) -> Structure:
        """The rows and columns of the Jacobian's entries, which hold at every point."""
        rows, columns = self._evaluator.jacobianstructure()
        return rows.copy(), columns.copy()

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        """The entries of `obj_factor * ∇²f + Σ lagrange[i] * ∇²g[i]`, in the order of `hessianstructure()`."""
        return self._flat.evaluator(HESSIAN, x).hessian(x, lagrange, _factor(obj_factor))

    def hessianstructure(self) -> Structure:
        """The rows and columns of the entries in the Hessian's lower triangle, without duplicates."""
        rows, columns = self._evaluator.hessianstructure()
        return rows.copy(), columns.copy()

    def jacobian_matrix(self, x: Vector) -> scipy.sparse.csr_array:
        """The constraint Jacobian, as a sparse array."""
        return jacobian_matrix(self._flat.evaluator(JACOBIAN, x), x)

    def hessian_matrix(
        self, x: Vector, lagrange: Vector | None = None, obj_factor: float = 1.0
    ) -> scipy.sparse.csr_array:
        """The Lagrangian Hessian, as a full symmetric sparse array. Without `lagrange` it is the objective's."""
        evaluator = self._flat.evaluator(HESSIAN, x)
        return hessian_matrix(
            evaluator, x, np.zeros(evaluator.m) if lagrange is None else lagrange, _factor(obj_factor)
        )

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector | None = None, obj_factor: float = 1.0) -> Vector:
        """The Lagrangian Hessian times `v`, without forming the matrix."""
        evaluator = self._flat.evaluator(HESSIAN, v)
        return evaluator.hessian_vector(
            x, v, np.zeros(evaluator.m) if lagrange is None else lagrange, _factor(obj_factor)
        )

    def to_scipy(self, method: str) -> dict[str, Any]:
        """Keyword arguments for `scipy.optimize.minimize`, with the derivatives that `method` can use."""
        return ScipyView(self._instance, self._flat, method).keywords()

    # Diagnosis.

    def check(self, x: Any = None) -> Report:
        """Look for what would trouble a solver, and return a printable report with `.ok` and `.findings`.

        It tests for NaN and infinity, derivatives that differ from finite differences, unused variables, constant
        or duplicate constraints, too many equalities, bad scaling and non-smooth operations. `x` is flat, or
        structured like `x0`; left out, it is the start, moved inside the bounds.
        """
        from nlpbridge.diagnostics.check import check

        definition = self._definition
        if x is None:
            point = definition.inner_start()
        else:
            is_flat = isinstance(x, np.ndarray) and x.shape == (self.n,)
            point = definition.variables.pack(self.unpack(x) if is_flat else x, "x", base=definition.inner_start())
            definition.variables.require_finite(point, "x")
        self.refresh()
        capture, variables = self._model.capture, definition.variables.layout
        params, rows, bounds = self._instance.read_params(), self._rows.layout, definition.bounds(capture)
        return check(
            ProblemAtPoint(
                capture=capture,
                params=params,
                x=point,
                variables=variables,
                rows=rows,
                bounds=bounds,
                scales=definition.scales(capture),
                is_fit=definition.fit is not None,
            )
        )

    def spy(self) -> Figure:
        """A matplotlib figure of the Jacobian's and the Hessian's patterns, labelled by name."""
        return plots.spy(self._evaluator, self._definition.variables.layout, self._rows.layout)

    def memory_report(self) -> MemoryReport:
        """A printable report of the bytes held for derivatives, by source line, largest first."""
        return MemoryReport(bytes_by_line(self._model.capture))

    def __repr__(self) -> str:
        definition = self._definition
        parts = [f"{counted(self.n, 'variable')}: {definition.variables.layout.summary()}"]
        if self._rows.layout.blocks:
            parts.append(f"{counted(self.m, 'constraint row')}: {self._rows.layout.summary()}")
        if definition.params.given:
            parts.append(f"params: {', '.join(map(str, definition.params.keys))}")
        if definition.maximize:
            parts.append("maximize")
        return f"<{type(self).__name__} with {'; '.join(parts)}>"

    def __getstate__(self) -> Instance:
        return self._instance

    def __setstate__(self, instance: Instance) -> None:
        self._adopt(instance)


def _factor(obj_factor: Any) -> float:
    try:
        return float(obj_factor)
    except (TypeError, ValueError):
        raise ValueError(f"obj_factor must be a number, not {obj_factor!r}.") from None
