"""Write a nonlinear program in PyTorch, and solve it with IPOPT or SciPy on exact sparse derivatives."""

from nlpbridge import curvature
from nlpbridge.api.layer.module import Layer
from nlpbridge.api.least_squares import LeastSquares
from nlpbridge.api.minimize import minimize
from nlpbridge.api.problem import Problem
from nlpbridge.api.result import Result
from nlpbridge.errors import ModelError, PerformanceWarning, SolverError
from nlpbridge.interpolant import Interpolant
from nlpbridge.loops import fixed_point
from nlpbridge.modeling.constraints import Constraint
from nlpbridge.solvers import Status

__version__ = "0.2.0"

__all__ = [
    "Constraint",
    "Interpolant",
    "Layer",
    "LeastSquares",
    "ModelError",
    "PerformanceWarning",
    "Problem",
    "Result",
    "SolverError",
    "Status",
    "curvature",
    "fixed_point",
    "minimize",
]
