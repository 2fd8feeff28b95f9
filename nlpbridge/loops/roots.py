"""`root`: solving equations, with the derivatives of the implicit function theorem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.jit.plans import scratch
from nlpbridge.jit.procedures import Procedure, in_python, run_once
from nlpbridge.loops import newton
from nlpbridge.loops.held import InnerFunction, Iteration, hold, unrecorded
from nlpbridge.loops.implicit import SharedContext, attach
from nlpbridge.loops.inverse import ConvergenceError
from nlpbridge.loops.jacobians import FIRST_GROUPS, Jacobian, ScaledFactors
from nlpbridge.loops.states import StateForm, pack, read_limits, require_function
from nlpbridge.pytorch.autograd_products import Linearization
from nlpbridge.pytorch.faults import is_failed_evaluation
from nlpbridge.pytorch.torch_internals import outside_inference

_FAILURES = {
    newton.NOT_FINITE: "residual is not finite at the guess. Pass a guess inside its domain.",
    newton.SINGULAR: "residual's Jacobian is singular or not finite on the way. See that the equations determine "
    "every entry, or pass another guess.",
    newton.NO_DESCENT: "no step brings it closer to a root. There may be none; or pass a better guess.",
    newton.TOO_MANY: "it has taken all of its {} iterations. There may be no root; or pass a better guess, or raise "
    "max_iter.",
}


def root(residual: Callable[..., Any], guess: Any, *args: Any, tol: float = 1e-12, max_iter: int = 50) -> Any:
    """The `z`, shaped like `guess`, with `residual(z, *args) = 0`, by a damped Newton method.

    The result is twice differentiable in `args` and in any tensor or module that `residual` closes over; `guess` gets
    no gradient. The iteration ends when no entry would move by more than `tol` times its own size, or when the
    residuals are down to their rounding. If it fails it raises `ModelError`, or makes a solver back off.
    """
    require_function(residual, "residual")
    limits = read_limits(tol, max_iter)
    state, parts = StateForm.read(guess, "root", "residual", "guess")
    point = pack(parts)
    if not len(point):
        return state.unpack(point.detach())
    return state.unpack(hold(Root(len(point), *limits), state.on_vectors(residual), [point], args))


class Root(Iteration):
    name = "root"

    def run(self, function: InnerFunction, operands: Sequence[Tensor], found: Tensor | None = None) -> Tensor:
        point = unrecorded(lambda: self._find(function, operands[0])) if found is None else found
        return attach_root(function, point) if torch.is_grad_enabled() else point

    def failure(self, status: int) -> ConvergenceError | None:
        if status == newton.CONVERGED:
            return None
        return ConvergenceError(f"root did not converge: {_FAILURES[status].format(self.max_iter)}")

    def _find(self, function: InnerFunction, guess: Tensor) -> Tensor:
        system, found, status = _AutogradEquations(function, guess), np.zeros(self.width), scratch(1)
        start, eps = guess.double().numpy(force=True), torch.finfo(system.dtype).eps
        run_once(newton.newton(system.equations(), start, found, status, self.tol, self.max_iter, eps))
        if (error := self.failure(status[0])) is not None:
            raise error
        return system.as_tensor(found)


class _AutogradEquations:
    """The user's function as Newton's method calls it. The function runs on its device, and the rest on the CPU."""

    def __init__(self, function: InnerFunction, guess: Tensor) -> None:
        self._function, self._device = function, guess.device
        # An error at the guess is the user's to see. The result also tells the precision.
        self.dtype = torch.promote_types(guess.dtype, function(guess.detach()).dtype)
        self._point, self._residuals, self._terms, self._vector = (np.zeros(len(guess)) for _ in range(4))
        self._blocks, self._jacobian = scratch(len(guess)), Jacobian()
        self._factors: ScaledFactors | None = None

    def equations(self) -> newton.RootEquations:
        evaluate = Procedure(in_python(self._evaluate, self._residuals))
        linearise = Procedure(in_python(self._linearise, self._terms))
        solve = Procedure(in_python(self._solve, self._vector))
        parts = evaluate, self._residuals, linearise, self._terms, self._blocks, solve, self._vector
        return newton.RootEquations._make((len(self._point), self._point, *parts))

    def as_tensor(self, vector: np.ndarray) -> Tensor:
        return torch.tensor(vector, dtype=self.dtype, device=self._device)

    def _evaluate(self) -> None:
        try:
            self._residuals[:] = self._function(self.as_tensor(self._point)).double().numpy(force=True)
        except Exception as error:
            if not is_failed_evaluation(error):
                raise
            self._residuals[:] = np.nan

    def _linearise(self) -> None:
        from scipy.sparse.csgraph import connected_components  # slow to load

        with outside_inference():  # which turns gradients on
            leaf = self.as_tensor(self._point).requires_grad_()
            residuals = self._function(leaf)
        if not residuals.requires_grad:
            raise ModelError(
                "root's residual has no derivative by its first argument. Compute it from that with torch functions."
            )
        matrix = self._jacobian.at(Linearization(residuals, [leaf]))
        self._factors, self._terms[:] = ScaledFactors(matrix), abs(matrix) @ np.abs(self._point)
        # The columns of a row act on each other, so each is joined to the row's first.
        firsts = np.append(matrix.indices, 0)[matrix.indptr[:-1]].repeat(np.diff(matrix.indptr))
        links = type(matrix)((np.ones(matrix.nnz), (firsts, matrix.indices)), matrix.shape)
        self._blocks[:] = connected_components(links, directed=False)[1]

    def _solve(self) -> None:
        assert self._factors is not None
        self._vector[:] = self._factors.solve(self._vector)


def attach_root(residual: InnerFunction, point: Tensor) -> Tensor:
    """The flat root `point` of `residual`, with its first and second derivatives."""
    return attach(residual, point, SharedContext("root", "residual", _RootInverse()))


class _RootInverse:
    """Products with the inverse of the residual's Jacobian at the root, from one factorisation."""

    def __init__(self) -> None:
        self._factors: ScaledFactors | None = None
        self._matrix: Tensor | None = None

    def solve(self, residual: Linearization, vector: Tensor, transposed: bool, must_be_consistent: bool) -> Tensor:
        size = len(residual.output)
        if self._factors is None:
            self._factors = ScaledFactors(Jacobian().at(residual))
            if size <= FIRST_GROUPS:  # as a tensor, it also serves a batch of backward passes
                self._matrix = torch.from_numpy(self._factors.solve(np.eye(size))).to(residual.output)
        if self._matrix is not None:
            return vector @ (self._matrix if transposed else self._matrix.T)
        return torch.from_numpy(self._factors.solve(vector.double().numpy(force=True), transposed)).to(vector)
