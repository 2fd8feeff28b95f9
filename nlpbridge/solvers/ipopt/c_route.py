"""IPOPT's C interface, in the library that cyipopt has loaded.

cyipopt boxes every Jacobian and Hessian entry; here the evaluator writes into IPOPT's own buffers.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import traceback
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_double, c_int, c_void_p, py_object
from typing import Any

import numpy as np

from nlpbridge.errors import SolverError
from nlpbridge.nlp import Structure, Vector
from nlpbridge.solvers.ipopt.callbacks import Callbacks
from nlpbridge.solvers.ipopt.request import Request

# IPOPT's Bool is an int before 3.14 and a bool since. Reading it as a bool and writing it as an int suits both.
READ_BOOL, WRITE_BOOL = c_bool, c_int
POINT = (c_int, c_void_p, READ_BOOL)  # n, x, new_x
TRIPLETS = (c_int, c_void_p, c_void_p, c_void_p)  # count, rows, columns, values

# Creating an IPOPT problem takes as long as a few iterations on a small one, so small ones are kept for the next solve.
MOST_KEPT = 4
LARGEST_KEPT = 20_000
FILE_OPTIONS = ("output_file", "option_file_name")
_kept: list[tuple[object, int]] = []
_kept_lock = threading.Lock()


class Buffers(dict[tuple[int, int], Vector]):
    """NumPy views of IPOPT's memory, by address and length, beside the callbacks that fill them."""

    def __init__(self, callbacks: Callbacks) -> None:
        self.callbacks = callbacks

    def __missing__(self, key: tuple[int, int]) -> Vector:
        address, length = key
        view = self[key] = np.frombuffer((c_double * length).from_address(address)) if length else np.zeros(0)
        return view


@CFUNCTYPE(WRITE_BOOL, *POINT, c_void_p, py_object)
def _objective(n: int, x: int, new_x: bool, value: int, buffers: Buffers) -> bool:
    if new_x:
        buffers.callbacks.move_to(buffers[x, n])
    return buffers.callbacks.fill("objective", buffers[value, 1])


@CFUNCTYPE(WRITE_BOOL, *POINT, c_void_p, py_object)
def _gradient(n: int, x: int, new_x: bool, values: int, buffers: Buffers) -> bool:
    if new_x:
        buffers.callbacks.move_to(buffers[x, n])
    return buffers.callbacks.fill("gradient", buffers[values, n])


@CFUNCTYPE(WRITE_BOOL, *POINT, c_int, c_void_p, py_object)
def _constraints(n: int, x: int, new_x: bool, m: int, values: int, buffers: Buffers) -> bool:
    if new_x:
        buffers.callbacks.move_to(buffers[x, n])
    return not m or buffers.callbacks.fill("constraints", buffers[values, m])


@CFUNCTYPE(WRITE_BOOL, *POINT, c_int, *TRIPLETS, py_object)
def _jacobian(
    n: int, x: int, new_x: bool, m: int, count: int, rows: int, columns: int, values: int | None, buffers: Buffers
) -> bool:
    if new_x:
        buffers.callbacks.move_to(buffers[x, n])
    if not count:
        return True
    if values is None:
        return _write_structure(buffers.callbacks.jacobian_structure, rows, columns)
    return buffers.callbacks.fill("jacobian", buffers[values, count])


@CFUNCTYPE(WRITE_BOOL, *POINT, c_double, c_int, c_void_p, READ_BOOL, *TRIPLETS, py_object)
def _hessian(
    n: int,
    x: int,
    new_x: bool,
    obj_factor: float,
    m: int,
    lagrange: int,
    new_lagrange: bool,
    count: int,
    rows: int,
    columns: int,
    values: int | None,
    buffers: Buffers,
) -> bool:
    if new_x:
        buffers.callbacks.move_to(buffers[x, n])
    if not count:
        return True
    if values is None:
        return _write_structure(buffers.callbacks.hessian_structure, rows, columns)
    return buffers.callbacks.fill("hessian", buffers[values, count], buffers[lagrange, m].copy(), obj_factor)


@CFUNCTYPE(WRITE_BOOL, c_int, c_int, *[c_double] * 8, c_int, py_object)
def _intermediate(
    mode: int, iteration: int, fun: float, primal: float, dual: float, barrier: float, *rest: Any
) -> bool:
    buffers: Buffers = rest[-1]
    return buffers.callbacks.intermediate(iteration, dual, barrier)


