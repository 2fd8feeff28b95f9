"""The engine of a held function, in the form in which a driver calls it; and who keeps such engines."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.held.driver import Driver, Inner, InnerMatrix, calling, copying
from nlpbridge.compiler.ir.held import Body, Held
from nlpbridge.compiler.runtime.engine import Engine
from nlpbridge.compiler.runtime.spmv import gather
from nlpbridge.compiler.stages.stage import ParamLeaves
from nlpbridge.jit.plans import Calls, chained
from nlpbridge.jit.procedures import Procedure, in_python, run_once
from nlpbridge.loops.held import Operation
from nlpbridge.nlp import Mask, Vector

MOST_KEPT = 32


class CompiledBody(Inner):
    """The engine's constraints are the body's result. If it has stages, each procedure is a call into Python."""

    def __init__(self, body: Body, engine: Engine, compile_body: Callable[[Body], Inner]) -> None:
        self._compile, self._beside = compile_body, dict[Hashable, Inner]()
        self.body, self._engine, self.is_native = body, engine, engine.is_native
        self.n_arguments = sum(body.sizes[: body.argument_count])
        self.x, self.out, self.weights = np.zeros(sum(body.sizes)), np.zeros(engine.m), np.zeros(engine.m)
        is_active = np.repeat([leaf.active for leaf in body.leaves], body.sizes)
        self._places = np.argsort(~is_active, kind="stable")  # in `x`, of the engine's variables and then its params
        self._point, self._param_values = np.zeros(engine.n), np.full(len(self.x) - engine.n, np.nan)
        self._params: ParamLeaves = {}
        if engine.stages:
            self.values = _in_python(self._evaluate, self.out)
        else:
            self.values = self._procedure(
                "constraints", self.out, gather(self.x, self._places, engine.given), *engine.shared(False)
            )

    def _procedure(self, name: str, out: Vector, *before: Calls) -> Procedure:
        return Procedure(chained([*before, self._engine.callback(name).plan.native()]), out)

    def _evaluate(self) -> None:
        engine = self._engine
        self._point, now = np.split(self.x[self._places], [engine.n])
        if now.tobytes() != self._param_values.tobytes() or not self._params:
            leaves, self._param_values = [leaf for leaf in self.body.leaves if not leaf.active], now
            self._params = {
                (leaf.data, leaf.shape): torch.from_numpy(now[leaf.data : leaf.data + leaf.size]).view(leaf.shape)
                for leaf in leaves
            }
        engine.forget()  # a custom Function in it may have changed
        engine.evaluate("constraints", self._params, self._point, self.out)

    @cached_property
    def jacobian(self) -> InnerMatrix:
        engine = self._engine
        rows, cols = engine.structure("jacobian")
        entries = np.zeros(len(rows))
        if engine.stages:
            compute = _in_python(lambda: engine.evaluate("jacobian", self._params, self._point, entries), entries)
        else:
            compute = self._procedure("jacobian", entries, engine.shared(True)[1])
        return InnerMatrix(rows, self._places[cols], entries, compute)

    @cached_property
    def hessian(self) -> InnerMatrix:
        engine = self._engine
        rows, cols = engine.structure("hessian")
        entries = np.zeros(len(rows))
        if engine.stages:
            compute = _in_python(
                lambda: engine.evaluate_weighted("hessian", self._params, self._point, self.weights, 0.0, entries),
                entries,
            )
        else:
            compute = self._procedure("hessian", entries, copying(self.weights, engine.second_order.multipliers[1:]))
        return InnerMatrix(self._places[rows], self._places[cols], entries, compute)

    def linear_rows(self) -> Mask:
        return self._engine.linear_rows()

    def beside(self, key: Hashable, make: Callable[[], Body]) -> Inner:
        if key not in self._beside:
            self._beside[key] = self._compile(make())
        return self._beside[key]


def _driver_of(operation: Operation) -> type[Driver]:
    from nlpbridge.compiler.held.table import DRIVERS  # slow to load, and most problems have none

    return DRIVERS[operation.name]


Compile = Callable[[Body, "Bodies"], CompiledBody]


class Bodies:
    """The held functions of one engine, at any depth. Each is compiled once, however many operations hold it."""

    def __init__(self, compile_body: Compile) -> None:
        self._compile = compile_body
        self._compiled: dict[Body, CompiledBody] = {}

    def compiled(self, body: Body) -> CompiledBody:
        if body not in self._compiled:
            self._compiled[body] = self._compile(body, self)
        return self._compiled[body]

    def driver(self, held: Held, inputs: Vector, active: Mask, results: Vector) -> Driver:
        return _driver_of(held.operation)(held.operation, self.compiled(held.body), inputs, active, results)


class Loose:
    """Runs held operations outside any engine, for captures and probes. It is a `capture.holding.Compiler`.

    The latest native bodies are kept. They hold none of the numbers that vary, so they serve each run of a function.
    """

    def __init__(self, compile_body: Compile) -> None:
        self._compile = compile_body
        self._idle: dict[Hashable, CompiledBody] = {}

    @contextmanager
    def _borrowed(self, body: Body) -> Iterator[CompiledBody]:
        inner = self._idle.pop(body.key, None) or Bodies(self._compile).compiled(body)
        yield inner
        if inner.is_native:
            self._idle[body.key] = inner
            for key in list(self._idle)[:-MOST_KEPT]:
                self._idle.pop(key, None)

    @contextmanager
    def _run(self, operation: Operation, body: Body, inputs: Tensor) -> Iterator[Driver]:
        given, results = inputs.numpy(force=True).copy(), np.zeros(operation.size)
        with self._borrowed(body) as inner:
            driver = _driver_of(operation)(operation, inner, given, np.zeros(len(given), bool), results)
            run_once(driver.values())
            yield driver

    def values(self, operation: Operation, body: Body, inputs: Tensor) -> Tensor:
        with self._run(operation, body, inputs) as driver:
            error = driver.failure()
        if error is not None:
            raise error
        return torch.tensor(driver.results, device="cpu")

    def is_doubtful(self, operation: Operation, body: Body, inputs: Tensor) -> bool:
        with self._run(operation, body, inputs) as driver:
            return driver.is_doubtful()

    def body_values(self, body: Body, points: Sequence[Tensor]) -> list[Tensor]:
        found = []
        with self._borrowed(body) as inner:
            calls = calling(inner.values)
            for point in points:
                inner.x[:] = point.numpy(force=True)
                run_once(calls)
                found.append(torch.tensor(inner.out, device="cpu"))
        return found

    def objection(self, operation: Operation, body: Body) -> str:
        return _driver_of(operation).objection(operation, body, lambda: Bodies(self._compile).compiled(body))


def _in_python(work: Callable[[], object], result: Vector) -> Procedure:
    return Procedure(in_python(work, result))
