"""The answer does not depend on the units, and all that the user sees stays in theirs."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from tests.api.problems import HS071_X, IPOPT, f64, hs071, rosenbrock, squares

INF = np.inf
TIME = torch.linspace(0, 10, 12, dtype=torch.float64)
# objective, rows, their limits, start, bounds, and the closed-form or published solution
KNOWN = {
    "hs071": (
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        lambda x: torch.stack([x.prod(), squares(x)]),
        ([25, 40], [INF, 40]),
        [1, 5, 5, 1],
        (1, 5),
        HS071_X,
    ),
    "valley": (rosenbrock, None, None, [-1.2, 1], (-INF, INF), [1, 1]),
    "decay": (
        lambda x: squares(x[0] * (-x[1] * TIME).exp() - 2 * (-0.3 * TIME).exp()),
        None,
        None,
        [1, 1],
        (0, 10),
        [2, 0.3],
    ),
    "ball from zero": (lambda x: -3 * x[0] - 4 * x[1], squares, (-INF, 25), [0, 0], (-INF, INF), [3, 4]),
    "bowl from zero": (lambda x: (x - f64([1, -2])).cosh().sum(), None, None, [0, 0], (-INF, INF), [1, -2]),
    "hidden limit": (lambda x: squares(x - f64([2, 1])), lambda x: x.sum() - 1, (-INF, 0), [0, 3], (0, INF), [1, 0]),
}


def in_units(name, d, r, c, offset=0.0, given=False):
    """The problem with its variables times d, its rows times r and its objective times c."""
    f, g, limits, x0, (lower, upper), _ = KNOWN[name]
    per_variable = torch.tensor(d)
    scales = {"scale": d, "objective_scale": c} if given else {}
    rows = g and nb.Constraint(
        lambda z: torch.tensor(r) * g(z / per_variable), r * limits[0], r * limits[1], scale=r if given else None
    )
    return nb.Problem(
        lambda z: c * (f(z / per_variable) + offset),
        d * x0,
        lower=d * lower,
        upper=d * upper,
        constraints=rows,
        **scales,
    )


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "L-BFGS-B"])
def test_random_units_and_offsets_change_no_answer(name, solver):
    rows, answer = KNOWN[name][1], np.array(KNOWN[name][-1], float)
    if rows and solver == "L-BFGS-B":
        solver = "trust-constr"
    for seed in range(2 if solver == "trust-constr" else 6):
        rng = np.random.default_rng([seed, len(name)])
        d, r, c = (10.0 ** rng.uniform(-9, 9, size) for size in (answer.size, 1 + (name == "hs071"), None))
        result = in_units(name, d, r, c, offset=[0, 1e3][seed % 2], given=seed == 2).solve(solver)
        assert result.success, (seed, result.explain())
        assert_allclose(result.x / torch.tensor(d), answer, atol=2e-3, err_msg=str(seed))


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "trust-constr"])
def test_all_that_the_user_sees_is_in_their_units(solver):
    d, r, c = np.array([1e-7, 3e5, 1.0, 2e-3]), np.array([1e-9, 7e8]), 1e-11
    plain, seen = hs071().solve(solver), []
    problem = in_units("hs071", d, r, c, given=True)
    result = problem.solve(solver, callback=seen.append)
    multipliers = np.array([value.item() for value in plain.multipliers.values()])
    assert result.fun == pytest.approx(c * plain.fun) and result.attempts[0].note == "in the given scales"
    assert_allclose(result.multipliers["0"] * torch.tensor(r / c), multipliers, rtol=1e-4)
    assert_allclose(result.bound_multipliers * torch.tensor(d / c), plain.bound_multipliers, atol=1e-4)
    assert_allclose(result.raw["x"], result.x, rtol=1e-6)
    for state, fun, violation in zip(seen, result.history["fun"], result.history["violation"], strict=True):
        x, rows = state.x.numpy(), problem.constraints(state.x.numpy())
        assert state.fun == fun == pytest.approx(problem.objective(x), rel=1e-12, abs=0)
        assert violation == pytest.approx(
            max(0, *(problem.cl - rows), *(rows - problem.cu), *(problem.lb - x), *(x - problem.ub))
        )
    assert "variable x: " in result.explain()
    if solver == "ipopt":
        assert_allclose(
            problem.solve(solver).history["fun"], result.history["fun"], rtol=1e-9
        )  # without Python this time
        assert problem.solve(solver, warm_start=result).nit <= 2


@pytest.mark.parametrize("solver", ["BFGS", "L-BFGS-B"])
def test_scipys_inverse_hessian_is_in_the_users_units(solver):
    result = nb.Problem(lambda x: (1e7 * x - 3) ** 2, 1e-7).solve(solver)
    inverse = result.raw.hess_inv
    assert_allclose(inverse if solver == "BFGS" else inverse.todense(), 0.5e-14, rtol=1e-6)


@pytest.mark.ipopt
def test_a_well_scaled_problem_keeps_ipopts_iterates():
    weights = torch.randn(200, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    weights[7] = 1e-9  # small by chance
    for problem in (hs071(), nb.Problem(lambda x: (x - 1).cosh().sum(), weights), nb.Problem(rosenbrock, [1e-12, 0.5])):
        assert [attempt.note for attempt in problem.solve().attempts] == ["as given"]


@pytest.mark.ipopt
def test_given_scales_are_used_and_may_be_partial():
    problem = nb.Problem(
        lambda v: squares(v["a"] - 1) + (v["b"] - 2) ** 2, {"a": [0, 0], "b": 0}, scale={"a": [8, None]}
    )
    for options in (None, {"nlp_scaling_method": "user-scaling"}):
        result = problem.solve(options=options)
        assert result.fun < 1e-12 and "variable a: 8\n" in result.explain() and "variable b" not in result.explain()
    with pytest.raises(nb.SolverError, match="maximize"):
        problem.solve(options={"obj_scaling_factor": -1})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scale": 0}, "scale must be positive"),
        ({"scale": [1, np.inf]}, "scale must be positive"),
        ({"scale": [1, 2, 3]}, "does not broadcast"),
        ({"objective_scale": -1}, "objective_scale must be positive"),
        ({"objective_scale": [1, 2]}, "one number"),
        ({"constraints": nb.Constraint(torch.sum, 0, scale=np.nan)}, "scale of constraint '0' must be positive"),
        ({"constraints": nb.Constraint(torch.sum, 0, scale=[1, 2])}, "scale of constraint '0' has shape"),
    ],
)
def test_bad_scales_are_refused(keywords, message):
    with pytest.raises(nb.ModelError, match=message):
        nb.Problem(squares, [1, 2], **keywords)


def test_check_reports_small_scales_unless_they_are_given():
    d, r, c = np.array([1e-6, 1.0]), np.ones(1), 4e-12
    messages = " ".join(finding.message for finding in in_units("decay", d, r, c).check().findings)
    assert "x[0] is only about 1.0e-06" in messages and "the objective" in messages
    assert in_units("decay", d, r, c, given=True).check().ok
    cap = nb.Constraint(lambda x: squares(0.01 * x), upper=1e-8)
    assert "constraint '0'" in str(nb.Problem(torch.sum, [0, 0], constraints=cap).check().findings[0])


@pytest.mark.ipopt
def test_a_fine_discretisation_from_zeros_is_not_taken_for_tiny():
    def motion(v):
        (_, _, heading, speed), (push, steering) = v["state"][:-1].T, v["control"].T
        rates = torch.stack([speed * heading.cos(), speed * heading.sin(), speed * steering.tan(), push], 1)
        return v["state"][1:] - v["state"][:-1] - 1e-3 * rates

    x0 = {"state": f64([0, 0, 0, 3]).repeat(41, 1), "control": torch.zeros(40, 2)}
    problem = nb.Problem(
        lambda v: squares(v["state"] - f64([0, 1, 0, 4])) + squares(v["control"]),
        x0,
        constraints=nb.Constraint(motion, equals=0),
    )
    assert [attempt.note for attempt in problem.solve().attempts] == ["as given"]
