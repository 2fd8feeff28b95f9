"""Values that leave PyTorch's graph give true derivatives or a clear error, on either engine and behind a branch."""

import math
import random as python_random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nlpbridge as nb
from tests.compiler.capture.checks import ELSEWHERE, START, assert_true_derivatives, constrained

pytestmark = pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
ways = pytest.mark.parametrize("way", ["compiled", "eager", "behind a branch"])


def written(way, rows):
    """The function, and the engine to give it to. The start does not take the branch."""
    if way != "behind a branch":
        return rows, way
    return lambda x: x**3 if x[0] > 0 else rows(x), "auto"


def without_gradients(x):
    with torch.no_grad():
        size = x.norm()
    return x / size


def hooked(x):
    squares = x**2
    if squares.requires_grad:
        squares.register_hook(lambda gradient: gradient / 2)
    return squares * x


# Each as it is written, and as it is meant.
REPAIRED = {
    "detach": (lambda x: x.detach() * x.data, lambda x: x**2),
    "no_grad": (without_gradients, lambda x: x / x.norm()),
    "hook": (hooked, lambda x: x**3),
    "tensor of entries": (lambda x: torch.tensor([x[0] ** 2, *x[1:]]), lambda x: torch.cat([x[:1] ** 2, x[1:]])),
    "new_tensor": (lambda x: x.new_tensor([entry**3 for entry in x]), lambda x: x**3),
    "linspace": (lambda x: torch.linspace(0, 5 * x[0], 6) * x, lambda x: torch.arange(6) * x[0] * x),
    "no create_graph": (lambda x: torch.autograd.grad((x**3).sum(), x)[0], lambda x: 3 * x**2),
}


@ways
@pytest.mark.parametrize("name", REPAIRED)
def test_a_cut_that_can_be_repaired_is(name, way):
    rows, meaning = REPAIRED[name]
    assert_true_derivatives(constrained(*written(way, rows)), written(way, meaning)[0])


def test_a_fill_value_keeps_its_derivative():
    assert_true_derivatives(constrained(lambda x: torch.full((6,), x[0]) * x), lambda x: x[0] * x)


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_numpy_constants_on_either_side(engine):
    numbers = np.arange(1.0, 7.0)
    problem = constrained(lambda x: x**2 * numbers + numbers / x.exp() + np.eye(6) @ x, engine)
    assert_true_derivatives(problem, lambda x: (x**2 + 1 / x.exp()) * torch.tensor(numbers) + x)


ESCAPES = {
    "item": lambda x: x[0].item() * x,
    "float": lambda x: float(x[0]) * x,
    "math": lambda x: math.sin(x[0]) * x,
    "ufunc": lambda x: np.sin(x) * x,
    "numpy": lambda x: torch.from_numpy(np.sin(x.detach().numpy())) * x,
    "dlpack": lambda x: torch.from_numpy(np.sin(np.from_dlpack(x.detach()))) * x,
    "tolist": lambda x: x.tolist()[0] * x,
    "legacy constructor": lambda x: torch.DoubleTensor([x[0]]) * x,
    "randn": lambda x: x + torch.randn(6),
    "dropout": lambda x: F.dropout(x, 0.5),
}


@ways
@pytest.mark.parametrize("name", ESCAPES)
def test_any_other_is_refused_with_its_line_and_a_fix(name, way):
    line, fix = ESCAPES[name].__code__.co_firstlineno, "eval" if name in ("randn", "dropout") else "torch functions"
    with pytest.raises(nb.ModelError, match=rf"constraint 'rows'.*test_leaving_the_graph.py:{line}\b.*{fix}"):
        constrained(*written(way, ESCAPES[name])).jacobian(ELSEWHERE)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_randomness_that_pytorch_cannot_see_is_refused(engine):
    with pytest.raises(nb.ModelError, match="random numbers"):
        constrained(lambda x: x * python_random.random(), engine)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_tensor_from_outside_is_not_written_to(engine):
    buffer, layer = torch.zeros(6, dtype=torch.float64), nn.Linear(5, 1).double()
    weights = nn.utils.parameters_to_vector(layer.parameters())
    for write in (buffer.copy_, lambda x: nn.utils.vector_to_parameters(x, layer.parameters())):
        with pytest.raises(nb.ModelError, match="made outside the function"):
            constrained(lambda x, write=write: [write(x), x][1], engine)
    assert not buffer.any() and torch.equal(weights, nn.utils.parameters_to_vector(layer.parameters()))


class SineInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class OnceDifferentiable(SineInNumpy):
    backward = staticmethod(torch.autograd.function.once_differentiable(SineInNumpy.backward))


class WrongBackward(SineInNumpy):
    backward = staticmethod(lambda ctx, gradient: gradient)


class SineWithSetUp(SineInNumpy):
    @staticmethod
    def forward(x, factor=1.0):
        return torch.from_numpy(factor * np.sin(x.detach().numpy()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, gradient):
        return SineInNumpy.backward(ctx, gradient), None


@ways
@pytest.mark.parametrize(
    "sine",
    [lambda x: SineInNumpy.apply(x), lambda x: SineWithSetUp.apply(x), SineInNumpy.apply, SineWithSetUp.apply],
    ids=["plain", "setup_context", "bound early", "both"],
)
def test_a_custom_function_may_leave_pytorch(sine, way):
    problem = constrained(*written(way, lambda x: sine(x) * x))
    assert_true_derivatives(problem, written(way, lambda x: x.sin() * x)[0])


def test_no_grad_does_not_silently_cut_a_custom_function():
    repaired = torch.no_grad()(lambda x: SineInNumpy.apply(x))
    for way in ("compiled", "eager"):
        assert_true_derivatives(constrained(repaired, way), torch.sin)
    with pytest.raises(nb.ModelError, match="no_grad"):
        constrained(*written("behind a branch", torch.no_grad()(SineInNumpy.apply))).jacobian(ELSEWHERE)


def test_pytorch_is_left_unpatched():
    owners = torch.autograd.Function, type(torch.autograd.Function), torch.Tensor
    before = [dict(vars(owner)) for owner in owners], torch.cond
    constrained(SineInNumpy.apply).jacobian(START)
    assert ([dict(vars(owner)) for owner in owners], torch.cond) == before


@ways
def test_a_wrong_custom_backward_is_refused(way):
    with pytest.raises(nb.ModelError, match="WrongBackward has a gradient"):
        constrained(*written(way, WrongBackward.apply)).jacobian(ELSEWHERE)


@ways
def test_a_custom_function_that_is_differentiable_once_gives_no_hessian(way):
    problem = constrained(*written(way, lambda x: OnceDifferentiable.apply(x) * x))
    x = np.array(ELSEWHERE)
    np.testing.assert_allclose(problem.jacobian_matrix(x).diagonal(), np.sin(x) + x * np.cos(x))
    with pytest.raises(nb.ModelError, match="limited-memory"):
        problem.hessian_matrix(x, np.ones(6))


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda state: state["number"], lambda state: state.update(number=3.0)),
        (lambda state: state["tensor"], lambda state: state.update(tensor=torch.tensor(3.0))),
        (lambda state: state["tensor"], lambda state: state["tensor"].data.fill_(3.0)),
        (lambda state: state["tensor"].item(), lambda state: state["tensor"].fill_(3.0)),
        (lambda state: torch.from_numpy(state["array"]), lambda state: state["array"].fill(3.0)),
    ],
    ids=["number", "rebound", "through data", "item", "numpy"],
)
def test_the_next_solve_sees_changed_python_state(read, change, engine):
    state = {"number": 2.0, "tensor": torch.tensor(2.0), "array": np.full(6, 2.0)}
    problem = nb.Problem(lambda x: (x - read(state)).square().sum(), START, engine=engine)
    np.testing.assert_allclose(problem.solve("BFGS").x, 2, atol=1e-6)
    change(state)
    np.testing.assert_allclose(problem.solve("BFGS").x, 3, atol=1e-6)


def test_a_param_that_was_zero_does_not_hide_a_change():
    state = {"slope": 1.0}
    problem = nb.Problem(lambda x, p: p["weight"] * state["slope"] * x, 0.5, lower=0, upper=1, params={"weight": 0.0})
    state["slope"] = -1.0  # at the stale optimum, 0, the value is the same
    assert problem.solve("L-BFGS-B", params={"weight": 1.0}).x == 1


def test_a_change_that_cannot_be_compiled_is_refused_every_time():
    state = {"function": torch.sin}
    problem = constrained(lambda x: state["function"](x), "compiled")
    state["function"] = lambda x: x if x[0] > 0 else -x
    for _ in range(2):
        with pytest.raises(nb.ModelError, match="cannot be compiled"):
            problem.refresh()
