"""Look-ups by a varying index, searches and scattered extremes: native, with exact patterns, and as in PyTorch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nlpbridge as nb
from tests.compiler.checks import assert_close, check, random, taking, tensor

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

TABLE, EDGES, GROUPS = random(3, 4, 3), tensor([-1.0, -0.2, 0.0, 0.0, 0.7]), torch.tensor([0, 2, 2, 0, 2, 2])
MAP = nb.Interpolant([[-2.0, -0.5, 0, 1], [-1.0, 0, 2]], TABLE[0])


def three(x):
    return (x > -0.4).long() + (x > 0.4)


def reads(table, x):
    k = three(x)
    return [
        table[k[:2]],
        table[:, k[:2] - 3],
        table[k[:2, None], :, k[3:]],
        table[:, GROUPS[:2], k[:2]],
        table[TABLE[:, :, 0] > 1, k[:1]],
        table.gather(-2, k.view(2, 1, 3)),
        table.index_select(1, k[:2]),
        table.take(5 * k - 2),
        F.embedding(k.view(2, 3), table[0]),
    ]


def simulation(x):
    states = [x[0]]
    for k in range(5):
        states.append(states[-1] + MAP(states[-1], x[k + 1]) / 4 + TABLE[k % 3, 0].take(three(states[-1])))
    return states


CASES = {
    "constant table": lambda x: [part * x[0] ** 2 for part in reads(TABLE, x)],
    "varying table": lambda x: reads(TABLE * x[:, None].mul(x).view(3, 4, 3), x),
    "complex table": lambda x: [torch.view_as_real(torch.complex(EDGES, EDGES.cos())[three(x)] * x)],
    "searches": lambda x: [
        torch.searchsorted(EDGES, x) * x,
        torch.searchsorted(TABLE[0, :2].sort().values, x.view(2, 3), side="right") * x[0],
        torch.searchsorted(x.view(2, 3), x.roll(2).view(2, 3)) * x[1],
        torch.bucketize(x, x.cumsum(0), right=True) * torch.searchsorted(x, 0.1) * x,
    ],
    "places": lambda x: [x.view(2, 3).argmax(keepdim=True) * x, x.view(2, 3).min(0).indices * x[:3]],
    "scatters": lambda x: [
        *(
            x.cos().scatter_reduce(0, GROUPS, x, how, include_self=own)
            for how in ("amax", "amin")
            for own in (False, True)
        ),
        x.view(2, 3).sin().scatter_reduce(1, GROUPS.view(2, 3), x.view(2, 3), "prod"),
        x.view(3, 2).cos().index_reduce(0, GROUPS[:3], x.view(3, 2), "amax"),
    ],
    "interpolant": lambda x: [MAP(x[:3], x[3:]), *simulation(x)],
}


def joined(name):
    return lambda x: torch.cat([part.reshape(-1) for part in CASES[name](x)])


@pytest.mark.parametrize("route", ["native", "device"])
@pytest.mark.parametrize("name", CASES)
def test_against_autograd(name, route):
    problem = check(joined(name), *random(2, 6, seed=5), route=route)
    assert route == "device" or not problem._model.engine.program.stages


def as_constraint(rows, x0, **keywords):
    return nb.Problem(None, x0, constraints=nb.Constraint(rows, upper=np.inf), **keywords)


@pytest.mark.parametrize("route", ["native", "device"])
@pytest.mark.parametrize("right", [False, True])
def test_a_search_at_the_edges_themselves(right, route):
    edges = torch.cat([tensor([-math.inf]), EDGES, tensor([math.inf])])
    x = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), tensor([math.nan])])

    def rows(x):
        return torch.bucketize(x, edges, right=right).double()

    with taking(route):
        assert_close(as_constraint(rows, torch.zeros_like(x)).constraints(x.numpy()), rows(x))


@pytest.mark.parametrize("route", ["native", "device"])
@pytest.mark.filterwarnings("ignore:.*has a gradient of zero")
@pytest.mark.parametrize("varies", [False, True])
def test_an_index_out_of_range_gives_nan(varies, route):
    def rows(x):
        return (TABLE[0] + x[0].sign() if varies else TABLE[0] + 1)[1:2, x.long()]

    with taking(route):
        found = as_constraint(rows, torch.full((8,), 0.5)).constraints([2.5, -3.5, 3, -4, 1e300, -1e18, math.nan, 0])
    np.testing.assert_array_equal(
        found, (TABLE[0, 1] + 1)[[2, 0, 0, 0, 0, 0, 0, 0]] * tensor([1, 1, *[math.nan] * 5, 1])
    )


def test_a_pattern_holds_only_what_an_index_can_reach():
    problem = as_constraint(lambda x: x[:, 1:].gather(1, three(x[:, :1])), random(50, 4))
    rows, cols = problem.jacobianstructure()
    assert len(rows) == 150 and (cols // 4 == rows).all() and (cols % 4 > 0).all()
    problem = as_constraint(lambda x: x.new_zeros(3).scatter_reduce(0, GROUPS, x, "amax"), random(6))
    assert sorted(zip(*problem.jacobianstructure(), strict=True)) == sorted(zip(GROUPS.tolist(), range(6), strict=True))


def test_an_entry_that_is_not_picked_may_be_nan():
    problem = as_constraint(lambda x: x.sqrt()[x.argmax()], [1.0, 2.0, 3.0])
    assert_close(problem.jacobian_matrix([-1.0, 4.0, 0.0]).toarray(), [[0, 0.25, 0]])


def test_an_integer_param_as_the_index():
    def objective(x, p):
        return (x[p["k"]] - EDGES[p["k"]] - p["shift"][p["k"]]).square().sum() + x.square().sum()

    problem = nb.Problem(objective, torch.zeros(5), params={"k": torch.tensor([0, 1]), "shift": torch.ones(5)})
    assert_close(problem.solve().x, [0, 0.4, 0, 0, 0], 1e-6)
    assert_close(problem.solve(params={"k": torch.tensor([-1, 2])}).x, [0, 0, 0.5, 0, 0.85], 1e-6)
