"""Keeps the compiled functions true to the user's Python, and gives solvers their evaluators. See `model.py`."""
