"""A solve through IPOPT's C interface.

cyipopt boxes every Jacobian and Hessian entry; here the evaluator writes into IPOPT's own buffers, and a compiled one
does so without Python. `native_callbacks.py` and `native_ma27.py` are the other half.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_double, c_int, c_int64, c_void_p, py_object
from typing import Any

import numpy as np

from nlpbridge.errors import SolverError
from nlpbridge.jit.clock import clock_address
from nlpbridge.jit.routines import Table, c_address, c_functions
from nlpbridge.nlp import FUNCTIONS, Indices, NativeFunctions, Vector
from nlpbridge.solvers.backends.ipopt import native_callbacks as native
from nlpbridge.solvers.backends.ipopt import native_ma27
from nlpbridge.solvers.backends.ipopt import session as layout
from nlpbridge.solvers.backends.ipopt.factorisations import Factorisations
from nlpbridge.solvers.backends.ipopt.library import add_option, ma27_hook
from nlpbridge.solvers.backends.ipopt.request import Request
from nlpbridge.solvers.monitor.callbacks import Callbacks
from nlpbridge.solvers.monitor.stalls import STALL

# Creating an IPOPT object takes as long as a few iterations on a small problem. Its limits cannot be changed, nor its
# options taken back, so a problem keeps a few: for cold and for warm solves, say.
MOST_KEPT = 3
LARGEST_KEPT = 200_000  # entries; beyond that, creating one is nothing beside solving, and it holds much memory
LARGEST_LOGGED = 5_000  # variables and rows; beyond that an iteration dwarfs a call of Python
FILE_OPTIONS = ("output_file", "option_file_name")
_FUNCTIONS = native.objective, native.constraints, native.gradient, native.jacobian, native.hessian
_MA27 = native_ma27.analyse, native_ma27.factorise, native_ma27.substitute, native_ma27.set_defaults


@functools.cache
def _addresses() -> dict[Callable[..., Any], int]:
    return c_functions(native.run_ipopt, native.intermediate, *_FUNCTIONS, *_MA27)


@functools.cache
def _run_ipopt() -> Callable[..., int]:
    return PYFUNCTYPE(c_int, *[c_void_p] * 7)(_addresses()[native.run_ipopt])


@functools.cache
def _hook(library: ctypes.PyDLL) -> Table:
    ours = [_addresses()[routine] for routine in _MA27]
    return Table(layout.Hook(ma27_hook(library), *ours))


class Workspace:
    """What a problem keeps between solves. One solve at a time has it."""

    def __init__(self, library: ctypes.PyDLL, n: int, m: int) -> None:
        self.library, self.factorisations = library, Factorisations()
        log_rows = STALL - 1 if n + m <= LARGEST_LOGGED else 0
        self.log = np.empty((log_rows, layout.FIGURES + n + m))
        self.session = layout.Session(
            python=c_address(_answer),
            clock=clock_address(),
            n=n,
            m=m,
            lb=np.empty(n),
            ub=np.empty(n),
            cl=np.empty(m),
            cu=np.empty(m),
            x=np.empty(n),
            unscaled_x=np.empty(n),
            constraints=np.empty(m + 1),
            words=np.zeros(layout.WORDS, np.int64),
            numbers=np.zeros(layout.NUMBERS),
            time=np.zeros(2, np.int64),
            log=self.log.reshape(-1),
            log_rows=log_rows,
        )
        self.table = Table(self.session)
        self.ipopt_solve = c_address(library.IpoptSolve)
        self._problems: list[tuple[object, int]] = []
        self._patterns: list[Indices] = []
        weakref.finalize(self, _free_all, library, self._problems).atexit = False

    def pattern_addresses(self, patterns: list[Indices]) -> list[int]:
        """Of the same indices as C's ints. They stay valid until it is asked for others."""
        if not (self._patterns and all(map(operator.is_, patterns, self._patterns))):
            as_ints = [np.ascontiguousarray(indices, np.intc) for indices in patterns]
            addresses = [indices.ctypes.data for indices in as_ints]
            self._as_ints, self._addresses, self._patterns = as_ints, addresses, patterns
        return self._addresses

    def take_problem(self, key: object) -> int | None:
        for position, (kept_key, _) in enumerate(self._problems):
            if kept_key == key:
                return self._problems.pop(position)[1]
        return None

    def keep_problem(self, key: object, problem: int) -> None:
        self._problems.insert(0, (key, problem))
        if key is None or len(self._problems) > MOST_KEPT:
            self.library.FreeIpoptProblem(self._problems.pop(0 if key is None else -1)[1])


