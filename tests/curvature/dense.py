"""Dense float64 matrices straight from their definitions."""

import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel


def mlp(*ending):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3), *ending).double()


def flat_function(model, inputs):
    """The outputs as a function of the flat trainable parameters, and those parameters."""
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def outputs(flat):
        parts = flat.split([weight.numel() for weight in trainable.values()])
        weights = {name: part.view_as(trainable[name]) for name, part in zip(trainable, parts, strict=True)}
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        with sdpa_kernel(SDPBackend.MATH):
            return torch.func.functional_call(model, weights | buffers, inputs)

    return outputs, torch.cat([weight.detach().reshape(-1) for weight in trainable.values()])


def dense_jacobian(model, inputs, then=lambda outputs: outputs):
    outputs, flat = flat_function(model, inputs)
    return jacobian(lambda at: then(outputs(at)).reshape(-1), flat)


def dense_hessian(model, loss, inputs, targets):
    outputs, flat = flat_function(model, inputs)
    return hessian(lambda at: loss(outputs(at), targets), flat)


def dense_gauss_newton(model, loss, inputs, targets):
    outputs, flat = flat_function(model, inputs)
    at = outputs(flat).detach()
    middle = hessian(lambda out: loss(out, targets), at).reshape(at.numel(), -1)
    rows = dense_jacobian(model, inputs)
    return rows.T @ middle @ rows


def assert_matrix(operator, expected):
    found = operator @ torch.eye(operator.shape[1], dtype=torch.float64)
    assert expected.abs().max() > 1e-6
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def ragged(inputs, targets):
    sizes = [2, 1, len(inputs) - 3]
    return list(zip(inputs.split(sizes), targets.split(sizes), strict=True))
