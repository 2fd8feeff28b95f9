"""A sparse symmetric indefinite LDLᵀ factorisation, by the multifrontal method of Duff and Reid.

`ordering` and `analysis` look at the pattern once. `multifrontal` walks the tree of fronts, `front` pivots inside one,
and `substitution` solves. For an optimiser's `sequence` of matrices, `schedule` notes the pivots of one, and `replay`
uses them on the next. All are native routines; `ldl` owns their arrays and is the way in.
"""
