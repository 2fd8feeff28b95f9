"""Nodes for linear algebra: scalar code for small and thin matrices, and solves by a stage for large ones."""