def _free_all(library: ctypes.PyDLL, problems: list[tuple[object, int]]) -> None:
    for _, problem in problems:
        library.FreeIpoptProblem(problem)


class Buffers(dict[tuple[int, int], Vector]):
    """NumPy views of IPOPT's memory, by address and length."""

    def __missing__(self, key: tuple[int, int]) -> Vector:
        address, length = key
        view = self[key] = np.frombuffer((c_double * length).from_address(address)) if length else np.zeros(0)
        return view


class _IpoptRun:
    """Python's side of one call of IPOPT."""

    def __init__(self, workspace: Workspace, request: Request, callbacks: Callbacks) -> None:
        self.workspace, self.request, self.callbacks = workspace, request, callbacks
        self.session, self.buffers, self.is_native = workspace.session, Buffers(), False

    def begin(self, functions: NativeFunctions | None) -> None:
        session, task = self.session, self.callbacks.monitor.task
        session.lb[:], session.ub[:] = task.bounds.lb, task.bounds.ub
        session.cl[:], session.cu[:] = task.bounds.cl, task.bounds.cu
        session.x[:] = session.unscaled_x[:] = self.request.x
        words = [0] * layout.WORDS
        words[layout.ADDRESS], words[layout.OWNER] = self.workspace.table.address, id(self)
        words[layout.KEEP_INSIDE] = self.callbacks.keep_inside
        patterns = [*self.callbacks.jacobian_structure, *self.callbacks.hessian_structure]
        words[layout.PATTERNS : layout.FACTORS] = self.workspace.pattern_addresses(patterns)
        if self.request.ours:
            words[layout.HOOK] = _hook(self.workspace.library).address
        if functions is not None:
            words[layout.RUN], words[layout.WEIGHTS] = functions.run, functions.weights
            words[layout.JOBS : layout.JOBS + len(functions.jobs)] = functions.jobs
            words[layout.MAY_LOG] = (
                task.callback is None and task.settings.max_time is None and not task.settings.verbose
            )
            if functions.factors:
                words[layout.FACTORS :] = [factors.ctypes.data for factors in functions.factors]
                session.unscaled_x[:] *= functions.factors[0]
        self.is_native, session.words[:], session.numbers[:] = functions is not None, words, 0.0

    def end(self) -> None:
        self.workspace.factorisations.release()
        self.buffers.clear()
        self._read_log()
        _forget_views(self.callbacks.monitor.error)
        if self.is_native:
            words, timings = self.session.words.tolist(), self.callbacks.monitor.timings
            for name, calls, seconds in zip(
                FUNCTIONS, words[layout.CALLS :], self.session.numbers.tolist(), strict=False
            ):
                timings[name].calls += calls
                timings[name].seconds += seconds
            if words[layout.NOT_FINITE]:
                self.callbacks.x = self.session.x.copy()
                self.callbacks.not_finite = FUNCTIONS[words[layout.NOT_FINITE] - 1]

    def _read_log(self) -> None:
        session, callbacks = self.session, self.callbacks
        count, session.words[layout.LOGGED] = session.words.item(layout.LOGGED), 0
        if not count:
            return
        rows, now, end = self.workspace.log[:count].copy(), time.time(), layout.FIGURES + session.n
        columns = rows[:, : layout.FIGURES].tolist(), rows[:, layout.FIGURES : end], rows[:, end:]
        for (iteration, when, fun, violation, dual, barrier), x, constraints in zip(*columns, strict=False):
            callbacks.move_to(x, fun, constraints, violation)
            callbacks.intermediate(int(iteration), dual, barrier, max(now - when, 0.0))

    def answer(self, code: int, a: int, b: int, c: int) -> int:
        callbacks, session = self.callbacks, self.session
        if code == layout.ITERATE:
            self._read_log()
            fun, violation, *figures = session.numbers[layout.FUN : layout.OBJ_FACTOR].tolist()
            if b:  # native code has the values
                callbacks.move_to(session.x.copy(), fun, session.constraints[:-1].copy(), violation)
            elif self.is_native:
                callbacks.move_to(session.x.copy())
            return callbacks.intermediate(a, *figures)
        if code <= layout.HESSIAN:
            if session.words[layout.HAS_MOVED]:
                session.words[layout.HAS_MOVED] = 0
                callbacks.move_to(session.x.copy())
            if code < layout.HESSIAN:
                return callbacks.fill(FUNCTIONS[code], self.buffers[a, b])
            lagrange, obj_factor = self.buffers[c, session.m].copy(), session.numbers.item(layout.OBJ_FACTOR)
            return callbacks.fill("hessian", self.buffers[a, b], lagrange, obj_factor)
        factorisations = self.workspace.factorisations
        if code == layout.GROW:
            return callbacks.monitor.guarded(factorisations.grow, a, b) or 0
        size, count = session.words[layout.MATRIX_SIZE : layout.JOBS].tolist()
        return (
            callbacks.monitor.guarded(factorisations.analyse, a, size, count, b, c, session.m, self.request.is_forced)
            or 0
        )


