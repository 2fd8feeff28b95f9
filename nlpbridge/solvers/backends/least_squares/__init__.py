"""SciPy's least-squares methods, and the Gauss-Newton Hessian that any other solver can take."""
