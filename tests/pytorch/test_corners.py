"""The operations that are trusted without a check, at zeros, ties, singular matrices, broadcasts and repeated indices.

Each case is differentiable at its point. It is captured elsewhere, and compared there with finite differences of plain
PyTorch's values, which no rule of autograd can bias.
"""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, linalg

import nlpbridge as nb
from nlpbridge.pytorch.torch_internals import GRID_SAMPLE_HAS_HESSIAN
from tests.compiler.checks import assert_close, taking, tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ZERO, TIED, GENERIC = [0.0] * 4, [0.5, 0.5, 0.5, -0.25], [0.7, -0.4, 1.3, 0.2]
REPEATED, ONES = torch.tensor([1, 0, 1, 1]), torch.ones(4, dtype=torch.float64)


def random(*shape, seed=0):
    """From NumPy, since a function may not draw from PyTorch's generator."""
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def varying(x):
    """REPEATED, as an index that depends on the variables."""
    return REPEATED + (x > 99).long()


def spread(x, *shape):
    """A tensor whose entries are different linear functions of x, and zero at zero."""
    return random(*shape, 4, seed=len(shape)) @ x


def matrices(x, *batch, n=5):
    return spread(x, *batch, n, n) / 8 + 2 * torch.eye(n)


def definite(x, *batch):
    return matrices(x, *batch) @ matrices(x, *batch).mT


def singular(x, n, rank):
    return random(n, rank, seed=5) @ random(rank, n, seed=6) + spread(x, n, n)


def assigned(x, index, values):
    target = x.repeat(2).view(2, 4).clone()
    target[index] = values
    return target


def writes(index_of):
    return [
        lambda x: x[:2].scatter(0, index_of(x), x.sin()),
        lambda x: x[:2].clone().scatter_(0, index=index_of(x)[:3], src=x.sin()),
        lambda x: x[:2].scatter(0, index_of(x)[:0], x.sin()),
        lambda x: x[:2].index_copy(0, index_of(x), x.sin()),
        lambda x: x[:2].index_put((index_of(x),), x.sin()),
        lambda x: x[:2].index_put((index_of(x),), x[3].sin()),
        lambda x: x[:2].index_put((index_of(x),), x.sin(), accumulate=True),
        lambda x: x[:2].put(index_of(x), x.sin()),
        lambda x: x[:2].put(index_of(x), x.sin(), True),
        lambda x: x[:3].index_fill(0, index_of(x), x[3].sin()),
        lambda x: assigned(x, index_of(x), x.sin()),
        lambda x: assigned(x, (slice(None), index_of(x)), x.sin()[None]),
        lambda x: x[:2].scatter_add(0, index_of(x), x.sin()) + x[:2].index_add(0, index_of(x), x.sin(), alpha=2),
        lambda x: x[:2].scatter(0, index_of(x), x.sin(), reduce="add"),
        lambda x: x[:2].scatter(0, index_of(x), x.sin(), reduce="multiply"),
        lambda x: x[:2].clone().scatter_(0, index_of(x), 1.5, reduce="multiply"),
        lambda x: x[index_of(x)] * x.gather(0, index_of(x)) * x.index_select(0, index_of(x)) * x.take(index_of(x)),
        lambda x: F.embedding(index_of(x), x.view(2, 2), padding_idx=1),
        lambda x: F.embedding(index_of(x), x.view(2, 2), scale_grad_by_freq=True, sparse=False),
        lambda x: torch.embedding(x.view(2, 2), index_of(x), 0),
    ]


def broadcast_solves(a, b):
    return [
        lambda x: linalg.solve(matrices(x, *a, n=3), spread(x, *b, 3, 2)),
        lambda x: linalg.solve(matrices(ONES, *a, n=3), spread(x, *b, 3, 3)),
        lambda x: linalg.solve(matrices(x, *a, n=3), spread(ONES, *b, 3, 2)),
        lambda x: linalg.solve(matrices(x, *a, n=3), spread(x, *b, 2, 3), left=False),
        lambda x: linalg.solve_triangular(matrices(x, *a, n=3), spread(x, *b, 3, 2), upper=True),
        lambda x: torch.cholesky_solve(spread(x, *b, 3, 2), matrices(ONES, *a, n=3)),
        lambda x: torch.triangular_solve(spread(x, *b, 3, 2), matrices(x, *a, n=3), unitriangular=True)[0],
    ]


