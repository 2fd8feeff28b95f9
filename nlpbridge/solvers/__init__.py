"""IPOPT and SciPy behind one call. Solvers see only the flat protocol: neither torch nor the IR."""

from nlpbridge.solvers.dispatch import SOLVERS, scipy_arguments, solve
from nlpbridge.solvers.types import Iterate, Outcome, Status, Task, Timing

__all__ = ["SOLVERS", "Iterate", "Outcome", "Status", "Task", "Timing", "scipy_arguments", "solve"]
