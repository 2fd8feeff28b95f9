"""An integration in plain PyTorch: the native integrator on the host, which calls back for the rate on its device."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.jit.plans import CallPlan, bind
from nlpbridge.jit.routines import c_address
from nlpbridge.jit.subset import Floats, floats_at
from nlpbridge.loops.inverse import ConvergenceError
from nlpbridge.loops.ode import workspace as at
from nlpbridge.loops.ode.collocation import between
from nlpbridge.loops.ode.coupling import Coupling, PatternGrew
from nlpbridge.loops.ode.equation import Equation, Operands
from nlpbridge.loops.ode.stepping import integrate
from nlpbridge.loops.ode.workspace import HEADER, NO_TAPE, Rate, Settings, Workspace, free_tape, new_workspace
from nlpbridge.nlp import Indices, Vector
from nlpbridge.pytorch import faults
from nlpbridge.pytorch.autograd_products import Linearization

VALUES, JACOBIAN = 1, 2
_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Path(NamedTuple):
    """The states at the times, and the steps that led there. An explicit method's stages are not kept."""

    states: Vector
    intervals: Indices
    positions: Vector  # where each step begins in its interval, from 0 to 1
    lengths: Vector  # in that same measure
    stages: Vector
    has_graph: bool  # whether the rate ever needed a gradient
    workspace: Workspace
    coupling: Coupling | None


def follow(equation: Equation, settings: Settings, operands: Operands, args: Sequence[Any], keeps_steps: bool) -> Path:
    """`operands.start` has the dtype in which the rate is called."""
    coupling = Coupling(equation.shape) if settings.tableau.is_implicit else None
    while True:
        try:
            return _Integration(equation, settings, operands, args, coupling).run(keeps_steps)
        except PatternGrew:
            pass


class _Integration:
    def __init__(
        self, equation: Equation, settings: Settings, operands: Operands, args: Sequence[Any], coupling: Coupling | None
    ) -> None:
        self._equation, self._settings, self._args, self._coupling = equation, settings, args, coupling
        self._like, self._operands = operands.start, operands
        self._has_graph = False
        self._raised: BaseException | None = None
        self._refusal: Exception | None = None  # the latest sign that a point was outside the rate's domain

    def run(self, keeps_steps: bool) -> Path:
        settings, n, callback = self._settings, self._settings.n, _RUN(self._run_job)
        structure = self._coupling.structure if self._coupling else (np.zeros(0, np.int64),) * 2
        rate, epsilon = Rate(c_address(callback), VALUES, JACOBIAN), torch.finfo(self._like.dtype).eps
        w = self._workspace = new_workspace(settings, rate, structure, 0, epsilon)
        given = self._operands
        operands = np.concatenate([on_host(part).ravel() for part in (given.start, given.times, given.inputs)])
        states = np.empty((settings.intervals + 1, n))
        kept = settings.tableau.is_implicit * settings.tableau.stages * n if keeps_steps else NO_TAPE
        try:
            run_natively(_integrate, w, operands, states, kept)
            if self._raised is not None:
                raise self._raised
            if w.words[at.STATUS] != at.DONE:
                raise failure(w, operands[n:]) from self._refusal
            tape = np.zeros((0, HEADER))
            if keeps_steps:
                tape = np.ctypeslib.as_array(
                    floats_at(int(w.words[at.TAPE])), (int(w.words[at.STEPS]), HEADER + kept)
                ).copy()
        finally:
            self._raised = self._refusal = None
            run_natively(free_tape, w)
        intervals, positions, lengths = tape[:, :HEADER].T.copy()
        return Path(
            states, intervals.astype(np.int64), positions, lengths, tape[:, HEADER:], self._has_graph, w, self._coupling
        )

    def _run_job(self, job: int, _: int, __: int) -> int:
        """Native code calls it, and an exception must not pass through that."""
        w = self._workspace
        try:
            s, first, last = w.point[w.n : w.n + 3].tolist()
            t, y = self._tensor(between(first, last, s)), self._tensor(w.point[: w.n])
            u = self._tensor(w.point[w.n + 3 :]) if w.has_inputs else y[:0]
            factors = np.where(w.algebraic, 1.0, last - first) if w.has_algebraic else last - first
            if job == VALUES:
                found = self._equation(t, y, u, self._args)
                self._has_graph |= found.requires_grad
                values, out = on_host(found), w.scratch[: w.n]
            else:
                assert self._coupling is not None
                with torch.enable_grad():
                    found = self._equation(t, y.requires_grad_().clone(), u.detach().clone(), self._args)
                values, out = on_host(self._coupling.entries(Linearization(found, [y]))[0]), w.jacobian
                factors = factors[w.pattern.rows] if w.has_algebraic else factors
            with np.errstate(all="ignore"):
                np.multiply(values, factors, out=out)
        except BaseException as error:
            if isinstance(error, Exception) and faults.is_failed_evaluation(error):
                self._refusal = error
            else:
                self._raised, w.words[at.IS_INTERRUPTED] = error, 1
            return 1
        return 0

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values)).to(self._like)


def on_host(tensor: Tensor) -> Vector:
    return np.asarray(
        tensor.numpy(force=True) if tensor.dtype is not torch.bfloat16 else tensor.float().numpy(force=True), np.float64
    )


def run_natively(routine: Any, *arguments: Any) -> None:
    """Unlike `jit.direct`, it may be entered again from a callback, as by an `odeint` inside a rate."""
    CallPlan([bind(routine, 0, 1, *arguments)]).run(np.zeros(0))


def _integrate(w: Workspace, operands: Floats, states: Floats, kept: int) -> None:
    w.words[at.STATUS] = integrate(w, operands, states, kept)


def failure(w: Workspace, times: Vector) -> ConvergenceError:
    interval = min(int(w.numbers[at.FAILED_AT]), w.intervals - 1)
    time = between(times[interval], times[interval + 1], w.numbers[at.FAILED_AT] - interval)
    too_many = (
        "the rate may switch back and forth there, or an entry may be mere rounding noise, which needs an atol"
        if w.tableau.is_implicit
        else 'the equation may be stiff, which method="radau" is for, or the rate may switch back and forth there'
    )
    cause = {
        at.NOT_FINITE: "the state, a time or the rate is NaN or infinite, or the rate refuses the state",
        at.STEP_VANISHED: "its steps shrank to nothing. The solution blows up there, or leaves the rate's domain",
        at.TOO_MANY_STEPS: f"it would take over a million steps to reach the next time: {too_many}",
        at.INCONSISTENT: "the algebraic equations could not be solved. Start their entries nearer to a solution, and "
        "see that they determine those entries (index 1)",
        at.OUT_OF_MEMORY: "its steps, which derivatives need, do not fit into memory. Raise rtol",
    }[int(w.words[at.STATUS])]
    return ConvergenceError(f"odeint stopped at t = {time:.9g}: {cause}.")
