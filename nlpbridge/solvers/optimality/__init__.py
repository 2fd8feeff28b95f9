"""The optimality conditions at a point, their KKT system, and Newton steps on them."""