SMOOTH_AT_ZERO = [
    lambda x: x.abs() ** 2 + (2 * x.abs()).square() + abs(x) * abs(x),
    lambda x: x.abs().cosh() + x.abs() + F.softplus(-2 * x.abs()),
    lambda x: F.huber_loss(x, 0 * ONES, reduction="none") + F.smooth_l1_loss(x, x.flip(0), beta=0.5),
    lambda x: F.binary_cross_entropy_with_logits(x, 0.3 * ONES, pos_weight=2 * ONES) + F.logsigmoid(x),
    lambda x: distributions.Binomial(5, logits=x + x * x).log_prob(2 * ONES),
    lambda x: distributions.NegativeBinomial(5, logits=x).log_prob(2 * ONES) + F.soft_margin_loss(x, ONES),
    lambda x: x.norm() ** 2 + linalg.norm(x.view(2, 2), dim=1) ** 2 + linalg.matrix_norm(x.view(2, 2)).square(),
    lambda x: x.norm().cos() + (1 + linalg.vector_norm(x)) * (-linalg.vector_norm(x)).exp() * 1e-4,
    lambda x: 0.5 * x.norm() * x.norm() + x.abs() * 3 * x.abs(),
    lambda x: (x.square().sum().sqrt() / 2) ** 2 + x.view(2, 2).square().sum(1).sqrt()[0] ** 2,
    lambda x: distributions.Binomial(5, logits=x).entropy() + torch.std_mean(x)[0] ** 2,
    lambda x: spread(x, 30).norm().cos(),
    lambda x: x.square().sum().sqrt() ** 2 + ((x @ x) ** 0.5).square() + (x * x).mean().sqrt() ** 4,
    lambda x: torch.hypot(x[0], x[1:]) ** 2 + torch.complex(x[0], x[1:]).abs() ** 2,
    lambda x: x.std() ** 2 + torch.dist(x, x.flip(0)) ** 2 + F.pairwise_distance(x, x.roll(1), eps=0) ** 2,
    lambda x: (-(torch.cdist(x.view(2, 2), x.view(2, 2))[0] ** 2)).exp() + torch.pdist(x.view(2, 2)) ** 2,
    lambda x: torch.sinc(x + tensor([0, 1e-9, 0.1, 2])),
    lambda x: (1 + x) ** x + (2 + x[0]) ** x[1:].sum(),
    lambda x: torch.xlogy(x, 2 + x.flip(0)) + torch.special.xlog1py(x, x.roll(1)),
    lambda x: torch.logaddexp(x, x.flip(0)) + torch.logaddexp2(x, x.flip(0)) + x.logcumsumexp(0) + x.logsumexp(0),
    lambda x: x.cumprod(0) + (x + tensor([0, 0, 1, 2])).prod() + (x + tensor([1, 0, 2, 0])).cumprod(0),
    lambda x: torch.special.i0(x) + torch.special.log_ndtr(x) + F.gelu(x) + F.mish(x) + F.silu(x),
    lambda x: torch.fft.fft(x).abs() ** 2 + torch.fft.irfft(torch.fft.rfft(x) ** 2),
    lambda x: linalg.matrix_exp(x.view(2, 2)),
]
SINGULAR = [
    *(lambda x, n=n, lost=lost: singular(x, n, n - lost).det() for n in (3, 5) for lost in (1, 2, 3)),
    lambda x: linalg.det(torch.stack([singular(x, 5, 4), matrices(x)])),
    lambda x: linalg.det(torch.diag(tensor([0, 1, 1, 1, 1])) + spread(x, 5, 5)),
    lambda x: linalg.det(tensor([1e-8, 1, 1, 1, 1e8])[:, None] * singular(x, 5, 4)),
]
TIES = [
    lambda x: x.sort().values.exp().sum() + x.topk(3).values.exp().sum(),
    lambda x: x.sort(stable=True, descending=True).values[:3].sum(),
    lambda x: x[0].expand(3).max() + x[0].expand(3).median() + x[1].expand(3).mode().values + x[2].expand(3).amin(),
    lambda x: x[0].expand(3).cummax(0).values + x[1].expand(3).cummin(0).values + x[2].expand(3).kthvalue(2).values,
    lambda x: x[0].maximum(x[1]) + x[0].minimum(x[1]) + x[0].expand(3).nanmedian(),
    lambda x: F.max_pool2d(x[0].expand(1, 3, 3), 2, ceil_mode=True) + F.adaptive_max_pool2d(x[1].expand(1, 3, 3), 2),
    lambda x: F.max_pool3d(x[0].expand(1, 2, 2, 2), 2, padding=1),
]
BATCHES = [
    lambda x: linalg.solve(matrices(x, 5), spread(x, 5, 5)) + linalg.solve(matrices(x, 5), spread(x, 5)),
    lambda x: linalg.inv(matrices(x, 2)) + linalg.pinv(matrices(x, 2)) + linalg.slogdet(matrices(x, 2))[1][0],
    lambda x: torch.cholesky_inverse(linalg.cholesky(definite(x, 2))) + linalg.eigh(definite(x, 2))[1] ** 2,
    lambda x: linalg.svdvals(spread(x, 2, 3, 2)) + linalg.eigvals(matrices(x, 2)).abs().sum(),
    lambda x: linalg.qr(spread(x, 2, 3, 2)).Q.sum() + linalg.qr(spread(x, 2, 3, 2), mode="r").R,
    lambda x: linalg.lu(matrices(x, 2)).L + linalg.lu_factor(matrices(x, 2))[0],
    lambda x: spread(x, 3, 3).sort(0).values + spread(x, 3, 3).cummax(0).values + spread(x, 3, 3).logcumsumexp(0),
    lambda x: spread(x, 3, 3).topk(2, 0).values + spread(x, 3, 3).gather(1, varying(x).view(2, 2))[:, :1],
    lambda x: torch.fft.irfft2(torch.fft.rfft(spread(x, 2, 2, 4), dim=0).square(), dim=(0, 2)),
    lambda x: F.avg_pool2d(spread(x, 2, 3, 3), 2, 2, 1, True, False) + F.avg_pool2d(spread(x, 2, 3, 3), 2, padding=1),
    lambda x: F.adaptive_avg_pool3d(spread(x, 2, 3, 3, 3), 2) + F.avg_pool3d(spread(x, 2, 3, 3, 3), 2, 1),
    lambda x: F.conv_transpose1d(spread(x, 2, 2, 3), random(2, 1, 2), groups=2, stride=2),
    lambda x: F.conv1d(spread(x, 2, 2, 5), spread(x, 2, 1, 2), x[:2], groups=2, dilation=2, padding=1),
    lambda x: F.nll_loss(spread(x, 4, 2), REPEATED, tensor([1, 2]), ignore_index=0),
]
if GRID_SAMPLE_HAS_HESSIAN:  # PyTorch 2.8 has none; test_old_pytorch.py says what happens there
    BATCHES.append(lambda x: F.grid_sample(random(2, 1, 3, 3), spread(x, 2, 1, 2, 2) / 4, align_corners=False))
