"""Random programs, built from the operator table and the other kinds of node, against autograd."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.jit import routines
from tests.compiler.checks import ROUTES, Cube, check, random

SIZE = 6
MATRIX, INDEX = random(SIZE, SIZE) / 2, torch.tensor([4, 0, 0, 5, 2, 4])
BAND = MATRIX.tril(1).triu(-1)
EDGES = MATRIX[0, :5].sort().values


def positive(x):
    return x * x + 0.5


def within_one(x):
    return 0.9 * x.tanh()


def truth(x):
    return (x > 0.1).double()


def written(a, b):
    result = a.clone()
    result[1:4] += b[:3].square()
    result[0] = b[5] * result[2].clone()
    return result


def recurrence(a, b):
    state, path = a[0], []
    for k in range(SIZE):
        state = state + 0.3 * (b[k] - state.sin())
        path.append(state)
    return torch.stack(path)


def regular(a, size):
    """Tridiagonal and positive definite."""
    beside = within_one(a).repeat(2)[: size - 1]
    return 3 * torch.eye(size) + beside.diag(1) + beside.diag(-1)


# How each operator of the table is written in PyTorch, with arguments kept inside its domain.
TABLE = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a, b) for name in ("add", "sub", "mul")},
    **{
        name: lambda a, b, name=name: getattr(torch, name)(a)
        for name in ("sin", "cos", "atan", "tanh", "asinh", "erf", "erfc", "sigmoid")
    },
    **{
        name: lambda a, b, name=name: getattr(torch, name)(within_one(a))
        for name in ("square", "exp", "expm1", "log1p", "tan", "asin", "acos", "sinh", "cosh", "atanh")
    },
    **{
        name: lambda a, b, name=name: getattr(torch, name)(a + 0.123) * b
        for name in ("abs", "relu", "floor", "ceil", "trunc", "round")
    },
    **{name: lambda a, b, name=name: getattr(torch, name)(a, b + 0.123) for name in ("maximum", "minimum")},
    **{name: lambda a, b, name=name: getattr(torch, name)(a, b + 0.123) * a for name in ("lt", "le", "eq", "ne")},
    "div": lambda a, b: a / positive(b),
    "sqrt": lambda a, b: positive(a).sqrt(),
    "log": lambda a, b: positive(a).log(),
    "acosh": lambda a, b: (positive(a) + 1).acosh(),
    "safe_sqrt": lambda a, b: torch.stack([a, positive(b)]).norm(dim=0),
    "hypot": lambda a, b: torch.hypot(a, positive(b)),
    "pow": lambda a, b: positive(a) ** within_one(b),
    "atan2": lambda a, b: torch.atan2(a, positive(b)),
    "fmod": lambda a, b: torch.fmod(a + 0.123, positive(b)),
    "softplus": lambda a, b: torch.nn.functional.softplus(within_one(a)),
    "where": lambda a, b: torch.where(a > 0.1, a * b, b.cos()),
    "mask": lambda a, b: a.clamp(-0.456, 0.456) * b,
    "not": lambda a, b: ~(a > 0.1) * b,
    "and": lambda a, b: torch.logical_and(truth(a), truth(b)) * a,
    "or": lambda a, b: torch.logical_or(truth(a), truth(b)) * a,
    "stop_gradient": lambda a, b: a.softmax(0) * b,
    "look_up": lambda a, b: MATRIX[INDEX, (3 * a.sin()).floor().long()] * b,
    "searchsorted": lambda a, b: torch.searchsorted(EDGES, a.contiguous()) * b,
}
STRUCTURE = {
    "roll": lambda a, b: a.roll(1) - b,
    "gather": lambda a, b: a[INDEX] * b,
    "varying gather": lambda a, b: a.view(2, 3).gather(1, (b.view(2, 3) > 0.1) + (a.view(2, 3) > 0.3).long()).view(-1),
    "varying index": lambda a, b: a[torch.bucketize(b.contiguous(), EDGES, right=True)] * b,
    "varying edges": lambda a, b: torch.searchsorted(a + MATRIX[3], b.contiguous()) * a,
    "argmax": lambda a, b: a * b[(a + MATRIX[1]).argmax()[None]],
    "scatter maximum": lambda a, b: b.scatter_reduce(0, INDEX, a + MATRIX[1], "amax"),
    "scatter minimum": lambda a, b: b.scatter_reduce(0, INDEX, a + MATRIX[1], "amin", include_self=False),
    "scatter": lambda a, b: b.index_add(0, INDEX, a),
    "concatenate": lambda a, b: torch.cat([a[3:], b[:2], MATRIX[0, :1]]),
    "broadcast": lambda a, b: (a.view(2, 3) * b[:3]).T.reshape(-1),
    "write": written,
    "sum": lambda a, b: a.sum().sin() * b,
    "wide sum": lambda a, b: (a[:, None] * b).cos().mean().exp() * b,
    "cumsum": lambda a, b: a.cumsum(0),
    "product": lambda a, b: within_one(a).prod() + b,
    "recurrence": recurrence,
    "dense matrix": lambda a, b: MATRIX @ a,
    "sparse matrix": lambda a, b: a @ BAND,
    "batched network": lambda a, b: ((a.view(3, 2) @ MATRIX[:2]).tanh() @ MATRIX[:, :2]).reshape(-1),
    "network in a loop": lambda a, b: torch.cat([(row @ b.view(2, 3)).sin() @ MATRIX[:3, :2] for row in a.view(3, 2)]),
    "varying product": lambda a, b: ((a.view(3, 2) @ b.view(2, 3)).sin() @ a.view(3, 2)).reshape(-1),
    "solve": lambda a, b: torch.linalg.solve(4 * torch.eye(2) + within_one(a[:4]).view(2, 2), b.view(2, 3)).reshape(-1),
    "scalar solve": lambda a, b: torch.linalg.solve(regular(a, 5), b[:5])[INDEX % 5],
    "staged solve": lambda a, b: torch.linalg.solve(regular(a, 9), b.repeat(2)[:9])[:SIZE],
    "inverse": lambda a, b: torch.linalg.inv(regular(a, 9))[0, :SIZE] * b,
    "determinants": lambda a, b: torch.logdet(regular(a, 9)) * b + torch.det(regular(b, 9) / 3),
    "cholesky solve": lambda a, b: torch.cholesky_solve(b.repeat(2)[:9, None], torch.linalg.cholesky(regular(a, 9)))[
        3:, 0
    ],
    "density": lambda a, b: (
        torch.distributions.MultivariateNormal(b.repeat(2)[:9], regular(a, 9)).log_prob(torch.ones(9)) * b
    ),
    "triangular solve": lambda a, b: torch.linalg.solve_triangular(regular(a, 3), b.view(3, 2), upper=True).reshape(-1),
    "exponential": lambda a, b: torch.linalg.matrix_exp(within_one(a[:4]).view(2, 2) * b[0].sin()).view(4)[INDEX % 4],
    "few lanes": lambda a, b: torch.linalg.cholesky(torch.eye(SIZE) + positive(a[0]) * MATRIX @ MATRIX.T) @ b,
    "fft": lambda a, b: torch.fft.fft(a.view(2, 3)).real.reshape(-1),
    "sort": lambda a, b: (a + MATRIX[1]).sort().values,
    "lgamma": lambda a, b: positive(a).lgamma(),
    "custom": lambda a, b: Cube.apply(within_one(a)),
}
OPERATIONS = TABLE | STRUCTURE


def test_every_operator_of_the_table_is_drawn():
    assert set(TABLE) == set(OPERATORS)


def run(program, x):
    values = [x[:SIZE], x[SIZE:], x[3 : 3 + SIZE] * MATRIX[2]]
    for name, first, second in program:
        values.append(OPERATIONS[name](values[-1 - first % len(values)], values[-1 - second % len(values)]))
    return torch.cat([values[-1], values[-2][:2]])


@pytest.mark.parametrize("route", ["native", "unoptimised", "device"])
def test_each_operator(route):
    def rows(x):
        return torch.cat([operation(x[:SIZE], x[SIZE:]) for operation in TABLE.values()])

    check(rows, random(2 * SIZE, seed=3), random(2 * SIZE, seed=4), route=route)


names = st.sampled_from(sorted(TABLE)) | st.sampled_from(sorted(STRUCTURE))
programs = st.lists(st.tuples(names, st.integers(0, 2), st.integers(0, 8)), min_size=3, max_size=9)


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "unoptimised"])
@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(program=programs, seed=st.integers(0, 1000))
def test_random_program(route, program, seed):
    points = random(2, 2 * SIZE, seed=seed)
    assume(all(np.abs(run(program, x).numpy()).max() < 1e3 for x in points))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routines, "INTERPRETED_UP_TO", -1)  # programs this small would run the passes as Python
        check(lambda x: run(program, x), *points, route=route, tolerance=1e-7)
