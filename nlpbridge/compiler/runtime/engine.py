"""Evaluates one program. Each derivative is built when it is first asked for, and work is shared at a point.

    engine.evaluate("gradient", params, x, None)    # computes values, then local derivatives, then the gradient
    engine.evaluate("jacobian", params, x, None)    # at the same x, only assembles the Jacobian

Without stages, a callback is one native call. With them, Python runs its plan, calling PyTorch between native calls.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from nlpbridge import process
from nlpbridge.compiler.codegen.kernels import Tables
from nlpbridge.compiler.held.driver import copy
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.reporting import PassLog
from nlpbridge.compiler.lowering.program import Program
from nlpbridge.compiler.runtime.first_order import FirstOrder
from nlpbridge.compiler.runtime.forward import forward_plan
from nlpbridge.compiler.runtime.held import HeldLink, MakeDriver
from nlpbridge.compiler.runtime.placement import StageLink
from nlpbridge.compiler.runtime.second_order import SecondOrder
from nlpbridge.compiler.runtime.spmv import csr_product
from nlpbridge.compiler.runtime.workspace import NativeWorkspace, Recipe
from nlpbridge.compiler.stages.stage import ParamLeaves, Stage
from nlpbridge.errors import counted
from nlpbridge.jit.plans import CallPlan, Calls, Job, bind
from nlpbridge.jit.procedures import raise_pending
from nlpbridge.jit.trampoline import as_vector, runtime
from nlpbridge.nlp import FUNCTIONS, Mask, NativeFunctions, Structure, Vector
from nlpbridge.pytorch.torch_internals import outside_inference

logger = logging.getLogger(__name__)

OBJECTIVE, CONSTRAINTS, BOTH = 1, 2, 3  # bit flags for a stage's users: the functions that need its results
Built = TypeVar("Built")
_NOTHING = np.empty(0)


@dataclass(frozen=True, slots=True)
class Callback:
    """How to compute one output, such as the gradient."""

    size: int
    job: Job  # copies x in; if the program has no stages, it also computes the whole output
    plan: CallPlan  # computes the output from current values and local derivatives; run from Python if there are stages
    users: int  # OBJECTIVE, CONSTRAINTS or BOTH: the functions whose stages it needs
    needs_partials: bool  # whether it reads the local first derivatives
    structure: Structure | None


@dataclass(frozen=True, slots=True)
class GuardTests:
    """Where the program is true to the user's functions, for workspaces to test without Python."""

    guarded_rows: Sequence[int] = ()  # outputs that are NaN where a guard fails; the objective is number 0
    # Gives an engine whose objective is NaN where an assumption on the params fails, or None if there is none.
    compile_assumptions: Callable[[], Engine | None] = lambda: None


