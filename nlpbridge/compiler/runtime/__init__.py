"""Evaluates a program and its derivatives at a point."""
