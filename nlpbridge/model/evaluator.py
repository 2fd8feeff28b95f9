"""The flat protocol over an engine, for one set of params."""

from __future__ import annotations

from contextlib import AbstractContextManager

from nlpbridge.compiler.runtime.engine import Engine
from nlpbridge.compiler.stages.stage import ParamLeaves
from nlpbridge.nlp import Mask, NativeFunctions, Structure, Vector


class BoundEvaluator:
    """Implements `nlp.Evaluator`."""

    def __init__(self, engine: Engine, params: ParamLeaves) -> None:
        self.engine, self._params = engine, params
        self.n, self.m = engine.n, engine.m

    def objective(self, x: Vector) -> float:
        return self.engine.evaluate("objective", self._params, x, None).item()

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector:
        return self.engine.evaluate("gradient", self._params, x, out)

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector:
        return self.engine.evaluate("constraints", self._params, x, out)

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector:
        return self.engine.evaluate("jacobian", self._params, x, out)

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector:
        return self.engine.evaluate_weighted("hessian", self._params, x, lagrange, obj_factor, out)

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        return self.engine.hessian_vector(self._params, x, v, lagrange, obj_factor)

    def jacobianstructure(self) -> Structure:
        return self.engine.structure("jacobian")

    def hessianstructure(self) -> Structure:
        return self.engine.structure("hessian")

    def linear_rows(self) -> Mask:
        return self.engine.linear_rows()

    def is_quadratic(self) -> bool:
        return self.engine.is_quadratic()

    def native(self, with_hessian: bool) -> AbstractContextManager[NativeFunctions | None]:
        return self.engine.native(self._params, with_hessian)
