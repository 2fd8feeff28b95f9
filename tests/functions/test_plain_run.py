"""Compiled values are held to a plain run, in the function's own units."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nlpbridge as nb


def unseen_sum(x):
    """A recording does not see other threads."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: sum(x.tolist())).result()


@pytest.mark.parametrize("unit", [1.0, 1e-11])
def test_a_value_that_leaves_pytorch_unseen_is_refused(unit):
    with pytest.raises(nb.ModelError, match="its recording gives other values"):
        nb.Problem(lambda x: unit * unseen_sum(x) * x.sum(), [1.0, 2.0], engine="compiled")


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("rows", [1, 300])
def test_a_function_that_is_zero_but_for_rounding_compiles(rows, unit):
    start = torch.randn(rows, 9, generator=torch.Generator().manual_seed(0))
    zero = nb.Constraint(lambda x: unit * x.softmax(1).sum(1) - unit, upper=unit)
    assert (
        nb.Problem(lambda x: (x - 1).square().sum(), start, constraints=zero, engine="compiled")
        .solve("trust-constr")
        .success
    )
