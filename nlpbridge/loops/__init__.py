"""Iterative loops, differentiated at their limit and not step by step."""

from nlpbridge.loops.iteration import fixed_point
from nlpbridge.loops.ode.collocation import collocation, collocation_times
from nlpbridge.loops.ode.integration import odeint

__all__ = ["collocation", "collocation_times", "fixed_point", "odeint"]
