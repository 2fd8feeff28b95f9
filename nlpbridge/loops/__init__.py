"""Operations that hold a function: loops of a fixed length, and those that are differentiated at their limit."""

from nlpbridge.loops.iteration import fixed_point
from nlpbridge.loops.ode.collocation import collocation, collocation_times
from nlpbridge.loops.ode.integration import odeint
from nlpbridge.loops.recurrence import scan
from nlpbridge.loops.roots import root

__all__ = ["collocation", "collocation_times", "fixed_point", "odeint", "root", "scan"]
