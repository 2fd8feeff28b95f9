"""IPOPT and SciPy behind one call. Solvers see only the flat protocol: neither torch nor the compiler."""

from nlpbridge.solvers.dispatch import scipy_arguments, solve
from nlpbridge.solvers.settings import Settings
from nlpbridge.solvers.table import SOLVERS
from nlpbridge.solvers.types import Iterate, Outcome, Status, Task, Timing

__all__ = ["SOLVERS", "Iterate", "Outcome", "Settings", "Status", "Task", "Timing", "scipy_arguments", "solve"]
