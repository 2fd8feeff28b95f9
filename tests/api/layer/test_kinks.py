"""A Layer whose solution lies on kinks: the true gradient where they are lifted, and a refusal elsewhere."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nlpbridge as nb

RANDOM = np.random.default_rng(0)
A = torch.tensor(RANDOM.normal(size=(8, 3)))
ROUTES = pytest.mark.parametrize("arguments", [{}, {"callback": lambda state: None}], ids=["in a batch", "alone"])


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def gradients(x, inputs):
    return torch.autograd.grad((x + 1).sin().sum(), inputs, retain_graph=True)


def shrunk(y, threshold):
    return y.sign() * (y.abs() - threshold).relu()


def distance(x, p):
    return 0.5 * (x - p["y"]).square().sum()


@ROUTES
def test_a_soft_threshold_about_a_moving_centre(arguments):
    def objective(x, p):
        return distance(x, p) + p["weight"] * (x - p["centre"]).abs().sum() + 0.0 * x.sum()

    params = {"y": leaf([[1.5, 0.2, 0.1], [-2.0, 0.9, -0.3]]), "weight": leaf(0.5), "centre": leaf([0.1, 0.0, 0.1])}
    layer = nb.Layer(nb.Problem(objective, np.ones(3), params=params | {"y": np.ones(3)}), **arguments)
    found, true = layer(params), params["centre"] + shrunk(params["y"] - params["centre"], params["weight"])
    assert_close(found, true)
    assert_close(*(gradients(x, list(params.values())) for x in (found, true)))


@ROUTES
def test_the_gradient_in_a_weight_that_is_zero(arguments):
    def objective(x, p):
        return distance(x, p) + (p["weights"] * F.relu((x - p["centre"]).abs() - 0.1)).sum()

    params = {"y": leaf([1.5, -0.9, 0.2]), "weights": leaf([0.0, 0.0, 0.5]), "centre": leaf([0.1, 0.2, 0.0])}
    nb.Layer(nb.Problem(objective, np.ones(3), params=params), **arguments)(params).sum().backward()
    assert params["weights"].grad.tolist() == pytest.approx([-1, 1, 0])
    assert params["centre"].grad.tolist() == pytest.approx([0, 0, 1])


@ROUTES
def test_exact_zeros_with_a_closed_over_weight_and_a_learnt_bound(arguments):
    weight, upper, y = leaf(0.5), leaf(0.8), leaf([[1.5, 0.2, 0.0], [-2.0, 0.9, -0.3]])
    problem = nb.Problem(
        lambda x, p: distance(x, p) + weight * x.abs().sum(), np.zeros(3), upper=upper, params={"y": np.ones(3)}
    )
    found, true = nb.Layer(problem, **arguments)(y), shrunk(y, weight).clamp(max=upper)
    assert torch.equal(found == 0, true == 0)
    assert_close(*(gradients(x, [y, weight, upper]) for x in (found, true)))


@ROUTES
@pytest.mark.parametrize("radius", [0.3, 50.0])
@pytest.mark.parametrize(
    "loss",
    [lambda r: r.abs().sum(), lambda r: r.abs().max(), lambda r: F.relu(r.abs() - 0.2).sum()],
    ids=["l1", "minimax", "nested"],
)
def test_against_finite_differences(loss, radius, arguments):
    random = np.random.default_rng(1)
    params = {"A": A.clone().requires_grad_(), "b": leaf(random.normal(size=8)), "radius": leaf(radius)}
    problem = nb.Problem(
        lambda x, p: loss(p["A"] @ x - p["b"]) + 0.1 * x.square().sum(),
        np.zeros(3),
        params=params,
        constraints=nb.Constraint(lambda x, p: x.abs().sum() - p["radius"], upper=0),
    )
    layer = nb.Layer(problem, **arguments)
    moves = {name: torch.tensor(random.normal(size=value.shape)) for name, value in params.items()}
    above, below = (
        (layer({name: value.detach() + step * moves[name] for name, value in params.items()}) + 1).sin().sum()
        for step in (1e-6, -1e-6)
    )
    found = gradients(layer(params), list(params.values()))
    slope = sum((part * move).sum() for part, move in zip(found, moves.values(), strict=True))
    assert slope.item() == pytest.approx((above - below).item() / 2e-6, rel=1e-5)


@ROUTES
@pytest.mark.parametrize("kink", [torch.abs, torch.relu])
@pytest.mark.parametrize("y", [[0.5], [0.5, 2.0], [0.3, 0.5]])
def test_at_the_threshold_itself_it_warns(y, kink, arguments):
    problem = nb.Problem(lambda x, p: distance(x, p) + 0.5 * kink(x).sum(), np.ones(len(y)), params={"y": y})
    with pytest.warns(RuntimeWarning, match="one side only"):
        nb.Layer(problem, **arguments)(leaf(y)).sum().backward()
    nb.Layer(problem, **arguments)(beside := leaf(np.add(y, 1e-9))).sum().backward()
    assert beside.grad.tolist() == pytest.approx(np.greater_equal(y, 0.5) * 1.0)


@pytest.mark.parametrize(
    ("penalty", "engine", "arguments"),
    [
        (lambda x: x.abs().sum(), "eager", {}),
        (lambda x: x.abs().sum(), "auto", {"solver": "L-BFGS-B"}),
        (lambda x: x.norm(), "auto", {}),
        (lambda x: x.abs().clamp(max=1).sum(), "auto", {}),
    ],
)
def test_exactly_on_a_kink_that_stays_it_refuses(penalty, engine, arguments):
    problem = nb.Problem(lambda x, p: distance(x, p) + penalty(x), np.zeros(2), params={"y": [1.0, 1.0]}, engine=engine)
    layer = nb.Layer(problem, **arguments)
    with pytest.raises(nb.ModelError, match="kink"):
        layer(leaf([0.0, 0.0])).sum().backward()
    assert gradients(layer(y := leaf([3.0, 4.0])), y)[0].abs().min() > 0


def test_a_kink_in_a_variable_that_a_constraint_holds_does_no_harm():
    problem = nb.Problem(
        lambda x, p: distance(x, p) + x[0].abs().sin(),
        np.zeros(2),
        params={"y": [1.0, 1.0]},
        constraints=nb.Constraint(lambda x, p: x[0], equals=0),
    )
    nb.Layer(problem)(y := leaf([2.0, 3.0])).sum().backward()
    assert y.grad.tolist() == pytest.approx([0, 1])
