"""The operators as objects: SciPy, torch, what they cost and what they refuse."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.sparse import identity
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg, eigsh, svds
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nlpbridge as nb
from tests.counting import count_backward_passes, saved_tensors
from tests.curvature.dense import assert_matrix, dense_gauss_newton, dense_hessian, dense_jacobian, mlp, ragged
from tests.curvature.test_matrices import CLASSES, INPUTS, REALS, WEIGHT, Lambda

LOSS = nn.CrossEntropyLoss()
DATA = (INPUTS, CLASSES)
HESSIAN = dense_hessian(mlp(), LOSS, *DATA)
ONES = torch.ones(21, dtype=torch.float64)
every_operator = pytest.mark.parametrize(
    "make",
    [
        nb.curvature.hessian,
        nb.curvature.gauss_newton,
        nb.curvature.fisher,
        lambda model, _, data: nb.curvature.jacobian(model, data[0] if isinstance(data, tuple) else data),
    ],
)


def test_eigsh_cg_and_svds():
    operator = nb.curvature.hessian(mlp(), LOSS, DATA)
    assert isinstance(operator, LinearOperator)
    np.testing.assert_allclose(eigsh(operator, 3, which="LA")[0], np.linalg.eigvalsh(HESSIAN)[-3:])

    damped = nb.curvature.gauss_newton(mlp(), LOSS, DATA) + 0.1 * aslinearoperator(identity(21))
    dense = dense_gauss_newton(mlp(), LOSS, *DATA).numpy() + 0.1 * np.eye(21)
    np.testing.assert_allclose(dense @ cg(damped, np.ones(21), rtol=1e-10)[0], 1)

    found = svds(nb.curvature.jacobian(mlp(), INPUTS[:4]), 1, rng=0)[1]
    np.testing.assert_allclose(found, torch.linalg.svdvals(dense_jacobian(mlp(), INPUTS[:4]))[:1])


def test_products_take_arrays_and_tensors_of_any_dtype():
    operator, expected = nb.curvature.hessian(mlp().float(), LOSS, DATA), HESSIAN.sum(1).float()
    assert operator.dtype == np.float32
    for product in (operator @ ONES, operator.matvec(ONES.long()), operator.rmatvec(ONES), ONES @ operator):
        torch.testing.assert_close(product, expected)
    for vector in (np.ones(21), np.ones(42, dtype=int)[::2], np.broadcast_to(1.0, 21), [1] * 21):
        np.testing.assert_allclose(operator @ vector, expected.numpy(), atol=1e-5)
    np.testing.assert_allclose(operator @ (1j * np.ones(21)), 1j * expected.numpy(), atol=1e-5)
    assert (operator @ np.ones((21, 1))).shape == (21, 1)
    assert (operator @ torch.ones(21, 0)).shape == (21, 0)
    with pytest.raises(ValueError, match="21 rows"):
        operator @ torch.ones(20)


def test_a_product_is_differentiable_in_its_vector():
    operator = nb.curvature.jacobian(mlp(), INPUTS[:1])
    assert torch.autograd.gradcheck(lambda vector: (operator @ vector).mul_(2), ONES.clone().requires_grad_())


@pytest.mark.parametrize(
    "make_data",
    [
        lambda: DataLoader(TensorDataset(*DATA), batch_size=3, shuffle=True),
        lambda: iter(ragged(*DATA)),
        lambda: ((INPUTS[:3], CLASSES[:3]), (INPUTS[3:], CLASSES[3:])),
        lambda: [INPUTS.numpy(), CLASSES.numpy()],
        lambda: ((INPUTS,), CLASSES),
        lambda: ({"input": INPUTS}, CLASSES),
    ],
)
def test_forms_of_data(make_data):
    operator = nb.curvature.hessian(mlp(), LOSS, make_data())
    assert_matrix(operator, HESSIAN)
    assert_matrix(operator, HESSIAN)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_makes_no_difference(mode):
    model = mlp()
    with mode():
        for data in ((INPUTS.clone(), CLASSES.clone()), ragged(*DATA)):
            assert_matrix(nb.curvature.hessian(model, LOSS, data), HESSIAN)


@pytest.mark.parametrize("data", [DATA, ragged(*DATA)])
def test_an_operator_stays_at_the_weights_it_was_made_with(data):
    model = mlp()
    operator = nb.curvature.hessian(model, LOSS, data)
    with torch.no_grad():
        model[0].weight += 1
    assert_matrix(operator, HESSIAN)


@every_operator
def test_the_model_is_left_as_it_was(make):
    model = mlp(nn.BatchNorm1d(3))
    before = copy.deepcopy(model.state_dict())
    operator = make(model, LOSS, DATA)
    assert not (operator @ torch.ones(27)).requires_grad
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


def count_forward_passes(model):
    passes = []
    model.register_forward_hook(lambda *_: passes.append(None))
    return passes


@every_operator
def test_products_on_one_batch_share_one_forward_pass_and_one_graph(make, monkeypatch):
    model = mlp()
    forward = count_forward_passes(model)
    with saved_tensors() as saved:
        operator = make(model, LOSS, DATA)
        operator @ ONES
        saved_before, backward = saved.total, count_backward_passes(monkeypatch)
        for _ in range(10):
            operator @ ONES
        assert (len(forward), saved.total) == (1, saved_before)
        assert 10 <= len(backward) <= 20
        assert saved.alive() > 0
        del operator
        assert saved.alive() == 0


@every_operator
def test_a_loader_runs_once_per_matrix_and_keeps_one_graph_at_a_time(make):
    def most_alive(batches):
        model = mlp()
        operator = make(model, LOSS, [DATA] * batches)
        forward = count_forward_passes(model)
        with saved_tensors() as saved:
            operator @ torch.ones(21, 4)
            assert (len(forward), saved.alive()) == (batches, 0)
        return saved.most_alive

    assert most_alive(10) == most_alive(2)


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, weight):
        return weight * ctx.saved_tensors[0].cos()


def with_weight_decay():
    model = mlp()
    return model, lambda out, y: LOSS(out, y) + sum(weight.square().sum() for weight in model.parameters()), DATA


REFUSED = {
    "model.eval": lambda: (mlp(nn.Dropout()), LOSS, DATA),
    "no trainable parameters": lambda: (mlp().requires_grad_(False), LOSS, DATA),
    "share one dtype": lambda: (mlp().append(nn.Linear(3, 3)), LOSS, DATA),
    "one real tensor": lambda: (mlp(Lambda(lambda x: (x, x))), LOSS, DATA),
    "do not depend": lambda: (mlp(Lambda(torch.detach)), LOSS, DATA),
    "model has no second derivative": lambda: (mlp(Lambda(lambda x: x + OnceDifferentiable.apply(x))), LOSS, DATA),
    "loss has no second derivative": lambda: (mlp(), lambda out, _: OnceDifferentiable.apply(out).sum(), DATA),
    "reduction='mean'": lambda: (mlp(), nn.CrossEntropyLoss(reduction="none"), DATA),
    "one number": lambda: (mlp(), lambda out, y: out - y, (INPUTS, REALS)),
    "reshape the targets": lambda: (mlp(), nn.MSELoss(), (INPUTS, REALS[:, :1])),
    "loss is nan on batch 1": lambda: (mlp(), LOSS, [DATA, (INPUTS * torch.nan, CLASSES)]),
    "no batches": lambda: (mlp(), LOSS, []),
    "mean over nothing": lambda: (mlp(), LOSS, (INPUTS, torch.full((7,), -100))),
    "neither a plain mean nor a sum": lambda: (
        mlp(),
        lambda out, y: nn.CrossEntropyLoss(WEIGHT)(out, y),
        ragged(*DATA),
    ),
    "weight decay": with_weight_decay,
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.parametrize("make", [nb.curvature.hessian, nb.curvature.gauss_newton])
def test_what_would_go_wrong_is_refused_at_once(make, message):
    with pytest.raises(nb.ModelError, match=message):
        make(*REFUSED[message]())


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((torch.sin, LOSS, DATA), "model"),
        ((mlp(), nn.MSELoss, DATA), "loss"),
        ((mlp(), LOSS, INPUTS), "data"),
        ((mlp(), LOSS, TensorDataset(*DATA)), "DataLoader"),
        ((mlp(), LOSS, [INPUTS] * 3), "pair"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(arguments, name):
    with pytest.raises(TypeError, match=name):
        nb.curvature.hessian(*arguments)


def test_a_distribution_is_never_guessed():
    with pytest.raises(nb.ModelError, match="empirical=True"):
        nb.curvature.fisher(mlp(), nn.HuberLoss(), (INPUTS, REALS))
    with pytest.raises(nb.ModelError, match="log-softmax"):
        nb.curvature.gauss_newton(mlp(), nn.NLLLoss(), DATA)


def test_data_that_changes_between_products_is_refused():
    def loader(**options):
        generator = torch.Generator().manual_seed(0)
        return DataLoader(TensorDataset(*DATA), batch_size=4, shuffle=True, generator=generator, **options)

    with pytest.raises(nb.ModelError, match="drop_last"):
        nb.curvature.hessian(mlp(), LOSS, loader(drop_last=True)) @ ONES
    with pytest.raises(nb.ModelError, match="do not shuffle"):
        nb.curvature.jacobian(mlp(), loader()) @ ONES
    in_small_units = mlp()
    in_small_units.register_forward_hook(lambda module, inputs, outputs: 1e-12 * outputs)
    with pytest.raises(nb.ModelError, match="do not shuffle"):
        nb.curvature.jacobian(in_small_units, loader()) @ ONES


@pytest.mark.cuda
def test_products_stay_on_the_models_device(device):
    operator = nb.curvature.hessian(mlp().to(device), LOSS, ragged(*DATA))
    torch.testing.assert_close(operator @ ONES.to(device), HESSIAN.sum(1).to(device))
    np.testing.assert_allclose(operator @ np.ones(21), HESSIAN.sum(1))


def test_other_threads_never_see_the_model_with_other_weights():
    model, seen = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), []
    weights = list(model.parameters())
    outside = SimpleNamespace(model=model)  # as another thread holds it
    model[1].register_forward_hook(lambda *_: seen.append(outside.model[0].weight is weights[0]))
    operator = nb.curvature.gauss_newton(model, nn.MSELoss(), [(torch.ones(4, 2), torch.ones(4, 1))])
    operator @ np.ones(operator.shape[1])
    assert seen and all(seen)
