"""IPOPT and SciPy behind one call. Solvers see only the flat protocol: neither torch nor the IR."""

from nlpbridge.solvers.types import Iterate, Outcome, Status, Task, Timing

__all__ = ["Iterate", "Outcome", "Status", "Task", "Timing"]
