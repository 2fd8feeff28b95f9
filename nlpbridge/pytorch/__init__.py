"""Corrections to PyTorch, tools for working with it, and every use of its private interface."""
