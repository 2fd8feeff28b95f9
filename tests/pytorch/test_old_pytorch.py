"""What the oldest supported PyTorch lacks is worked around or reported. These hold on any version."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nlpbridge as nb
from nlpbridge.pytorch.torch_internals import GRID_SAMPLE_HAS_HESSIAN
from tests.compiler.capture.checks import START, assert_true_derivatives, constrained, differences
from tests.compiler.checks import assert_close, random

IMAGE = random(1, 1, 3, 3)
SAMPLERS = {
    "image": lambda x: F.grid_sample(IMAGE * x[0], x.view(1, 1, 3, 2) / 2, align_corners=True),
    "volume": lambda x: F.grid_sample(random(1, 9, 2, 2, 2), x.view(1, 1, 1, 2, 3) / 2, align_corners=True),
    "many channels": lambda x: F.grid_sample(random(1, 30, 2, 2) * x[0], x[:2].view(1, 1, 1, 2), align_corners=True),
}


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_grid_sample_has_a_jacobian_and_a_hessian_or_a_reason(name, engine):
    problem, x = constrained(SAMPLERS[name], engine), np.array(START)
    if GRID_SAMPLE_HAS_HESSIAN:
        assert_true_derivatives(problem, SAMPLERS[name])
        return
    assert_close(problem.jacobian_matrix(x).toarray(), differences(problem.constraints, x), 1e-6)
    with pytest.raises(nb.ModelError, match='no second derivative in PyTorch.*hessian="limited-memory"'):
        problem.hessian_matrix(x, np.ones(problem.m))


def test_grid_sample_in_a_fixed_image_always_has_a_hessian():
    def rows(x):
        return F.grid_sample(IMAGE, x.view(1, 1, 3, 2) / 2, align_corners=True)

    assert_true_derivatives(constrained(rows, "compiled"), rows)


def test_transforms_of_repeated_rows():
    """With MKL 2025, PyTorch 2.8 refuses a batch of stride 0, which the engine makes of the user's copies."""

    def rows(x):
        repeated = x.expand(3, 6).clone()
        return torch.fft.rfft(repeated).abs().square().sum(0) + torch.fft.irfft(repeated + 0j, 4).sum(0).square()

    assert_true_derivatives(constrained(rows, "compiled"), rows)