ODD_FORMS = [
    lambda x: x[:0].prod() * x + x.view(4, 1)[:, :0].prod(1) * x[:0].logsumexp(0).exp(),
    lambda x: torch.view_as_real(torch.complex(x, x * x).sum(dtype=torch.complex128) / x.sum(dtype=torch.complex128)),
    lambda x: torch.complex(x, x * x).sum(dtype=torch.float64),
    lambda x: x.remainder(-0.3) + (1e-200 * x).remainder(3e-201) * 1e200,
]
UNUSED_BRANCHES = [
    lambda x: torch.where(x > 0, x[0] * x.sqrt(), x**2).sum() ** 2,
    lambda x: torch.where(x > 0, x * x.log() / x[2], x[2] * x) + torch.where(x < 1, x.acos(), x**2.5),
    lambda x: torch.where(x[0] < 0, (random(4, 4) @ x.sqrt()).sum().exp(), x[0] ** 2),
    lambda x: (x[0] * x.relu() ** 1.5).masked_fill(x < 0, 0.0) + x.log()[REPEATED * 2].sum(),
]
GROUPS = {
    "smooth at zero": (ZERO, SMOOTH_AT_ZERO),
    "singular": (ZERO, SINGULAR),
    "ties": (TIED, TIES),
    "repeated indices": (GENERIC, [*writes(lambda x: REPEATED), lambda x: assigned(x, [1, 1], x.outer(x)[:2])]),
    "repeated indices that vary": (GENERIC, writes(varying)),
    "broadcasts": (GENERIC, [f for a, b in [((3,), ()), ((), (3,)), ((3,), (3, 3))] for f in broadcast_solves(a, b)]),
    "batches": (GENERIC, BATCHES),
    "odd forms": (GENERIC, ODD_FORMS),
    "unused branches": (GENERIC, UNUSED_BRANCHES),
}


def differences(values, x, step=1e-4):
    """The Jacobian, and each row's Hessian."""
    moves = step * torch.eye(len(x), dtype=torch.float64)
    first = torch.stack([values(x + a) - values(x - a) for a in moves], -1) / (2 * step)
    second = first.new_zeros(*first.shape, len(x))
    for i, j in itertools.combinations_with_replacement(range(len(x)), 2):
        corners = (s * t * values(x + s * moves[i] + t * moves[j]) for s in (1, -1) for t in (1, -1))
        second[:, i, j] = second[:, j, i] = sum(corners) / (4 * step**2)
    return first.numpy(), second.numpy()