@CFUNCTYPE(c_int64, py_object, c_int64, c_int64, c_int64, c_int64)
def _answer(run: _IpoptRun, code: int, a: int, b: int, c: int) -> int:
    try:
        return run.answer(code, a, b, c)
    except BaseException as error:  # ctypes would print it, and return whatever is in the register
        run.callbacks.monitor.error = run.callbacks.monitor.error or error
        return 0


def run(library: ctypes.PyDLL, request: Request, callbacks: Callbacks) -> int:
    """Solve, leaving the answer in the request, and return IPOPT's status."""
    task, bounds = callbacks.monitor.task, request.bounds
    counts = callbacks.jacobian_structure[0].size, callbacks.hessian_structure[0].size
    sizes = bounds.lb.size, bounds.cl.size
    workspace = task.workspaces.pop(Workspace, None)
    if workspace is None or (workspace.session.n, workspace.session.m) != sizes:
        workspace = Workspace(library, *sizes)
    key = None
    if sum(sizes + counts) <= LARGEST_KEPT and not any(request.options.get(name) for name in FILE_OPTIONS):
        key = counts, request.options, [a.tobytes() for a in (bounds.lb, bounds.ub, bounds.cl, bounds.cu)]
    problem = workspace.take_problem(key) or _create(library, request, *counts)
    may_be_native = callbacks.has_jacobian == bool(sizes[1])
    this = _IpoptRun(workspace, request, callbacks)
    try:
        with task.evaluator.native(counts[1] > 0) if may_be_native else nullcontext() as functions:
            this.begin(functions)
            vectors = request.x, request.multipliers, request.lower_multipliers, request.upper_multipliers
            addresses = [vector.ctypes.data for vector in vectors]
            return _run_ipopt()(workspace.table.address, workspace.ipopt_solve, problem, *addresses)
    finally:
        this.end()
        workspace.keep_problem(key, problem)
        task.workspaces[Workspace] = workspace


def _create(library: ctypes.PyDLL, request: Request, jacobian_count: int, hessian_count: int) -> int:
    limits = [
        np.ascontiguousarray(a, dtype=np.float64)
        for a in (request.bounds.lb, request.bounds.ub, request.bounds.cl, request.bounds.cu)
    ]
    lb, ub, cl, cu = (a.ctypes.data if a.size else None for a in limits)
    functions = [_addresses()[routine] for routine in _FUNCTIONS]
    n, m, zero_based = request.bounds.lb.size, request.bounds.cl.size, 0
    problem = library.CreateIpoptProblem(n, lb, ub, m, cl, cu, jacobian_count, hessian_count, zero_based, *functions)
    if not problem:
        raise SolverError("IPOPT could not create the problem.")
    library.SetIntermediateCallback(problem, _addresses()[native.intermediate])
    for name, value in request.options.items():
        if not add_option(library, problem, name, value):
            library.FreeIpoptProblem(problem)
            raise SolverError(f"IPOPT refused the option {name}={value!r}.")
    return int(problem)


def _forget_views(error: BaseException | None) -> None:
    """Clear the traceback's frames that hold views of IPOPT's memory, which a debugger would read once it is freed."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if any(_is_view(value) for value in frame.f_locals.values()):
                frame.clear()
                frame.f_locals  # noqa: B018 - before Python 3.13, reading it is what refreshes the frame's snapshot
        error = error.__cause__ or error.__context__


def _is_view(value: object) -> bool:
    while isinstance(value, np.ndarray):
        value = value.base
    return isinstance(value.obj if isinstance(value, memoryview) else value, ctypes.Array)
