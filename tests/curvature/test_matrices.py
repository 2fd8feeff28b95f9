"""Every operator equals its dense definition."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import nlpbridge as nb
from tests.curvature.dense import assert_matrix, dense_gauss_newton, dense_hessian, dense_jacobian, mlp, ragged

generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(7, 2, dtype=torch.float64, generator=generator)
REALS = torch.randn(7, 3, dtype=torch.float64, generator=generator)
CHANCES = REALS.sigmoid()
CLASSES = torch.tensor([0, 2, 1, 1, 0, 2, 2])
WEIGHT = torch.tensor([0.5, 2.0, 1.25], dtype=torch.float64)


class Quartic(nn.MSELoss):
    def forward(self, outputs, targets):
        return super().forward((outputs - targets) ** 2, torch.zeros_like(targets))


def log_cosh(outputs, targets, reduction):
    return getattr((outputs - targets).cosh().log().sum(1), reduction)()


# name: (the loss given its reduction, the model's last layers, targets)
LOSSES = {
    "mse": (nn.MSELoss, [], REALS),
    "mse function": (partial(partial, functional.mse_loss), [], REALS),
    "cross-entropy": (nn.CrossEntropyLoss, [], CLASSES),
    # Class 1 is all that the second ragged batch holds.
    "cross-entropy, options": (partial(nn.CrossEntropyLoss, WEIGHT, ignore_index=1, label_smoothing=0.2), [], CLASSES),
    "cross-entropy, soft": (partial(nn.CrossEntropyLoss, WEIGHT, label_smoothing=0.1), [], CHANCES),
    "cross-entropy function": (partial(partial, functional.cross_entropy, weight=WEIGHT), [], CLASSES),
    "logits": (nn.BCEWithLogitsLoss, [], CHANCES),
    "logits, options": (partial(nn.BCEWithLogitsLoss, WEIGHT, pos_weight=WEIGHT.flip(0)), [], CHANCES),
    "probabilities": (partial(nn.BCELoss, WEIGHT), [nn.Sigmoid()], CHANCES),
    "huber": (nn.HuberLoss, [], REALS),
    "subclass": (Quartic, [], REALS),
    "function": (partial(partial, log_cosh), [], REALS),
}
both_reductions = pytest.mark.parametrize("reduction", ["mean", "sum"])


@both_reductions
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("operator", "dense"), [(nb.curvature.hessian, dense_hessian), (nb.curvature.gauss_newton, dense_gauss_newton)]
)
def test_one_batch_and_ragged_batches(operator, dense, name, reduction):
    make_loss, ending, targets = LOSSES[name]
    model, loss = mlp(*ending), make_loss(reduction=reduction)
    expected = dense(model, loss, INPUTS, targets)
    assert_matrix(operator(model, loss, (INPUTS, targets)), expected)
    assert_matrix(operator(model, loss, ragged(INPUTS, targets)), expected)


@both_reductions
def test_nll_counts_the_log_softmax_as_part_of_the_loss(reduction):
    options = {"weight": WEIGHT, "ignore_index": 1, "reduction": reduction}
    arguments = mlp(nn.LogSoftmax(1)), nn.NLLLoss(**options), ragged(INPUTS, CLASSES)
    on_logits = mlp(), nn.CrossEntropyLoss(**options), INPUTS, CLASSES
    assert_matrix(nb.curvature.gauss_newton(*arguments), dense_gauss_newton(*on_logits))
    assert_matrix(nb.curvature.hessian(*arguments), dense_hessian(*on_logits))


def test_weighted_squared_error():
    loss = partial(functional.mse_loss, weight=CHANCES)
    assert_matrix(
        nb.curvature.gauss_newton(mlp(), loss, (INPUTS, REALS)), dense_gauss_newton(mlp(), loss, INPUTS, REALS)
    )


def test_classes_at_many_positions_in_batches_of_different_lengths():
    torch.manual_seed(0)
    model, loss = nn.Conv1d(2, 3, 1).double(), nn.CrossEntropyLoss()
    inputs, targets = INPUTS.T[None], CLASSES[None]
    batches = [(inputs[..., :2], targets[:, :2]), (inputs[..., 2:], targets[:, 2:])]
    assert_matrix(nb.curvature.gauss_newton(model, loss, batches), dense_gauss_newton(model, loss, inputs, targets))


def expected_outer_product(model, log_chances):
    """Σ p ∇log p ∇log pᵀ over every outcome of every sample."""
    scores = dense_jacobian(model, INPUTS, log_chances)
    return scores.T @ (log_chances(model(INPUTS)).detach().exp().reshape(-1, 1) * scores)


@pytest.mark.parametrize(
    ("loss", "ending"),
    [
        (nn.CrossEntropyLoss(), []),
        (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.3), []),
        (nn.NLLLoss(), [nn.LogSoftmax(1)]),
    ],
)
def test_categorical_fisher_is_the_expectation_over_all_classes(loss, ending):
    expected = expected_outer_product(mlp(), lambda logits: logits.log_softmax(1)) / 7
    assert_matrix(nb.curvature.fisher(mlp(*ending), loss, ragged(INPUTS, CLASSES)), expected)


def test_fisher_leaves_out_ignored_targets():
    kept = CLASSES != 1
    expected = dense_gauss_newton(mlp(), nn.CrossEntropyLoss(), INPUTS[kept], CLASSES[kept])
    assert_matrix(nb.curvature.fisher(mlp(), nn.CrossEntropyLoss(ignore_index=1), (INPUTS, CLASSES)), expected)


@pytest.mark.parametrize(("loss", "ending"), [(nn.BCEWithLogitsLoss, []), (nn.BCELoss, [nn.Sigmoid()])])
def test_bernoulli_fisher_is_the_expectation_over_both_outcomes(loss, ending):
    expected = expected_outer_product(mlp(), lambda logits: functional.logsigmoid(torch.stack([logits, -logits])))
    assert_matrix(nb.curvature.fisher(mlp(*ending), loss(reduction="sum"), (INPUTS, CHANCES)), expected)


def test_gaussian_fisher():
    rows = dense_jacobian(mlp(), INPUTS)
    assert_matrix(nb.curvature.fisher(mlp(), nn.MSELoss(), (INPUTS, REALS)), 2 * rows.T @ rows / 21)


@pytest.mark.parametrize(
    ("name", "count"), [("mse", 21), ("cross-entropy", 7), ("logits, options", 21), ("function", 7)]
)
def test_empirical_fisher_is_the_mean_outer_product_of_sample_gradients(name, count):
    make_loss, _, targets = LOSSES[name]
    summed = make_loss(reduction="sum")
    rows = dense_jacobian(mlp(), INPUTS, lambda out: torch.stack([summed(out[[k]], targets[[k]]) for k in range(7)]))
    for data in ((INPUTS, targets), ragged(INPUTS, targets)):
        assert_matrix(nb.curvature.fisher(mlp(), summed, data, empirical=True), rows.T @ rows)
        assert_matrix(
            nb.curvature.fisher(mlp(), make_loss(reduction="mean"), data, empirical=True), rows.T @ rows / count
        )


def test_saturated_probabilities_give_no_nan():
    operator = nb.curvature.gauss_newton(
        nn.Sequential(nn.Linear(2, 3), nn.Sigmoid()), nn.BCELoss(), (1e4 * INPUTS, CHANCES)
    )
    assert (operator @ torch.ones(9)).isfinite().all()


@pytest.mark.parametrize("inputs", [INPUTS, INPUTS.numpy(), list(INPUTS.split(3)), ragged(INPUTS, REALS)])
def test_jacobian_and_its_transpose(inputs):
    operator, expected = nb.curvature.jacobian(mlp(), inputs), dense_jacobian(mlp(), INPUTS)
    assert_matrix(operator, expected)
    assert_matrix(operator.T, expected.T)


class Lambda(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def tied_frozen_and_unused():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    first.bias.requires_grad_(False)
    return Lambda(lambda x, a, b, _: b(a(x).sin()), first, second, nn.Linear(1, 1))


def force(x, energy):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(energy(x).sin().sum(), x, create_graph=True)[0]


def equilibrium(x, layer):
    return nb.fixed_point(lambda z: 0.5 * torch.tanh(layer(z) + x), torch.zeros_like(x), tol=1e-14)


MODELS = {
    "tied, frozen and unused": tied_frozen_and_unused,
    "conv1d": lambda: nn.Sequential(
        nn.Conv1d(2, 2, 2, padding=2, groups=2), nn.Tanh(), nn.Conv1d(2, 1, 2, 2, dilation=2)
    ),
    "conv2d": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2)),
        nn.Conv2d(1, 2, 2, padding=1, bias=False),
        nn.MaxPool2d(2),
        nn.Conv2d(2, 2, 1).requires_grad_(False),
        nn.Tanh(),
        nn.Conv2d(2, 1, 1, padding="same"),
    ),
    "gradient of a convolution": lambda: Lambda(
        force, nn.Sequential(nn.Conv1d(2, 2, 2), nn.Tanh(), nn.Conv1d(2, 1, 2))
    ),
    "vmap of a convolution": lambda: Lambda(lambda x, conv: torch.vmap(conv)(x[None])[0].sin(), nn.Conv1d(2, 2, 2)),
    "batch norm": lambda: nn.Sequential(nn.Conv1d(2, 2, 2), nn.BatchNorm1d(2), nn.Tanh()),
    "lstm": lambda: Lambda(lambda x, lstm: lstm(x)[0], nn.LSTM(4, 1, batch_first=True)),
    "attention": lambda: Lambda(
        lambda x, layer: layer(*[x[..., :2]] * 3, need_weights=False)[0], nn.MultiheadAttention(2, 1, batch_first=True)
    ),
    "fixed point": lambda: Lambda(equilibrium, nn.Conv1d(2, 2, 1)),
}


@pytest.mark.parametrize("name", MODELS)
def test_kinds_of_model(name):
    torch.manual_seed(0)
    model, loss, inputs = MODELS[name]().double(), nn.MSELoss(), torch.randn(3, 2, 4, dtype=torch.float64)
    data = inputs, torch.randn_like(model(inputs))
    expected = dense_hessian(model, loss, *data)
    assert_matrix(nb.curvature.hessian(model, loss, data), expected)
    assert_matrix(nb.curvature.gauss_newton(model, loss, data), dense_gauss_newton(model, loss, *data))
    in_float32 = nb.curvature.hessian(model.float(), loss, data) @ torch.ones(len(expected))
    torch.testing.assert_close(in_float32, expected.sum(1).float(), rtol=1e-3, atol=1e-4)
