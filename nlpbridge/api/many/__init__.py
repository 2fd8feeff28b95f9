"""`Problem.solve_many`: one problem, many cases, here or on an executor's workers."""
