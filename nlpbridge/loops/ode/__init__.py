"""Differential equations: an adaptive integrator, and the defects of collocation."""