class Engine:
    """Threads may share an engine: `native` gives each its own buffers, and the other methods take the lock.

    `native_params` are those that native code reads. `stages` are all but the held ones, which get a driver.
    `is_reused` says that it will serve many solves, as a problem with params does.
    """

    def __init__(
        self,
        program: Program,
        stages: Sequence[tuple[Stage, int]],
        native_params: Sequence[Node],
        make_driver: MakeDriver,
        is_reused: bool = False,
    ) -> None:
        self.n, self.m = program.n, program.m
        self.lock = process.new_lock()
        self.build_seconds = 0.0
        self.conditions = GuardTests()  # to be set before any workspace is borrowed
        self.program, self.stages, self._native_params = program, [stage for stage, _ in stages], native_params
        self._values = np.zeros(program.n_slots)
        self._values[program.n_stored] = 1.0
        self._tables = [Tables(element_set, self._values, is_reused) for element_set in program.element_sets]
        # The slots that kernels and defined variables read. A stage must deliver those during the forward pass.
        read = np.zeros(program.n_slots, bool)
        read[program.forms.indices[: program.forms.indptr[len(program.levels)]]] = True
        for element_set in program.element_sets if stages else ():
            read[element_set.inputs] = True
        self._held = [
            HeldLink(program, placed, make_driver, self._values) for placed in program.stages if placed.region.is_held
        ]
        others = [placed for placed in program.stages if not placed.region.is_held]
        self._links = [
            StageLink(program, placed, stage, users, self._values, read)
            for placed, (stage, users) in zip(others, stages, strict=True)
        ]
        self._forward = forward_plan(program, self._values, self._tables, [*self._links, *self._held])
        self.is_native = not self._links and all(link.driver.is_native for link in self._held)  # it needs no Python
        self._progress = np.zeros(1, np.int64)  # work done at this point; a job sets it to 0 when x changes
        # With stages: the users whose values are current, and whether the local derivatives are.
        self._valued = self._differentiated = 0
        self._params: ParamLeaves | None = None
        self._callbacks: dict[str, Callback] = {}
        self._idle_workspaces: dict[bool, list[NativeWorkspace]] = {False: [], True: []}  # by `with_hessian`
        self._run = runtime().run_job

    def evaluate(self, name: str, params: ParamLeaves, x: Vector, out: Vector | None) -> Vector:
        callback = self._callbacks.get(name) or self.callback(name)
        if out is None:
            out = np.empty(callback.size)
        with self.lock:
            if params is not self._params:
                self._set_params(params)
            # A job refuses anything but contiguous float64 vectors of the right length, and then x is converted.
            words = callback.job.words
            if not self._run(words, x, out) and not self._run(words, as_vector(x, self.n, "x"), out):
                raise ValueError(f"out must be a writable, contiguous float64 vector of length {callback.size}.")
            if not self.is_native:
                self._finish_in_python(callback, out)
        return out

    def _finish_in_python(self, callback: Callback, out: Vector) -> None:
        try:
            if self._links:
                with outside_inference(), np.errstate(all="ignore"):
                    self._advance(callback.users, callback.needs_partials, out)
                    callback.plan.run(out)
        finally:
            raise_pending(self.forget)  # of a driver's calls back into Python

    def evaluate_weighted(
        self, name: str, params: ParamLeaves, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None
    ) -> Vector:
        """Like `evaluate`, for an output of the Lagrangian with these multipliers."""
        with self.lock:
            second = self.second_order
            second.multipliers[0] = obj_factor
            if not self._run(second.take_lagrange.words, lagrange, _NOTHING):
                second.multipliers[1:] = as_vector(lagrange, self.m, "lagrange")
            return self.evaluate(name, params, x, out)

    def hessian_vector(self, params: ParamLeaves, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        with self.lock:
            self.second_order.direction[:] = as_vector(v, self.n, "v")
            return self.evaluate_weighted("product", params, x, lagrange, obj_factor, None)

    @contextmanager
    def native(self, params: ParamLeaves, with_hessian: bool) -> Iterator[NativeFunctions | None]:
        """See `nlp.Evaluator.native`."""
        if not self.is_native:
            yield None
            return
        idle = self._idle_workspaces[with_hessian]
        try:
            workspace = idle.pop()
        except IndexError:
            with self.lock:
                workspace = self._timed(lambda: self._new_workspace(with_hessian))
        try:
            workspace.reset(params)
            yield workspace.functions
        finally:
            idle.append(workspace)

    def callback(self, name: str) -> Callback:
        with self.lock:
            if name not in self._callbacks:
                log = PassLog(logger)
                self._callbacks[name] = self._timed(getattr(self, f"_build_{name}"))
                log.done(f"{name} callback", counted, self._callbacks[name].size, "value")
            return self._callbacks[name]

    def structure(self, name: str) -> Structure:
        structure = (self._callbacks.get(name) or self.callback(name)).structure
        assert structure is not None
        return structure

    def forget(self) -> None:
        """Let go of the last point, and compute everything afresh at the next call."""
        with self.lock:
            self._progress[0] = 0
            for link in self._links:
                link.forget()

    @cached_property
    def second_order(self) -> SecondOrder:
        return self._timed(lambda: SecondOrder(self._first_order, self._tables))

    def linear_rows(self) -> Mask:
        with self.lock:
            return self._linear_rows.copy()

    def is_quadratic(self) -> bool:
        with self.lock:
            return self._is_quadratic

    @cached_property
    def _first_order(self) -> FirstOrder:
        return FirstOrder(self.program, self._tables, self._links, self._held)

    @cached_property
    def _linear_rows(self) -> Mask:
        return self._timed(lambda: ~self._first_order.nonlinear()[self.program.n_stored + 1 :])

    @cached_property
    def _is_quadratic(self) -> bool:
        return bool(self._linear_rows.all()) and self.second_order.is_constant()

    def _timed(self, build: Callable[[], Built]) -> Built:
        before, start = self.build_seconds, time.perf_counter()
        try:
            with outside_inference():
                return process.holding([process.NO_COLLECTIONS], build)
        finally:
            self.build_seconds = before + time.perf_counter() - start

    def _new_workspace(self, with_hessian: bool) -> NativeWorkspace:
        recipes = [self._recipe(self.callback(name)) for name in FUNCTIONS[: 4 + with_hessian]]
        weights = self.second_order.multipliers if with_hessian else None
        return NativeWorkspace(recipes, self._param_values, self._taking_params, weights)

    def _recipe(self, callback: Callback) -> Recipe:
        """The callback's job, followed by the guarded rows of the functions that it needs."""
        rows = [row for row in self.conditions.guarded_rows if callback.users & (CONSTRAINTS if row else OBJECTIVE)]
        own, guards = [callback.plan.native()], np.zeros(len(rows))
        if rows:
            own.append(csr_product(guards, self.program.forms[len(self.program.levels) + np.array(rows)], self._values))
        return Recipe(self._values[: self.n], callback.size, self.shared(callback.needs_partials), own, guards)

    @cached_property
    def _taking_params(self) -> Recipe | None:
        """A job whose point is the params, and which tests the assumptions on them."""
        test, params = self.conditions.compile_assumptions(), self._param_values
        if test is None:
            return Recipe(params, 0, [], [], _NOTHING)
        if not test.is_native:
            return None
        verdict, objective = np.zeros(1), test.program.forms[len(test.program.levels) :]
        own = [bind(copy, 0, len(params), params, test._param_values), test._forward.native()]
        return Recipe(params, 0, [], [*own, csr_product(verdict, objective, test._values)], verdict)

    @property
    def given(self) -> Vector:
        """The slots of the variables and the params."""
        return self._values[: self.program.first_defined]

    @property
    def _param_values(self) -> Vector:
        return self._values[self.n : self.program.first_defined]

    def shared(self, needs_partials: bool) -> list[Calls]:
        """Without stages: the calls for the values, and perhaps those for the local derivatives."""
        return [self._forward.native(), *([self._first_order.compute.native()] if needs_partials else [])]

    def _set_params(self, params: ParamLeaves) -> None:
        if self._params is not None and all(self._params[key] is leaf for key, leaf in params.items()):
            self._params = params
            return
        self._progress[0], self._params = 0, None
        for node in self._native_params:
            first = self.n + node.data
            self._values[first : first + node.size] = params[node.data, node.shape].numpy(force=True).reshape(-1)
        for link in self._links:
            link.stage.set_params(params)
        self._params = params

    def _advance(self, users: int, needs_partials: bool, out: Vector) -> None:
        """Bring the values, and perhaps the local derivatives, up to date for these users."""
        if not self._progress[0]:
            self._valued = self._differentiated = 0
            self.forget()
            self._progress[0] = 1
        stage_users = users if any(link.users != BOTH for link in self._links) else BOTH
        if stage_users & ~self._valued:
            wanted, self._valued, self._differentiated = self._valued | stage_users, 0, 0
            for link in self._links:
                link.is_wanted = bool(link.users & wanted)
            self._forward.run(out)
            self._valued = wanted
        if needs_partials and not self._differentiated:
            self._first_order.compute.run(out)
            self._differentiated = 1

    def _finish(self, size: int, plan: CallPlan, users: int, partials: bool, structure: Any = None) -> Callback:
        point = self._values[: self.n]
        if self._links:
            return Callback(size, Job(point, self._progress, size), plan, users, partials, structure)
        job = Job(point, self._progress, size, self.shared(partials), [plan.native()])
        return Callback(size, job, plan, users, partials, structure)

    def _outputs(self, rows: slice, users: int) -> Callback:
        matrix = self.program.forms[len(self.program.levels) :][rows]
        exports = [link.export for link in self._links if link.users & users]
        return self._finish(
            matrix.shape[0], CallPlan([*exports, csr_product(None, matrix, self._values)]), users, False
        )

    def _build_objective(self) -> Callback:
        return self._outputs(slice(1), OBJECTIVE)

    def _build_constraints(self) -> Callback:
        return self._outputs(slice(1, None), CONSTRAINTS)

    def _build_gradient(self) -> Callback:
        return self._finish(self.n, self._first_order.gradient(), OBJECTIVE, True)

    def _build_jacobian(self) -> Callback:
        structure, plan = self._first_order.jacobian()
        return self._finish(len(structure[0]), plan, CONSTRAINTS, True, structure)

    def _build_hessian(self) -> Callback:
        structure, plan = self.second_order.hessian()
        return self._finish(len(structure[0]), plan, BOTH, True, structure)

    def _build_product(self) -> Callback:
        return self._finish(self.n, self.second_order.product(), BOTH, True)
