"""Corrections to PyTorch, and every use of its private interface. Nothing here knows what a problem is."""
