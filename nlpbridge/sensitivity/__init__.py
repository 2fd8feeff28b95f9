"""Derivatives of a solution, from its optimality conditions: `Layer` and `Result.covariance`."""
