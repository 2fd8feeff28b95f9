"""Rewrites for the corners in which autograd silently gives a wrong derivative. rewrites.py lists their calls."""
