"""IPOPT, Uno and SciPy behind one call. Solvers see only the flat protocol: neither torch nor the compiler."""

from nlpbridge.solvers.backends.table import SOLVERS
from nlpbridge.solvers.strategy.dispatch import scipy_arguments, solve
from nlpbridge.solvers.task.settings import Settings
from nlpbridge.solvers.task.types import Attempt, Iterate, Outcome, Scales, Status, Task, Timing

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
