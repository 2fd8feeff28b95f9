"""The verdict on points that are known to be right or wrong, whatever a solver claims of them."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from nlpbridge.solvers import Status, solve
from nlpbridge.solvers.task.types import SUCCESSES, Claim, Tolerances
from nlpbridge.solvers.verdict.verdict import Trial
from tests.solvers import problems
from tests.solvers.problems import INF, Dense, bowl, hs071, nearest, rosenbrock, separable


def verdict(task, x, multipliers=None, bound_multipliers=None, claim=Status.SOLVED, hessian=False):
    """Without a Hessian unless it is asked for, so that the point is judged where it is."""
    vectors = [None if v is None else np.array(v, float) for v in (x, multipliers, bound_multipliers)]
    made = Claim(vectors[0], claim, "Done.", None, Tolerances(), *vectors[1:])
    found = Trial(task, made, lambda: None if hessian else "there is no Hessian", lambda: None).judge()
    return SimpleNamespace(success=found.status in SUCCESSES, **found._asdict())


@pytest.mark.parametrize("scale", [1, 1e6, 1e12])
def test_scale_neither_hides_an_error_nor_makes_one(scale):
    assert verdict(rosenbrock(scale), [1 + 1e-13, 1]).status is Status.SOLVED
    for wrong in ([0.99, 0.9801], [1.0001, 1], [-1.2, 1]):
        outcome = verdict(rosenbrock(scale), wrong)
        assert outcome.status is Status.FAILED and "not optimal" in outcome.message


def test_a_large_force_on_one_variable_does_not_excuse_another():
    evaluator = Dense(2, lambda x: 1e9 * x[0] + (x[1] - 1) ** 2, lambda x: [1e9, 2 * (x[1] - 1)], None)
    task = problems.task(evaluator, [1, 0], lb=[0, -INF])
    assert verdict(task, [0, 1]).success
    assert not verdict(task, [0, 1.1]).success


def test_huge_multipliers_that_cancel_each_other_excuse_nothing():
    task = nearest([0, 0], [[1, 1], [1, 1]], cl=2, cu=2)
    assert not verdict(task, [0.5, 1.5], [1e9, -1e9 - 2], [0, 0]).success


def test_a_point_just_short_of_the_tolerance_is_acceptable():
    assert verdict(nearest([1]), [1 + 4e-5]).status is Status.ACCEPTABLE
    assert verdict(nearest([1]), [1 + 4e-5], claim=Status.FAILED).status is Status.FAILED


def test_an_infeasible_point():
    outcome = verdict(nearest([1, 1], [[1, 1]], cu=1.9), [1, 1])
    assert outcome.status is Status.FAILED and outcome.violation == pytest.approx(0.1)
    assert verdict(nearest([1e9], [[1]], cu=1e9 - 1e-3), [1e9]).success


def test_multipliers_that_cancel_the_gradient_but_should_not_exist():
    assert not verdict(nearest([2], [[1]], cl=-5), [3], [-2]).success  # on a row that is not at its limit
    assert not verdict(nearest([2], [[1]], cu=3), [3], [-2]).success  # pulling towards a limit
    assert not verdict(nearest([2], lb=-5, ub=3), [3], [], [-2]).success
    assert verdict(nearest([0], [[1]], cl=1), [1], [-2]).success


def test_poor_multipliers_at_a_right_point_are_replaced():
    outcome = verdict(hs071(), problems.HS071_X, [0, 0], [0, 0, 0, 0])
    assert outcome.status is Status.SOLVED
    assert_allclose(outcome.multipliers, problems.HS071_MULTIPLIERS, atol=1e-5)
    assert_allclose(outcome.bound_multipliers, problems.HS071_BOUND_MULTIPLIERS, atol=1e-5)


def test_a_solver_that_gives_up_at_the_optimum_has_succeeded_but_a_limit_stays_a_limit():
    assert verdict(bowl(), [1, -2, 0.5], claim=Status.FAILED).status is Status.SOLVED
    assert verdict(bowl(), [1, -2, 0.5], claim=Status.TIME_LIMIT).status is Status.TIME_LIMIT


def test_numbers_that_are_not_finite():
    root = separable(np.sqrt, lambda x: 0.5 / np.sqrt(x), None, [1.0], lb=0)
    assert verdict(root, [0]).success
    falling = separable(lambda x: -np.sqrt(x), lambda x: -0.5 / np.sqrt(x), None, [1.0], lb=0)
    assert verdict(falling, [0]).status is Status.EVALUATION_ERROR
    assert verdict(separable(np.abs, lambda x: x / np.abs(x), None, [1.0]), [0]).status is Status.EVALUATION_ERROR
    assert verdict(separable(np.log, np.zeros_like, None, [1.0]), [-1]).status is Status.EVALUATION_ERROR


def test_a_real_false_success():
    outcome = solve("Newton-CG", separable(lambda x: x, np.ones_like, np.zeros_like, [0.7, 0.5]))
    assert outcome.raw.success and not outcome.success


def valley(steepness, x0, bend=0.0):
    """Its floor is `x[1] = x[0] + bend * (x[0] - 1)²`, and its minimum is at (1, 1)."""

    def across(x):
        return x[1] - x[0] - bend * (x[0] - 1) ** 2

    def gradient(x):
        return 2 * steepness * across(x) * np.array([-1 - 2 * bend * (x[0] - 1), 1]) + [2 * (x[0] - 1), 0]

    return problems.task(Dense(2, lambda x: steepness * across(x) ** 2 + (x[0] - 1) ** 2, gradient, None), x0)


@pytest.mark.parametrize("claim", [Status.SOLVED, Status.FAILED])
@pytest.mark.parametrize("error", [0.003, 0.3])
@pytest.mark.parametrize("off_the_floor", [0, 5e-7])
def test_a_point_short_of_a_narrow_valleys_end(claim, error, off_the_floor):
    task = valley(1e6, [2, 1], bend=1.0)
    found = verdict(task, [1 + error, 1 + error + error**2 + off_the_floor], claim=claim)
    assert not found.success
    assert verdict(task, [1 + 1e-9, 1], claim=claim).success


def test_gradients_that_cancel_across_a_smooth_valley_do_not_hide_its_slope():
    time = np.arange(50.0, 130.0, 5.0)

    def model(b):
        return b[0] * np.exp(b[1] / (time + b[2]))

    def gradient(b):
        slopes = np.array([1 / b[0] + 0 * time, 1 / (time + b[2]), -b[1] / (time + b[2]) ** 2])
        return 2 * slopes @ (model(b) * (model(b) - data))

    data = model([0.0056, 6181, 345])
    task = problems.task(Dense(3, lambda b: np.sum((model(b) - data) ** 2), gradient, None), [0.02, 4000, 250])
    floor = optimize.least_squares(lambda b: model([0.01, *b]) - data, [5700, 330], xtol=1e-15, ftol=1e-15).x
    for off_the_floor in np.geomspace(1e-7, 3e-6, 8):
        assert not verdict(task, [0.01, floor[0] * (1 + off_the_floor), floor[1]], claim=Status.FAILED).success


def test_the_lowest_point_of_a_crease_is_not_refuted_by_a_step_within_the_tolerance():
    def objective(x):
        return np.hypot(x[1] - x[0], 1e-7) + 1e-6 * (x[0] - 1) ** 2

    def gradient(x):
        return (x[1] - x[0]) / np.hypot(x[1] - x[0], 1e-7) * np.array([-1, 1]) + [2e-6 * (x[0] - 1), 0]

    assert verdict(problems.task(Dense(2, objective, gradient, None), [2, 3]), [1, 1 + 5e-7]).success


def test_a_variable_far_below_its_size_excuses_no_other():
    def objective(x):
        return (x[0] * np.exp(x[1]) - 1) ** 2 + (x[1] - 35) ** 2 + (x[2] - 1) ** 2

    def gradient(x):
        error = 2 * (x[0] * np.exp(x[1]) - 1) * np.exp(x[1])
        return [error, error * x[0] + 2 * (x[1] - 35), 2 * (x[2] - 1)]

    task = problems.task(Dense(3, objective, gradient, None), [1, 15, 2])
    assert not verdict(task, [np.exp(-30), 30, 1]).success
    assert verdict(task, [np.exp(-35), 35, 1]).success