def assert_true_at(point, cases, engine):
    """All cases are rows of one problem, which is quicker than a problem for each."""

    def rows(x):
        return torch.cat([case(x).reshape(-1) for case in cases])

    x = tensor(point)
    problem = nb.Problem(None, x + random(4) / 50, constraints=nb.Constraint(rows, upper=np.inf), engine=engine)
    values, jacobian, start = problem.constraints(point), problem.jacobian_matrix(point).toarray(), 0
    for number, case in enumerate(cases):
        expected = case(x).reshape(-1)
        own, weights = slice(start, start + len(expected)), np.zeros(problem.m)
        weights[own], start = 1 + random(len(expected)).abs().numpy(), own.stop
        first, second = differences(lambda z, case=case: case(z).reshape(-1), x)
        try:
            assert_close(values[own], expected, 1e-12)
            assert_close(jacobian[own], first, 1e-5, noise=1e-6)  # that of the differences, where a derivative is zero
            hessian = problem.hessian_matrix(point, weights).toarray()
            assert_close(hessian, np.tensordot(weights[own], second, 1), 1e-4, noise=1e-5)
        except AssertionError as error:
            raise AssertionError(f"case {number}, at line {case.__code__.co_firstlineno}") from error


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize("group", GROUPS)
def test_derivatives_are_those_of_the_values(group, engine):
    assert_true_at(*GROUPS[group], engine)


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize("used", [lambda x: x.sqrt() ** 2, lambda x: (x * x).sqrt(), lambda x: (x - 1).log()])
def test_a_nan_on_the_used_side_is_not_hidden(used, engine):
    problem = nb.Problem(lambda x: torch.where(x < 3, used(x), x).sum(), [2.0, 4.0], engine=engine)
    assert not np.isfinite([problem.objective([0.0, 4.0]), problem.gradient([0.0, 4.0])[0]]).all()


def test_a_reduction_to_integers_truncates_each_entry():
    cases = [lambda x: x * (3 * x).sum(dtype=torch.long), lambda x: x * (3 * x).cumsum(0, dtype=torch.long)]
    assert_true_at(GENERIC, cases, "compiled")


@pytest.mark.parametrize("group", ["smooth at zero", "unused branches"])
def test_in_a_dense_stage_too(group):
    with taking("device"):
        assert_true_at(*GROUPS[group], "compiled")


@pytest.mark.parametrize(("engine", "route"), [("compiled", "native"), ("compiled", "device"), ("eager", "native")])
@pytest.mark.parametrize(
    "objective",
    [
        lambda x, c: (c * x).sqrt().sum(),
        lambda x, c: (x * c.square() / 2).pow(0.3).sum(),
        lambda x, c: (c[2] * x.repeat(7) * torch.arange(21)).sum().sqrt() + x.prod(),
        lambda x, c: (c * (x - tensor([0, 0, 0.4])).sqrt()).sum(),
    ],
)
def test_a_param_that_is_zero_acts_as_a_constant_zero(objective, engine, route):
    x, c = [0.3, 0.2, 0.4], tensor([1, 3, 0])
    constant = nb.Problem(lambda x: objective(x, c), [1.0] * 3)
    with taking(route):
        problem = nb.Problem(lambda x, p: objective(x, p["c"]), [1.0] * 3, params={"c": c}, engine=engine)
        assert np.isfinite(constant.gradient(x)).all()
        assert_close(problem.gradient(x), constant.gradient(x))
        assert_close(problem.hessian_matrix(x).toarray(), constant.hessian_matrix(x).toarray())


@pytest.mark.parametrize("route", ["native", "device"])
@pytest.mark.parametrize(
    ("objective", "x"),
    [
        (lambda x: torch.hypot(x[0], x[1]), [1e160, 1]),
        (lambda x: torch.hypot(x[0], x[1]), [3e-170, 4e-170]),
        (lambda x: torch.complex(x[0], x[1]).abs(), [3e200, -4e200]),
        (lambda x: torch.div(tensor(1e300), torch.complex(x[0], x[1])).imag, [3e155, -4e155]),
        (lambda x: x[0] ** -16 + x[1] ** -3, [5e-12, 1e-60]),
        (lambda x: x[0] ** -2 + x[1].rsqrt(), [1e100, 1e-200]),
        (lambda x: x.norm(3), [0, 0]),
    ],
)
def test_nothing_overflows_that_does_not_in_pytorch(objective, x, route):
    with taking(route):
        problem = nb.Problem(objective, [1.0, 2.0])
        np.testing.assert_allclose(problem.objective(x), objective(tensor(x)), rtol=1e-13)
        np.testing.assert_allclose(problem.gradient(x), torch.func.grad(objective)(tensor(x)), rtol=1e-13)
