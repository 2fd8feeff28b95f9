"""The flat protocol over an engine, for one set of params. It checks all that native code is given."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from nlpbridge.engines.engine import Engine
from nlpbridge.engines.stage import Params
from nlpbridge.nlp import Mask, Structure, Vector

_FLOAT = np.dtype(np.float64)


class HasEngine(Protocol):
    @property
    def engine(self) -> Engine: ...


def _vector(value: Any, length: int, name: str) -> Vector:
    if type(value) is not np.ndarray or value.dtype is not _FLOAT:
        value = value.detach().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)
        if value.dtype.kind == "c":
            raise ValueError(f"{name} must be real, not {value.dtype}.")
    vector = np.ascontiguousarray(value, _FLOAT)
    if vector.shape != (length,):
        raise ValueError(f"{name} must be a vector of length {length}, but has shape {value.shape}.")
    return vector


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

    def _evaluate(self, name: str, x: Vector, out: Vector | None) -> Vector:
        engine = self._owner.engine
        with engine.lock:
            return engine.evaluate(name, self._params, _vector(x, engine.n, "x"), out)

    def _weighted(
        self, name: str, x: Vector, lagrange: Vector, factor: float, v: Vector | None, out: Vector | None
    ) -> Vector:
        engine = self._owner.engine
        with engine.lock:
            second = engine.second_order
            second.multipliers[0] = factor
            second.multipliers[1:] = _vector(lagrange, engine.m, "lagrange")
            if v is not None:
                second.direction[:] = v
            return engine.evaluate(name, self._params, _vector(x, engine.n, "x"), out)

    def objective(self, x: Vector) -> float:
        return self._evaluate("objective", x, None).item()

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._evaluate("gradient", x, out)

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._evaluate("constraints", x, out)

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._evaluate("jacobian", x, out)

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector:
        return self._weighted("hessian", x, lagrange, obj_factor, None, out)

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        return self._weighted("product", x, lagrange, obj_factor, _vector(v, self.n, "v"), None)

    def jacobianstructure(self) -> Structure:
        return self._owner.engine.structure("jacobian")

    def hessianstructure(self) -> Structure:
        return self._owner.engine.structure("hessian")

    def linear_rows(self) -> Mask:
        return self._owner.engine.linear_rows()

    def is_quadratic(self) -> bool:
        return self._owner.engine.is_quadratic()
