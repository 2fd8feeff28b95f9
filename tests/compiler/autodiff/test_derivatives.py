"""Symbolic derivatives and the sparse chain rule, each by itself."""

import numpy as np

from nlpbridge.compiler.autodiff.sparse_chain import jacobian_chain
from nlpbridge.compiler.autodiff.symbolic import Calculus
from nlpbridge.compiler.autodiff.triplets import as_triplets, pattern_of
from nlpbridge.compiler.ir.expr import Pool
from nlpbridge.compiler.ir.symbolic import call


def test_derivatives_that_are_zero_by_structure_are_left_out():
    x, y, z, w = map(Pool().symbol, "xyzw")
    term, calculus = x * y + call("floor", z), Calculus([x, y, z])
    assert calculus.gradients([term]) == [{x: y, y: x}]
    assert calculus.gradients([term, 3 * x]) == [{x: y, y: x}, {x: x.pool.wrap(3)}]
    assert calculus.hessian({term: w}) == {(y, x): w}


def test_a_pattern_has_each_position_once():
    (rows, cols), places = pattern_of(np.array([1, 0, 1]), np.array([2, 5, 2]))
    assert (rows.tolist(), cols.tolist(), places.tolist()) == ([0, 1], [5, 2], [1, 0, 1])


def test_the_chain_rule_reaches_the_variables_under_a_defined_variable():
    # Slot 4 is defined from x0 and x2. The constraints are rows 6 and 7: the first reads it and x3, the second x1.
    local = as_triplets([4, 4, 6, 6, 7], [0, 2, 4, 3, 1], 1.0, 0)
    result = jacobian_chain(n=4, n_stored=5, m=2, first=local).result
    assert list(zip(result.rows.tolist(), result.cols.tolist(), strict=True)) == [(0, 0), (0, 2), (0, 3), (1, 1)]
