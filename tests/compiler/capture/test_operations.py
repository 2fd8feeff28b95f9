"""The ways in which people write PyTorch, each compiled and on the eager engine."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

import nlpbridge as nb
from tests.compiler.capture.checks import START, assert_true_derivatives, constrained, seeded
from tests.compiler.checks import assert_close, random, taking, tensor

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support", "ignore:Sparse invariant checks")

MATRIX, INDEX = random(6, 6), torch.tensor([0, 2, 2, 1, 0, 1])
SPARSE, GRID = MATRIX * (MATRIX > 0.3), torch.linspace(-2, 2, 9, dtype=torch.float64)
LAYERS = seeded(
    lambda: nn.ModuleDict(
        {
            "mlp": nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)),
            "activations": nn.Sequential(nn.GELU(), nn.SiLU(), nn.Softplus(), nn.Mish(), nn.Linear(6, 4), nn.ELU()),
            "scalar": nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)),
            "lstm": nn.LSTM(2, 3),
            "gru": nn.GRU(2, 3),
            "image": nn.Sequential(nn.Conv2d(1, 2, 2, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.AvgPool2d((1, 2))),
            "transposed": nn.ConvTranspose1d(2, 1, 2),
            "norms": nn.Sequential(nn.LayerNorm(3), nn.BatchNorm1d(2).eval(), nn.GroupNorm(1, 2)),
            "attention": nn.TransformerEncoderLayer(2, 1, 4, activation="gelu", batch_first=True).eval(),
        }
    ).double()
)


def definite(x):
    return x.view(2, 3).T @ x.view(2, 3) + tensor([1.0, 2.0, 3.0]).diag()


def lopsided(x):
    """Positive definite by either triangle, but not symmetric."""
    return x[:4].view(2, 2) + 4 * torch.eye(2)


def filled_in(x):
    rows = torch.empty(6, dtype=x.dtype)
    for k in range(3):
        rows[k] = x[k] * x[k + 1]
    rows[3:] = x[3:].sin()
    rows[torch.tensor([2, 0])] += x[:2] ** 2
    return rows


def written_through_views(x):
    matrix = x.clone().view(2, 3)
    column = matrix[:, 1]
    column += x[:2] ** 2
    matrix.diagonal().mul_(3)
    return matrix


def overwritten(x):
    x[0] = 1.0
    x[x < 0] = 0.0
    return x**2


def accumulated(x):
    total = torch.tensor(0.0, dtype=x.dtype)
    for entry in x:
        total += entry**3
    return total


def interpolated(x):
    after = torch.searchsorted(GRID, x).clamp(1, 8)
    return torch.lerp(GRID[after - 1] ** 3, GRID[after] ** 3, (x - GRID[after - 1]) / 0.5) ** 2


def complex_power(x):
    voltage = x[:3] * torch.exp(1j * x[3:])
    return torch.view_as_real(voltage * (torch.complex(MATRIX[:3, :3], MATRIX[3:, 3:]) @ voltage).conj())


def physics_informed(x):
    times = torch.linspace(0, 1, 6, dtype=x.dtype)[:, None].requires_grad_()
    solution = LAYERS["scalar"](times * x[:, None])
    return torch.autograd.grad(solution.sum(), times, create_graph=True)[0] - solution


def asserting(x):
    assert x.isfinite().all(), f"{x} has the sum {x.sum():.3f}"
    return x[: int(INDEX[1])] ** 2 * MATRIX[0, 0].item()


CASES = {
    **{f.__name__: f for f in (filled_in, written_through_views, overwritten, accumulated, asserting)},
    **{f.__name__: f for f in (interpolated, complex_power, physics_informed)},
    "selection": lambda x: torch.where(x > 0, x**2, x.sin()) + x.clamp(-0.5, 0.5) * x.abs() + x[INDEX > 0].sum(),
    "ordering": lambda x: torch.cat([x.max()[None], x.sort().values, x.topk(2).values, x.median()[None]]) ** 2,
    "varying index": lambda x: x[x.argmax()] ** 2 * GRID[torch.searchsorted(GRID, x[0])],
    "running": lambda x: x.cumsum(0) * x.prod() + x.cumprod(0) + x.logcumsumexp(0),
    "statistics": lambda x: x.logsumexp(0) + x.softmax(0) + x.std() + x.norm(3),
    "moving": lambda x: torch.trapezoid(x.diff() ** 2) + x.roll(1) * F.pad(x[1:], (0, 1)) * x.flip(0),
    "scatters": lambda x: x[:3].index_add(0, INDEX, x**2) * x[3:].scatter_reduce(0, INDEX, x, "mean"),
    "einsum": lambda x: torch.einsum("i,ij,j->", x, MATRIX, x) * torch.linalg.cross(x[:3], x[3:]),
    "sparse": lambda x: SPARSE.to_sparse_csr() @ x**2 + torch.sparse.mm(SPARSE.to_sparse(), x[:, None])[:, 0],
    "distances": lambda x: torch.cdist(x.view(3, 2), MATRIX[:2, :2]) * torch.pdist(x.view(3, 2))[:, None],
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2) + torch.fft.fft(x).abs() ** 2,
    "special": lambda x: torch.lgamma(x.exp()) + torch.special.i0(x) + torch.special.log_ndtr(x),
    "solve": lambda x: torch.linalg.solve(definite(x), x[:3]) + torch.linalg.inv(definite(x)),
    "determinants": lambda x: torch.linalg.det(definite(x)) + torch.logdet(definite(x)),
    "spectra": lambda x: torch.cat([torch.linalg.eigvalsh(definite(x)), torch.linalg.svdvals(x.view(2, 3))]),
    "singular vectors": lambda x: torch.linalg.svd(x.view(2, 3), full_matrices=False).U ** 2,
    "exponential": lambda x: torch.linalg.matrix_exp(x[:4].view(2, 2)),
    "lower factor": lambda x: torch.linalg.cholesky(lopsided(x)) + torch.cholesky_inverse(lopsided(x)),
    "upper factor": lambda x: torch.linalg.cholesky(lopsided(x), upper=True),
    "solve by a factor": lambda x: torch.cholesky_solve(x.view(2, 3), lopsided(x), True),
    "one triangle": lambda x: torch.linalg.eigh(lopsided(x), "U")[0] + torch.linalg.pinv(lopsided(x), hermitian=True),
    "mlp": LAYERS["mlp"],
    "activations": LAYERS["activations"],
    "lstm": lambda x: LAYERS["lstm"](x.view(3, 1, 2))[0],
    "gru": lambda x: LAYERS["gru"](x.view(3, 1, 2))[0],
    "image": lambda x: LAYERS["image"](x.view(1, 1, 2, 3)),
    "transposed convolution": lambda x: LAYERS["transposed"](x.view(1, 2, 3)) ** 2,
    "norms": lambda x: LAYERS["norms"](x.view(1, 2, 3)),
    "batch statistics": lambda x: nn.BatchNorm1d(2).double()(x.view(3, 2)),
    "attention": lambda x: LAYERS["attention"](x.view(1, 3, 2) / 100),
    "losses": lambda x: F.cross_entropy(x.view(2, 3), INDEX[:2]) + F.gaussian_nll_loss(x[:3], GRID[:3], x[3:].exp()),
    "normal": lambda x: distributions.Normal(x[0], x[1].exp()).log_prob(GRID),
    "gamma": lambda x: distributions.Gamma(x[0].exp(), x[1].exp()).log_prob(GRID + 3),
    "multivariate normal": lambda x: distributions.MultivariateNormal(x[:3], definite(x)).log_prob(GRID[:3]),
    "own gradient": lambda x: torch.autograd.grad((x.sin() * x.roll(1)).sum(), x, create_graph=True)[0],
    "vmap": lambda x: torch.func.vmap(lambda row: row[0] * row[1].sin())(x.view(3, 2)),
    "jacrev": lambda x: torch.func.jacrev(lambda v: v.sin() * v.sum())(x[:2]),
    "jacfwd": lambda x: torch.func.jacfwd(lambda v: v.sin() * v.sum())(x[:2]),
    "checkpoint": lambda x: checkpoint(LAYERS["mlp"], x, use_reentrant=False),
}


@pytest.mark.parametrize(("engine", "route"), [("compiled", "native"), ("compiled", "device"), ("eager", "native")])
@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_those_of_the_values(name, engine, route):
    with taking(route):
        assert_true_derivatives(constrained(CASES[name], engine), CASES[name])


def test_a_compiled_function_is_not_called_again():
    calls = []
    problem = constrained(lambda x: calls.append(1) or CASES["solve"](x))
    calls.clear()
    problem.hessian_matrix(problem.x0 + 1, np.ones(problem.m))
    assert not calls


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_a_scripted_module(engine):
    assert_true_derivatives(constrained(torch.jit.script(LAYERS["mlp"]), engine), LAYERS["mlp"])


def single_precision_buffer(x):
    rows = torch.zeros(3)
    rows[:] = x[:3] ** 2
    return rows


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_single_precision_is_widened_and_the_users_objects_stay_as_they_are(engine):
    layer, factors = seeded(lambda: nn.Linear(6, 3)), torch.tensor([0.1, 0.2, 0.3])

    def expected(x):
        return (layer.weight.double() @ x + layer.bias.double()) * x[:3] ** 2 + x[0] ** 2 * factors.double()

    problem = constrained(lambda x: layer(x.float()) * single_precision_buffer(x) + x[0] ** 2 * factors, engine)
    assert_true_derivatives(problem, expected)
    assert layer.weight.dtype == factors.dtype == torch.get_default_dtype() == torch.float32
    assert layer.weight.grad is None


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize(
    "rows",
    [
        lambda x: torch.special.bessel_j0(x),
        lambda x: torch.special.legendre_polynomial_p(x, 3),
        lambda x: torch.geqrf(x.view(3, 2))[0],
        lambda x: torch.linalg.svd(x.view(3, 2)).U,
        lambda x: torch.linalg.eig(x[:4].view(2, 2) * tensor([[1, 9], [9, 1]])).eigenvectors.real,
    ],
    ids=["bessel", "legendre", "geqrf", "spare singular vector", "phase of an eigenvector"],
)
def test_what_pytorch_differentiates_wrongly_or_not_at_all_is_refused(rows, engine):
    with pytest.raises(nb.ModelError, match="onstraint 'rows'"):
        constrained(rows, engine).jacobian(START)


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_without_a_second_derivative_the_first_still_serves(engine):
    def objective(x):
        bags = F.embedding_bag(INDEX, x.view(3, 2), torch.tensor([0, 2]), mode="sum", per_sample_weights=x)
        return (bags - 1).square().sum()

    problem = nb.Problem(objective, START, engine=engine)
    assert_close(problem.gradient(START), torch.autograd.functional.jacobian(objective, tensor(START)))
    with pytest.warns(nb.PerformanceWarning, match="no second derivative"):
        assert problem.solve("Newton-CG").fun < 1e-9
