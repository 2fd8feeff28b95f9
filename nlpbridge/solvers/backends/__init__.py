"""The solvers themselves. Each is one folder, and one entry of `table.py`."""
