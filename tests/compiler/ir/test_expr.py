"""The simplifier of scalar expressions: its normal form, and that it keeps values."""

import math
import operator
import random

import pytest
import torch

from nlpbridge.compiler.ir.expr import NUMBER, Pool, toposort_exprs
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.ir.symbolic import call

POOL = Pool()
x, y, z = map(POOL.symbol, "xyz")


def value(expr, **symbols):
    found = {}
    for part in toposort_exprs([expr]):
        if part.args:
            found[part] = OPERATORS[part.op].evaluate(*(found[arg] for arg in part.args))
        else:
            found[part] = torch.tensor(part.value if part.op == NUMBER else symbols[part.value], dtype=torch.float64)
    return found[expr].item()


def test_equal_expressions_are_one_object():
    assert x * y is y * x
    assert call("sin", x + y) is call("sin", y + x)
    assert x - y is not y - x


def test_identities_are_folded():
    assert x + 0 is x * 1 is x / 1 is call("pow", x, 1.0) is x
    assert x * 0 is x - x is x * y - y * x is POOL.zero
    assert call("pow", x, 0.0) is call("exp", POOL.zero) is POOL.one


def test_numbers_move_outwards_so_that_multiples_share_a_body():
    assert ((2 * x) * (3 * y)).factored() == (6, x * y)
    assert (2 * x + 3 * x).factored() == (5, x)
    assert (2 * x + 2 * y).factored() == (2, x + y)
    assert (x / (4 * y)).factored() == (0.25, x / y)


def test_an_infinite_number_is_not_a_factor():
    assert (math.inf * x).factored()[0] == 1


def test_a_mask_moves_outside_a_product_and_keeps_a_nan_out():
    product = call("mask", x > 0, y) * call("log", x)
    assert product.op == "mask"
    assert value(product, x=-1.0, y=2.0) == 0
    assert value(product, x=math.e, y=2.0) == pytest.approx(2)


def test_a_sum_of_masks_keeps_a_nan_out_where_neither_holds():
    assert value((call("mask", x > 0, y) + call("mask", y > 0, x)) * z, x=-1.0, y=-1.0, z=math.nan) == 0


def test_opposite_masks_cancel():
    assert call("mask", x > 0, y) * call("mask", call("not", x > 0), z) is POOL.zero


def test_exact_operations_stay_as_written():
    assert POOL.exact("sub", x, x).args == (x, x)
    assert POOL.exact("mul", POOL.wrap(2.0), 3 * x).args == (POOL.wrap(2.0), 3 * x)


@pytest.mark.parametrize("seed", range(20))
def test_simplifying_keeps_the_value(seed):
    rng = random.Random(seed)
    point = {name: rng.uniform(-2, 2) for name in "xyz"}
    pairs = [(POOL.symbol(name), number) for name, number in point.items()]
    pairs += [(POOL.wrap(number), number) for number in (-1.0, 2.0)]
    for _ in range(25):
        (a, number_a), (b, number_b), name = rng.choice(pairs), rng.choice(pairs), rng.choice("xyz")
        function = rng.choice([operator.add, operator.sub, operator.mul, operator.truediv, None])
        if function is None:
            pairs.append((call("mask", POOL.symbol(name) > 0, a), number_a * (point[name] > 0)))
        elif function is not operator.truediv or abs(number_b) > 0.1:
            pairs.append((function(a, b), function(number_a, number_b)))
    for expr, number in pairs:
        assert value(expr, **point) == pytest.approx(number, rel=1e-9, abs=1e-9)
