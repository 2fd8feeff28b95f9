"""Whether a point is a solution. `verdict.py` has the whole argument."""
