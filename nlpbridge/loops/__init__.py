"""Iterative loops, differentiated at their limit and not step by step."""

from nlpbridge.loops.iteration import fixed_point

__all__ = ["fixed_point"]
