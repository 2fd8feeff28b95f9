"""Small problems with hand-derived derivatives, behind the flat protocol."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from scipy import optimize

from nlpbridge.errors import HessianUnavailableError
from nlpbridge.nlp import Bounds
from nlpbridge.solvers import Settings, Task

INF = np.inf
HS071_X = [1.0, 4.74299963, 3.82114998, 1.37940829]
HS071_FUN = 17.0140173
HS071_MULTIPLIERS = [-0.55229366, 0.16146856]
HS071_BOUND_MULTIPLIERS = [-1.08787121, 0, 0, 0]


class Dense:
    """An evaluator made of NumPy functions, which notes every call and runs `hook(name)` before it."""

    def __init__(self, n, f, df, d2f, m=0, g=None, dg=None, d2g=None, linear=False, quadratic=False):
        self.n, self.m = n, m
        self.f, self.df, self.d2f = f, df, d2f
        self.g, self.dg = g or (lambda x: []), dg or (lambda x: [])
        self.d2g = d2g or (lambda x: np.zeros((m, n, n)))
        self.linear, self.quadratic = linear, quadratic
        self.has_hessian = True
        self.calls = Counter()
        self.points = []
        self.hook = lambda name: None

    def _note(self, name):
        self.calls[name] += 1
        self.hook(name)

    def _run(self, name, function, x, out=None):
        assert x.dtype == np.float64 and x.shape == (self.n,)
        self.points.append(x.copy())
        self._note(name)
        with np.errstate(all="ignore"):
            values = np.array(function(x), dtype=float).ravel()
        if out is None:
            return values
        out[:] = values
        return out

    def _lagrangian(self, x, lagrange, obj_factor):
        if not self.has_hessian:
            raise HessianUnavailableError("It would not fit.")
        curvature = np.reshape(self.d2g(x), (self.m, self.n, self.n))
        return obj_factor * np.reshape(self.d2f(x), (self.n, self.n)) + np.tensordot(lagrange, curvature, 1)

    def objective(self, x):
        return float(self._run("objective", self.f, x)[0])

    def gradient(self, x, out=None):
        return self._run("gradient", self.df, x, out)

    def constraints(self, x, out=None):
        return self._run("constraints", self.g, x, out)

    def jacobian(self, x, out=None):
        return self._run("jacobian", self.dg, x, out)

    def hessian(self, x, lagrange, obj_factor, out=None):
        lower = np.tril_indices(self.n)
        return self._run("hessian", lambda x: self._lagrangian(x, lagrange, obj_factor)[lower], x, out)

    def hessian_vector(self, x, v, lagrange, obj_factor):
        assert v.dtype == np.float64
        return self._run("hessian_vector", lambda x: self._lagrangian(x, lagrange, obj_factor) @ v, x)

    def jacobianstructure(self):
        self._note("jacobianstructure")
        return np.nonzero(np.ones((self.m, self.n)))

    def hessianstructure(self):
        self._note("hessianstructure")
        if not self.has_hessian:
            raise HessianUnavailableError("It would not fit.")
        return np.tril_indices(self.n)

    def native(self, with_hessian):
        return nullcontext()

    def linear_rows(self):
        return np.broadcast_to(self.linear, self.m)

    def is_quadratic(self):
        self._note("is_quadratic")
        return self.quadratic


def task(evaluator, x0, lb=-INF, ub=INF, cl=-INF, cu=INF, **settings):
    """Read-only vectors, so that a solver that writes to one fails."""
    sizes = [evaluator.n] * 3 + [evaluator.m] * 2
    x0, lb, ub, cl, cu = [
        np.broadcast_to(np.array(a, float), size) for a, size in zip((x0, lb, ub, cl, cu), sizes, strict=True)
    ]
    own = {name: settings.pop(name) for name in ("callback", "on_interrupt", "maximize") if name in settings}
    return Task(evaluator, x0, Bounds(lb=lb, ub=ub, cl=cl, cu=cu), Settings(**settings), **own)


def rosenbrock(scale=1.0, **settings):
    functions = (lambda x, f=f: scale * f(x) for f in (optimize.rosen, optimize.rosen_der, optimize.rosen_hess))
    return task(Dense(2, *functions), **{"x0": [-1.2, 1]} | settings)


def bowl(**settings):
    """A convex function that is not quadratic, with its minimum of 3 at (1, -2, 0.5)."""
    centre = np.array([1, -2, 0.5])
    evaluator = Dense(
        3, lambda x: np.cosh(x - centre).sum(), lambda x: np.sinh(x - centre), lambda x: np.diag(np.cosh(x - centre))
    )
    return task(evaluator, **{"x0": [3.5, 1.5, -2]} | settings)


def nearest(target, rows=(), **settings):
    """The point nearest to `target`, under linear constraints with these rows."""
    n = len(target)
    matrix = np.array(rows, float).reshape(-1, n)
    evaluator = Dense(
        n,
        lambda x: np.square(x - target).sum(),
        lambda x: 2 * (x - target),
        lambda x: 2 * np.eye(n),
        len(matrix),
        lambda x: matrix @ x,
        lambda x: matrix,
        linear=True,
        quadratic=True,
    )
    return task(evaluator, **{"x0": np.zeros(n)} | settings)


def hs071(**settings):
    def objective_hessian(x):
        a, b, c, d = x
        return [[2 * d, d, d, 2 * a + b + c], [d, 0, 0, a], [d, 0, 0, a], [2 * a + b + c, a, a, 0]]

    def product_hessian(x):
        return [[np.delete(x, [i, j]).prod() * (i != j) for j in range(4)] for i in range(4)]

    evaluator = Dense(
        4,
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        lambda x: [x[3] * (x[0] + x[:3].sum()), x[0] * x[3], x[0] * x[3] + 1, x[0] * x[:3].sum()],
        objective_hessian,
        2,
        lambda x: [x.prod(), x @ x],
        lambda x: [[np.delete(x, i).prod() for i in range(4)], 2 * x],
        lambda x: [product_hessian(x), 2 * np.eye(4)],
    )
    return task(evaluator, **{"x0": [1, 5, 5, 1], "lb": 1, "ub": 5, "cl": [25, 40], "cu": [INF, 40]} | settings)


def separable(f, df, d2f, x0, **settings):
    """The sum of one function of each variable."""
    return task(Dense(len(x0), lambda x: f(x).sum(), df, lambda x: np.diag(d2f(x))), x0, **settings)


def warm(problem, outcome):
    return replace(problem, x0=outcome.x, multipliers=outcome.multipliers, bound_multipliers=outcome.bound_multipliers)
