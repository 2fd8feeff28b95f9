"""An integration in plain PyTorch: the native integrator on the host, which calls back for the rate on its device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.jit.procedures import Procedure, in_python, run_once
from nlpbridge.jit.subset import floats_at
from nlpbridge.loops.ode.coupling import Coupling, PatternGrew
from nlpbridge.loops.ode.equation import Operands, between
from nlpbridge.loops.ode.failures import failure, jump_time
from nlpbridge.loops.ode.integrator import workspace as at
from nlpbridge.loops.ode.integrator.stepping import integrate
from nlpbridge.loops.ode.integrator.workspace import (
    HEADER,
    OdeSettings,
    Rate,
    free_tape,
    new_marks,
    new_watch,
    new_workspace,
    one_call,
)
from nlpbridge.loops.ode.marking import Marking
from nlpbridge.loops.ode.nudging import Nudging
from nlpbridge.nlp import Indices, Vector
from nlpbridge.pytorch.autograd_products import Linearization
from nlpbridge.pytorch.faults import is_failed_evaluation
from nlpbridge.pytorch.torch_internals import outside_inference

RateFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of a time, a flat state and flat inputs


class Path(NamedTuple):
    """The states at the times and, if they need a graph, the steps that led there. Explicit stages are not kept."""

    states: Vector
    needs_graph: bool
    intervals: Indices
    positions: Vector  # where each step begins in its interval, from 0 to 1
    lengths: Vector  # in that same measure
    stages: Vector
    accuracy: at.Accuracy
    coupling: Coupling
    jump_time: float | None  # of a jump that moves
    closed: list[Tensor]  # if there is one, what the rate closes over that needs a gradient


def follow(rate: RateFunction, settings: OdeSettings, operands: Operands, is_recording: bool) -> Path:
    """The rate is called in the dtype of the start. `is_recording` tells whether the caller has gradients on."""
    coupling = Coupling(settings.n)
    while True:
        try:
            with torch.set_grad_enabled(is_recording):
                return _PlainIntegration(rate, settings, operands, coupling).run()
        except PatternGrew:
            pass


class _PlainIntegration:
    def __init__(self, rate: RateFunction, settings: OdeSettings, operands: Operands, coupling: Coupling) -> None:
        self._rate, self._settings, self._operands, self._coupling = rate, settings, operands, coupling
        self._is_recording = torch.is_grad_enabled()
        self._needs_graph = self._is_recording and any(part.requires_grad for part in operands)
        self._refusal: Exception | None = None  # the latest sign that a point was outside the rate's domain
        self._point, self._out = np.zeros(settings.n + 3 + settings.input_size), np.zeros(settings.n)
        self._entries, self._algebraic = np.zeros(len(coupling.structure[0])), settings.algebraic
        self._nudge = np.zeros(0)
        self._marks = np.zeros(at.MARKS)
        self._closed: dict[int, Tensor] = {}

    def run(self) -> Path:
        settings, n = self._settings, self._settings.n
        procedures: list[Any] = [
            Procedure(in_python(self._evaluate, self._out)),
            Procedure(in_python(self._differentiate, self._entries)),
        ]
        rate = Rate._make([*procedures, self._point, self._out, self._entries])
        watch = self._new_watch(rate)
        self._nudge = watch.nudge
        epsilon = torch.finfo(self._operands.start.dtype).eps
        w = new_workspace(
            settings, rate, self._coupling.structure, epsilon, 0, watch, self._new_marks(bool(watch.is_on))
        )
        operands = np.concatenate([on_host(part).ravel() for part in self._operands])
        states, kept = np.empty((settings.intervals + 1, n)), w.stage_matrix.size
        try:
            run_once(one_call(integrate, w, operands, states, kept, self._is_recording))
            if (error := failure(w, operands)) is not None:
                raise error from self._refusal
            tape = np.zeros((0, HEADER))
            if self._needs_graph:
                shape = int(w.words[at.STEPS]), HEADER + kept
                tape = np.ctypeslib.as_array(floats_at(int(w.words[at.TAPE])), shape).copy()
        finally:
            self._refusal = None
            run_once(one_call(free_tape, w))
        intervals, positions, lengths = tape[:, :HEADER].T.copy()
        steps = intervals.astype(np.int64), positions, lengths, tape[:, HEADER:]
        jump = jump_time(w, operands), list(self._closed.values())
        return Path(states, self._needs_graph, *steps, w.accuracy, self._coupling, *jump)

    def _new_watch(self, rate: Rate) -> at.JumpWatch:
        if not self._may_be_differentiated():
            return new_watch(self._settings.n, rate, None, 0, 0.0)
        start, times, inputs = (part.detach() for part in self._operands)
        arguments, epsilon = (times[0].to(start), start.clone(), inputs[0].to(start)), torch.finfo(start.dtype).eps
        # The integration meets any real fault again.
        with suppress(Exception), Nudging(0.0, 0.0, {}) as mode:
            arguments[1].requires_grad_()
            self._rate(*arguments)
        varies = np.concatenate([np.full(part.numel(), part.requires_grad) for part in self._operands])
        sampling = Procedure(in_python(self._sample, self._out))
        return new_watch(self._settings.n, rate, varies, sampling, max(epsilon, mode.epsilon))

    def _new_marks(self, is_watched: bool) -> at.RateMarks:
        start, times, inputs = (part.detach() for part in self._operands)
        moving, *of_time = self._marking(times[0].to(start), start, inputs[0].to(start)).decisions
        compute = Procedure(in_python(self._mark, self._marks))
        return new_marks(self._settings.n, compute, self._marks, is_watched and bool(moving), any(of_time))

    def _marking(self, t: Tensor, y: Tensor, u: Tensor) -> Marking:
        _, times, inputs = (at.VARIES * part.requires_grad for part in self._operands)
        mode = Marking([(t, at.ON_TIME | times), (y, at.ON_STATE), (u, inputs)])
        with suppress(Exception), mode:  # the integration meets any real fault again
            self._rate(t, y, u)
        return mode

    def _mark(self) -> None:
        self._marks[:] = self._marking(*self._arguments()).marks()

    def _may_be_differentiated(self) -> bool:
        if self._needs_graph or not self._is_recording:
            return self._needs_graph
        start, times, inputs = self._operands
        try:
            with Nudging(0.0, 0.0, self._closed) as mode:
                rates = self._rate(times[0].to(start), start, inputs[0].to(start))
        except Exception:  # the integration meets it again
            return True
        return rates.requires_grad or mode.reads_numbers or bool(self._closed)

    def _arguments(self) -> tuple[Tensor, Tensor, Tensor]:
        n, like = self._settings.n, self._operands.start
        s, first, last = self._point[n : n + 3].tolist()
        parts = np.array(between(first, last, s)), self._point[:n].copy(), self._point[n + 3 :].copy()
        t, y, u = (torch.from_numpy(part).to(like.device, like.dtype) for part in parts)
        return t, y, u

    def _factors(self) -> Vector:
        first, last = self._point[self._settings.n + 1 : self._settings.n + 3].tolist()
        return np.where(self._algebraic, 1.0, last - first)

    def _evaluate(self) -> None:
        try:
            rates = self._rate(*self._arguments())
        except Exception as error:
            if not is_failed_evaluation(error):
                raise
            self._refusal, self._out[:] = error, np.nan
            return
        self._needs_graph |= self._is_recording and rates.requires_grad
        with np.errstate(all="ignore"):
            np.multiply(on_host(rates), self._factors(), out=self._out)

    def _sample(self) -> None:
        """The search for jumps looks beside the path, where the rate may raise anything."""
        arguments, (share, scale, factor) = self._arguments(), self._nudge.tolist()
        try:
            with Nudging(factor * share, factor * scale, self._closed) if factor else nullcontext():
                rates = self._rate(*arguments)
        except Exception:
            self._out[:] = np.nan
            return
        with np.errstate(all="ignore"):
            np.multiply(on_host(rates), self._factors(), out=self._out)

    def _differentiate(self) -> None:
        # An explicit method asks only for the sake of derivatives. Without those, its rate need not have any.
        if not (self._settings.tableau.is_implicit or self._needs_graph) or not np.isfinite(self._out).all():
            self._entries[:] = np.nan
            return
        with outside_inference():  # which turns gradients on
            t, y, u = self._arguments()
            found = self._coupling.entries(Linearization(self._rate(t, y.requires_grad_(), u), [y]))
        with np.errstate(all="ignore"):
            np.multiply(on_host(found[0]), self._factors()[self._coupling.structure[0]], out=self._entries)


def on_host(tensor: Tensor) -> Vector:
    return (tensor if tensor.dtype is torch.float64 else tensor.cpu().double()).numpy(force=True)
