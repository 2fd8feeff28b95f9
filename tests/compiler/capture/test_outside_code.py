"""Seeded draws, exported modules, SciPy's objects, and what a recording warns of."""

import contextlib
import functools

import numpy as np
import pytest
import scipy.interpolate
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from torch import nn

import nlpbridge as nb
from tests.api.problems import f64, squares
from tests.compiler.capture.checks import START, assert_true_derivatives, constrained, seeded

engines = pytest.mark.parametrize("engine", ["compiled", "eager"])


def generator():
    return torch.Generator().manual_seed(3)


@engines
@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(6, generator=generator()),
        lambda: torch.randn(60, generator=generator())[:6].double(),
        lambda: torch.rand(6, generator=generator(), dtype=torch.float64),
        lambda: torch.empty(60).normal_(generator=generator())[:6],
        lambda: torch.randperm(6, generator=generator()),
        lambda: seeded(lambda: torch.randn(6)),
    ],
)
def test_a_seeded_draw_gives_the_numbers_of_plain_pytorch(draw, engine):
    assert_true_derivatives(constrained(lambda x: x * x * draw(), engine), lambda x: x * x * draw())


@engines
def test_a_draw_made_once_and_kept(engine):
    noise = functools.cache(lambda: torch.randn(2))
    result = nb.Problem(lambda x: squares(x - noise()), [0, 0], engine=engine).solve("BFGS")
    assert noise().dtype == torch.float32
    assert_allclose(result.x, noise(), atol=1e-6)


@engines
def test_a_generator_that_moves_on_is_refused(engine):
    shared = generator()
    with pytest.raises(nb.ModelError, match=r"test_outside_code.py:\d+.*random numbers"):
        constrained(lambda x: x + 0 * torch.randn(6, generator=shared), engine)


class Attention(nn.Module):
    def forward(self, x):
        q = x.view(1, 1, 3, 2)
        return nn.functional.scaled_dot_product_attention(q, q, q)


@engines
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "freeze",
    [torch.jit.trace, lambda net, inputs: torch.export.export(net, inputs).module()],
    ids=["traced", "exported"],
)
def test_attention_in_a_frozen_module_draws_nothing(freeze, engine):
    frozen = freeze(Attention(), (f64(START),))
    assert_true_derivatives(constrained(lambda x: frozen(x), engine), Attention())


@engines
@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_draws_only_in_training(inplace, engine):
    layer = nn.RReLU(inplace=inplace)
    with pytest.raises(nb.ModelError, match="random numbers"):
        constrained(lambda x: layer(x * 2) ** 2, engine)
    layer.eval()
    assert_true_derivatives(constrained(lambda x: layer(x * 2) ** 2, engine), lambda x: layer(x * 2) ** 2)


MATRIX = np.diag(np.arange(1.0, 7.0)) + np.eye(6, k=2)


@engines
@pytest.mark.parametrize(
    ("product", "dense"),
    [
        (lambda x: scipy.sparse.csr_array(MATRIX) @ x, lambda x: f64(MATRIX) @ x),
        (lambda x: x @ scipy.sparse.dia_array(MATRIX), lambda x: x @ f64(MATRIX)),
        (lambda x: scipy.sparse.csc_matrix(MATRIX) * x, lambda x: f64(MATRIX) @ x),
        (
            lambda x: scipy.sparse.coo_array(MATRIX[:2, :3]).dot(x.view(3, 2)),
            lambda x: f64(MATRIX[:2, :3]) @ x.view(3, 2),
        ),
        (lambda x: scipy.sparse.csr_array(MATRIX) * x, lambda x: f64(MATRIX) * x),
    ],
)
def test_a_scipy_sparse_constant(product, dense, engine):
    problem = constrained(lambda x: product(x**2), engine)
    assert_true_derivatives(problem, lambda x: dense(x**2))
    assert engine == "eager" or len(problem.jacobianstructure()[0]) <= 10


@contextlib.contextmanager
def wrapping():
    yield


SPLINE = scipy.interpolate.CubicSpline([0, 1, 2, 3], [0, 1, 0, 1])


@engines
@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        (lambda x: SPLINE(x), "nb.Interpolant"),
        (lambda x: np.interp(x, [0, 1], [0, 1]), "nb.Interpolant"),
        (lambda x: scipy.linalg.norm(x), "torch functions"),
        (lambda x: wrapping()(np.asarray)(x), "torch functions"),
    ],
)
def test_an_error_inside_a_library_names_the_users_line(rows, advice, engine):
    with pytest.raises(nb.ModelError, match=rf"test_outside_code.py:{rows.__code__.co_firstlineno}\b.*{advice}"):
        constrained(rows, engine)


@pytest.mark.parametrize(
    "rounded",
    [
        lambda x: x + (x.round() - x).detach(),
        lambda x: (x + 1) - ((x + 1) - (x + 1).floor()).detach(),
        lambda x: x.ceil().detach() + x - x.detach(),
        torch.round,
    ],
)
def test_a_gradient_that_rounding_makes_zero_is_announced(rounded):
    with pytest.warns(RuntimeWarning, match=r"gradient of zero through `(round|floor|ceil)` at .*test_outside_code.py"):
        nb.Problem(lambda x: (rounded(x) - 2) ** 2, 0.3)


@pytest.mark.filterwarnings("error")
def test_rounding_that_leaves_a_gradient_is_not():
    assert nb.Problem(lambda x: (x - x.round()) ** 2, 1.25).gradient(np.array([1.25])) == 0.5


def test_a_param_as_an_index_announces_its_full_jacobian():
    rows = nb.Constraint(lambda x, p: x[p["order"]] ** 2, upper=1)
    with pytest.warns(nb.PerformanceWarning, match=r"param as an index at .*test_outside_code.py:\d+.*40,000 entries"):
        nb.Problem(None, torch.ones(200), constraints=rows, params={"order": torch.arange(200)})
