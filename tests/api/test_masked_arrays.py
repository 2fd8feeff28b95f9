"""A masked array's hidden values are never used."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb

MASKED = np.ma.masked_equal([1.0, -999.0, 3.0], -999)
USES = {
    "right operand": lambda x, y: x - y,
    "left operand": lambda x, y: y - x,
    "in place": lambda x, y: x.clone().__isub__(y),
    "tensor": lambda x, y: x - torch.tensor(y),
    "as_tensor": lambda x, y: x - torch.as_tensor(y),
    "new_tensor": lambda x, y: x - x.new_tensor(y),
    "from_numpy": lambda x, y: x - torch.from_numpy(y),
}


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize("use", USES)
def test_an_operand_is_refused_once_it_has_masked_entries(use, engine):
    data = np.ma.array([1.0, 2.0, 3.0], mask=[False] * 3)
    problem = nb.LeastSquares(lambda x: USES[use](x, data), np.zeros(3), engine=engine)
    assert_allclose(problem.solve().x, [1, 2, 3])
    data[1] = np.ma.masked
    for call in (problem.solve, lambda: nb.LeastSquares(lambda x: USES[use](x, data), np.zeros(3), engine=engine)):
        with pytest.raises(nb.ModelError, match=r"test_masked_arrays.py.*masked entries.*compressed"):
            call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: nb.Problem(torch.sum, [MASKED, MASKED]),
        lambda: nb.Problem(torch.sum, np.zeros(3), lower=list(MASKED)),
        lambda: nb.Problem(lambda x, p: x.sum(), 0.0, params={"y": [MASKED]}),
        lambda: nb.LeastSquares(lambda x: [x, MASKED], 0.0),
        lambda: nb.fixed_point(torch.cos, MASKED),
        lambda: nb.curvature.gauss_newton(torch.nn.Linear(3, 3), torch.nn.MSELoss(), [(MASKED[None], MASKED[None])]),
    ],
)
def test_an_argument_is_refused(call):
    with pytest.raises(nb.ModelError, match="masked entries"):
        call()
