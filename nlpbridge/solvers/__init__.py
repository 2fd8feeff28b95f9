"""IPOPT, Uno and SciPy behind one call. Solvers see only the flat protocol: neither torch nor the compiler."""

from nlpbridge.solvers.dispatch import scipy_arguments, solve
from nlpbridge.solvers.settings import Settings
from nlpbridge.solvers.table import SOLVERS
from nlpbridge.solvers.types import Attempt, Iterate, Outcome, Scales, Status, Task, Timing

__all__ = [
    "SOLVERS",
    "Attempt",
    "Iterate",
    "Outcome",
    "Scales",
    "Settings",
    "Status",
    "Task",
    "Timing",
    "scipy_arguments",
    "solve",
]
