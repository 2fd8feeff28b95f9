"""Whatever a function calls is left as plain PyTorch would leave it, or untouched."""

import copy
import functools

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.utils import prune

import nlpbridge as nb
from tests.api.problems import squares
from tests.compiler.capture.checks import seeded

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
engines = pytest.mark.parametrize("engine", ["compiled", "eager"])


class Lazy(nn.Module):
    """Fills its caches at the first call, as a Gaussian process does."""

    def __init__(self):
        super().__init__()
        self.weight, self.memo = nn.Parameter(torch.rand(3, 3)), {}

    @functools.cached_property
    def shift(self):
        return torch.linspace(0, 1, 3) / 3

    def forward(self, x):
        if not self.memo:
            self.memo["parts"] = torch.linalg.qr(self.weight @ self.weight.T + torch.eye(3))
            self.memo["exact"] = self.weight.double().sum()
        return x @ self.memo["parts"].R + self.shift


@engines
def test_caches_get_the_dtype_that_plain_pytorch_gives_them(engine):
    model = seeded(Lazy)
    result = nb.Problem(lambda x: squares(model(x) - 1), torch.zeros(3), engine=engine).solve("BFGS")
    assert {model.shift.dtype, *(part.dtype for part in model.memo["parts"])} == {torch.float32}
    assert model.memo["exact"].dtype == torch.float64
    assert result.success
    assert_allclose(model(result.x.float()).detach(), 1, atol=1e-4)


@engines
def test_a_float32_cache_that_is_filled_in_place_keeps_its_numbers(engine):
    table, filled = torch.zeros(2), []

    def cost(x):
        if not filled:
            filled.append(table.copy_(torch.arange(2) + 3) is not None)
        return squares(x - table)

    assert_allclose(nb.Problem(cost, [0, 0], engine=engine).solve("BFGS").x, [3, 4], atol=1e-6)


class Looking(nn.Embedding):
    def forward(self, x):
        return x * super().forward(torch.tensor(0))


WRITERS = {
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
    "old spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "old weight_norm": lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(3, 3), "weight", 2),
    "max_norm": lambda: Looking(2, 3, max_norm=0.1),
}


@engines
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", WRITERS)
def test_layers_that_write_to_themselves_are_left_alone(name, dtype, engine):
    net = seeded(WRITERS[name]).to(dtype)

    def tensors():
        return [value for part in net.modules() for value in (*vars(part).values(), *part._buffers.values())]

    objects, values = tensors(), copy.deepcopy(net.state_dict())
    problem = nb.Problem(lambda x: squares(net(x) - 1) + squares(x), torch.zeros(3), engine=engine)
    assert problem.solve("BFGS").success
    assert all(now is then for now, then in zip(tensors(), objects, strict=True))
    torch.testing.assert_close(net.state_dict(), values, rtol=0, atol=0)
    ours = problem.objective(problem.x0 + 1)
    assert ours == pytest.approx(squares(net(torch.ones(3, dtype=dtype)) - 1).item() + 3, rel=1e-5)


@engines
def test_a_constant_may_be_kept_from_inside_a_func_transform(engine):
    kept = []

    def energy(y):
        kept.append(3 * torch.eye(2))
        return y @ (kept[-1] * y).sum(1)

    result = nb.Problem(lambda x: (torch.func.grad(energy)(x) - 6).square().sum(), [0.0, 0.0], engine=engine).solve()
    assert result.x.tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bool])
@pytest.mark.parametrize("size", [3, 5000])
def test_a_constant_can_still_be_resized(size, dtype):
    constant = torch.ones(size, dtype=dtype)
    nb.Problem(lambda x: (x * constant).square().sum(), 1.0, engine="eager").refresh()
    assert constant.resize_(2 * size).shape == (2 * size,)