def _write_structure(structure: Structure, rows: int, columns: int) -> bool:
    for indices, address in zip(structure, (rows, columns), strict=True):
        np.frombuffer((c_int * indices.size).from_address(address), dtype=np.intc)[:] = indices
    return True


@functools.cache
def load() -> ctypes.PyDLL | None:
    """IPOPT's functions, found through cyipopt's extension module; None where the platform hides them."""
    import cyipopt

    signatures: dict[str, tuple[Any, list[Any]]] = {
        "CreateIpoptProblem": (c_void_p, [c_int, c_void_p, c_void_p] * 2 + [c_int] * 3 + [c_void_p] * 5),
        "FreeIpoptProblem": (None, [c_void_p]),
        "AddIpoptStrOption": (READ_BOOL, [c_void_p, c_char_p, c_char_p]),
        "AddIpoptNumOption": (READ_BOOL, [c_void_p, c_char_p, c_double]),
        "AddIpoptIntOption": (READ_BOOL, [c_void_p, c_char_p, c_int]),
        "SetIntermediateCallback": (READ_BOOL, [c_void_p, c_void_p]),
        "IpoptSolve": (c_int, [c_void_p] * 7 + [py_object]),
    }
    try:
        # PyDLL keeps the GIL, as cyipopt does: MUMPS is not thread-safe, and older IPOPTs do not lock it.
        library = ctypes.PyDLL(sys.modules[cyipopt.Problem.__module__].__file__)
        for name, (result, arguments) in signatures.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError, KeyError):
        return None
    return library


def run(library: ctypes.PyDLL, request: Request, callbacks: Callbacks) -> int:
    """Solve, leaving the answer in the request, and return IPOPT's status."""
    counts = callbacks.jacobian_structure[0].size, callbacks.hessian_structure[0].size
    is_small = request.bounds.lb.size + request.bounds.cl.size + sum(counts) <= LARGEST_KEPT
    key = None
    if is_small and not any(request.options.get(name) for name in FILE_OPTIONS):
        # Limits cannot be changed after creation, nor options taken back.
        key = (
            counts,
            request.options,
            [a.tobytes() for a in (request.bounds.lb, request.bounds.ub, request.bounds.cl, request.bounds.cu)],
        )
    problem = _take(key) or _create(library, request, *counts)
    duals = request.multipliers, request.lower_multipliers, request.upper_multipliers
    buffers = Buffers(callbacks)
    try:
        addresses = [vector.ctypes.data for vector in duals]
        return int(library.IpoptSolve(problem, request.x.ctypes.data, None, None, *addresses, buffers))
    finally:
        buffers.clear()
        _forget_views(callbacks.error)
        _release(library, key, problem)


def _create(library: ctypes.PyDLL, request: Request, jacobian_count: int, hessian_count: int) -> int:
    limits = [
        np.ascontiguousarray(a, dtype=np.float64)
        for a in (request.bounds.lb, request.bounds.ub, request.bounds.cl, request.bounds.cu)
    ]
    lb, ub, cl, cu = (a.ctypes.data if a.size else None for a in limits)
    functions = _objective, _constraints, _gradient, _jacobian, _hessian
    n, m, zero_based = request.bounds.lb.size, request.bounds.cl.size, 0
    problem = library.CreateIpoptProblem(n, lb, ub, m, cl, cu, jacobian_count, hessian_count, zero_based, *functions)
    if not problem:
        raise SolverError("IPOPT could not create the problem.")
    library.SetIntermediateCallback(problem, _intermediate)
    for name, value in request.options.items():
        if isinstance(value, str):
            accepted = library.AddIpoptStrOption(problem, name.encode(), value.encode())
        elif isinstance(value, int):
            accepted = library.AddIpoptIntOption(problem, name.encode(), value)
        else:
            accepted = library.AddIpoptNumOption(problem, name.encode(), value)
        if not accepted:
            library.FreeIpoptProblem(problem)
            raise SolverError(f"IPOPT refused the option {name}={value!r}.")
    return int(problem)


def _take(key: object) -> int | None:
    """A kept problem, which no other solve can take until it is released."""
    with _kept_lock:
        for position, (kept_key, _) in enumerate(_kept):
            if kept_key == key:
                return _kept.pop(position)[1]
    return None


def _release(library: ctypes.PyDLL, key: object, problem: int) -> None:
    if key is not None:
        with _kept_lock:
            _kept.insert(0, (key, problem))
            if len(_kept) <= MOST_KEPT:
                return
            _, problem = _kept.pop()
    library.FreeIpoptProblem(problem)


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
