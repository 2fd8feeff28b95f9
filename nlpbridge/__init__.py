"""Write a nonlinear program in PyTorch, and solve it with IPOPT or SciPy on exact sparse derivatives."""

from nlpbridge import curvature
from nlpbridge.constraints import Constraint
from nlpbridge.errors import ModelError, PerformanceWarning, SolverError
from nlpbridge.loops import fixed_point
from nlpbridge.problem import Problem
from nlpbridge.result import Result
from nlpbridge.scipy_style import minimize
from nlpbridge.sensitivity.layer import Layer
from nlpbridge.solvers import Status

__all__ = [
    "Constraint",
    "Layer",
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
