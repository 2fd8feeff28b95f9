"""Our own interior-point iteration, as native routines on our LDLᵀ.

It is the primal-dual filter line search of A. Wächter and L. T. Biegler, "On the implementation of an interior-point
filter line-search algorithm for large-scale nonlinear programming", Mathematical Programming 106, 25-57, 2006, without
the restoration phase. Sections that the comments name are that paper's.

`state` is the record of one solve, and `iteration` takes it from phase to phase. `workspace` owns its arrays, and
`driver` is the way in.
"""
