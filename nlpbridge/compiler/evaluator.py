"""The flat protocol over an engine, for one set of params."""

from __future__ import annotations

from typing import Protocol

from nlpbridge.compiler.runtime.engine import Engine
from nlpbridge.compiler.stages.stage import Params
from nlpbridge.nlp import Mask, Structure, Vector


class HasEngine(Protocol):
    engine: Engine


class BoundEvaluator:
    """Implements `nlp.Evaluator`. The engine is looked up at each call, since a new capture replaces it."""

    def __init__(self, owner: HasEngine, params: Params) -> None:
        self._owner, self._params = owner, params

    @property
    def n(self) -> int:
        return self._owner.engine.n

    @property
    def m(self) -> int:
        return self._owner.engine.m

    def objective(self, x: Vector) -> float:
        return self._owner.engine.evaluate("objective", self._params, x, None).item()

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._owner.engine.evaluate("gradient", self._params, x, out)

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._owner.engine.evaluate("constraints", self._params, x, out)

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._owner.engine.evaluate("jacobian", self._params, x, out)

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector:
        return self._owner.engine.evaluate_weighted("hessian", self._params, x, lagrange, obj_factor, out)

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        return self._owner.engine.hessian_vector(self._params, x, v, lagrange, obj_factor)

    def jacobianstructure(self) -> Structure:
        return self._owner.engine.structure("jacobian")

    def hessianstructure(self) -> Structure:
        return self._owner.engine.structure("hessian")

    def linear_rows(self) -> Mask:
        return self._owner.engine.linear_rows()

    def is_quadratic(self) -> bool:
        return self._owner.engine.is_quadratic()
