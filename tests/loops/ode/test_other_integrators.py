"""A message about another library's integrator names odeint."""

import importlib.util

import pytest
import scipy.integrate

import nlpbridge as nb

# Steps that are chosen in Python, and an adjoint method, as torchdiffeq has them.
LIBRARY = """
import torch

def odeint(rate, y):
    return y + (0.1 if rate(y).abs() < 5 else 0.01) * rate(y)

class Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rate, y):
        return y + 0 * rate(y)

    @staticmethod
    def backward(ctx, weight):
        return None, weight

odeint_adjoint = lambda rate, y: Adjoint.apply(rate, y)
"""


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_an_integrator_that_does_not_compile(name, tmp_path):
    (tmp_path / "torchdiffeq").mkdir()
    (tmp_path / "torchdiffeq" / "__init__.py").write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("torchdiffeq", tmp_path / "torchdiffeq" / "__init__.py")
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
    with pytest.warns(nb.PerformanceWarning, match=r"For a differential equation, use nb\.odeint"):
        nb.Problem(lambda k: getattr(library, name)(lambda y: -k * y, 2 * k) ** 2, 1.0)


@pytest.mark.parametrize(
    "integrate",
    [
        lambda k: scipy.integrate.solve_ivp(lambda time, y: -k, (0, 1), [1.0]).y.sum(),
        lambda k: scipy.integrate.odeint(lambda y, time: -k, [1.0], [0, 1]).sum(),
    ],
)
def test_scipys_integrators(integrate):
    with pytest.raises(nb.ModelError, match=r"use nb\.odeint"):
        nb.Problem(integrate, [1.0])
