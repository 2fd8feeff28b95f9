"""Zero data and overflows, against autograd on a spelling that meets neither."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch.autograd.functional import hessian, jacobian
from torch.nn.functional import softplus

import nlpbridge as nb
from tests.compiler.checks import taking, tensor

ROUTES = ["native", "split", "device", "eager"]
POINT = [1.3, 1.0, 0.7]
DOSES = tensor([0.0, 0.1, 1.0, 3.0, 30.0])
TIMES = torch.cat([tensor([-5000, -708.5, -700, -500, -360, 360, 500, 700, 708.5, 5000]), tensor([-2.0, 0.5, 3.0])])

HILL = {
    "quotient": lambda d, c, n: 1 / (1 + (d / c) ** n),
    "product": lambda d, c, n: 1 / (1 + (d * (1 / c)) ** n),
    "two powers": lambda d, c, n: c**n / (c**n + d**n),
    "inverted": lambda d, c, n: 1 - 1 / (1 + (c / d) ** n),
    "negative power": lambda d, c, n: 1 - (1 + (d / c).pow(-n)).reciprocal(),
    "log of a quotient": lambda d, c, n: 1 / (1 + (n * (d / c).log()).exp()),
    "two logs": lambda d, c, n: 1 / (1 + 10 ** (n * (d.log10() - c.log10()))),
    "sigmoid": lambda d, c, n: torch.sigmoid(n * (c.log() - d.log())),
    "root": lambda d, c, n: 1 / (1 + (d / c).sqrt() ** (2 * n)),
}
LOGISTIC = {
    "quotient": (lambda z, n: n / (1 + (-z).exp()), lambda z, n: n * z.sigmoid()),
    "complement": (lambda z, n: 1 - 1 / (1 + n * z.exp()), lambda z, n: (z + n.log()).sigmoid()),
    "inverse": (lambda z, n: (1 + z.exp()) ** -1, lambda z, n: (-z).sigmoid()),
    "base e": (lambda z, n: 1 / (1 + torch.e**z), lambda z, n: (-z).sigmoid()),
    "tanh": (lambda z, n: 1 - 2 / (z.expm1() + 2), lambda z, n: (z / 2).tanh()),
    "sech": (lambda z, n: 1 / z.cosh() ** 2, lambda z, n: 1 - z.tanh() ** 2),
    "root": (lambda z, n: (1 + z.exp()).rsqrt(), lambda z, n: (-softplus(z) / 2).exp()),
    "Richards": (lambda z, n: (1 + z.exp()) ** -n, lambda z, n: (-n * softplus(z)).exp()),
    "Richards, divided": (lambda z, n: 1 / (1 + z.exp()) ** n, lambda z, n: (-n * softplus(z)).exp()),
    "through a log": (lambda z, n: (-z.exp().log1p()).exp(), lambda z, n: (-z).sigmoid()),
    "Gompertz": (lambda z, n: (-n * z.exp()).exp(), lambda z, n: (-n * z.clamp(max=50).exp()).exp()),
    "stacked": (
        lambda z, n: 1 / (1 + torch.stack([z, z - n]).exp().sum(0)),
        lambda z, n: (-z - softplus(-n)).sigmoid(),
    ),
}


def assert_same_derivatives(model, safe_model, data, route, as_param=False):
    def cost(model, x, data):
        return (x[0] * model(x, data) - 0.3).square().sum() + x.prod()

    with taking("native" if route == "eager" else route):
        problem = nb.Problem(
            lambda x, p: cost(model, x, p["data"] if as_param else data),
            POINT,
            params={"data": data},
            engine="eager" if route == "eager" else "compiled",
        )
        found = problem.gradient(POINT), problem.hessian_matrix(POINT).toarray(), problem.hessian_vector(POINT, POINT)
    slopes, curvature = (each(lambda x: cost(safe_model, x, data), tensor(POINT)) for each in (jacobian, hessian))
    for own, expected in zip(found, (slopes, curvature, curvature @ tensor(POINT)), strict=True):
        assert_allclose(own, expected, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("as_param", [False, True])
@pytest.mark.parametrize("name", HILL)
def test_a_dose_of_zero(name, as_param, route):
    def safe(x, doses):
        return torch.cat([tensor([1.0]), 1 / (1 + (doses[1:] / x[1]) ** x[2])])

    assert_same_derivatives(lambda x, doses: HILL[name](doses, x[1], x[2]), safe, DOSES, route, as_param)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", LOGISTIC)
def test_an_exp_that_overflows(name, route):
    models = [lambda x, times, curve=curve: curve(x[1] * times, x[2]) for curve in LOGISTIC[name]]
    assert_same_derivatives(*models, TIMES, route)


@pytest.mark.parametrize("route", ["native", "split", "device"])
def test_a_quotient_of_two_huge_numbers_keeps_its_derivatives(route):
    def model(x, times):
        return x[2] * (x[1] * times).exp() / (1 + (x[1] * times).exp())

    assert_same_derivatives(model, lambda x, t: x[2] * (x[1] * t).sigmoid(), tensor([1.0, 300, 400, 600]), route)


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize("objective", [lambda x: 1 / (1 + 1 / x[0]), lambda x: 1 / (1 + x[0] ** -x[1])])
def test_a_pole_in_the_variables_is_not_taken_for_flat(objective, engine):
    assert nb.Problem(objective, [1.0, 1.0], engine=engine).gradient([0.0, 1.0])[0] != 0
