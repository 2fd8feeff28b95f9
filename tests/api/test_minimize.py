"""`minimize` takes SciPy's forms, and gives SciPy's answers."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeResult

import nlpbridge as nb
from tests.api.problems import IPOPT, rosenbrock, squares

# Nocedal and Wright's example 16.4, whose solution is (1.4, 1.7).
MATRIX = np.array([[1.0, -2.0], [-1.0, -2.0], [-1.0, 2.0]])
OFFSETS = np.array([2.0, 6.0, 2.0])
FORMS = {
    "dicts": [
        {"type": "ineq", "fun": lambda x, a, b, c: a * x[0] + b * x[1] + c, "args": (*row, offset)}
        for row, offset in zip(MATRIX.tolist(), OFFSETS.tolist(), strict=True)
    ],
    "linear": LinearConstraint(MATRIX, -OFFSETS),
    "sparse": (LinearConstraint(scipy.sparse.csr_array(MATRIX), -OFFSETS),),
    "nonlinear": NonlinearConstraint(lambda x: torch.tensor(MATRIX) @ x, -OFFSETS, np.inf),
    "equality": {"type": "eq", "fun": lambda x: x[0] - 2 * x[1] + 2},
}


def distance(x, height):
    return (x[0] - 1) ** 2 + (x[1] - height) ** 2


@pytest.mark.parametrize("method", [None, IPOPT])
@pytest.mark.parametrize("constraints", FORMS.values(), ids=FORMS)
def test_scipys_forms_of_constraint(constraints, method):
    result = nb.minimize(distance, (2, 0), 2.5, method, [(0, None), (0, None)], constraints)
    assert isinstance(result, OptimizeResult) and isinstance(result.x, np.ndarray)
    assert result.success and result.status == 0 and result.nfev >= 1
    assert_allclose(result.x, [1.4, 1.7], atol=1e-5)
    assert_allclose(result.jac, [0.8, -1.6], atol=1e-4)


@pytest.mark.parametrize(
    "bounds", [Bounds(-np.inf, 2), [(None, 2), (-9, 2)], np.array([[-9, 2], [-9, 2]]), [(-9, 2)]], ids=str
)
def test_scipys_forms_of_bounds(bounds):
    assert_allclose(nb.minimize(distance, [0, 0], args=(2.5,), bounds=bounds).x, [1, 2], atol=1e-5)


def test_it_takes_the_steps_that_scipy_takes_with_the_exact_gradient():
    ours, theirs = [], []
    result = nb.minimize(rosenbrock, [-1.2, 1], callback=ours.append, options={"maxiter": 5, "gtol": 1e-9})
    expected = scipy.optimize.minimize(
        scipy.optimize.rosen, [-1.2, 1], jac=scipy.optimize.rosen_der, callback=theirs.append, options={"maxiter": 5}
    )
    assert_allclose(ours, theirs)
    assert (result.success, result.status, result.nit) == (False, expected.status, 5)
    assert_allclose(result.hess_inv, expected.hess_inv)


@pytest.mark.parametrize("method", [IPOPT, "TNC", "SLSQP", "trust-constr", "L-BFGS-B"])
def test_maxiter_works_with_every_method(method):
    result = nb.minimize(rosenbrock, [-1.2, 1], method=method, options={"maxiter": 3})
    assert (result.success, result.status) == (False, 1) and 2 <= result.nit <= 3


def test_a_number_is_a_start_of_length_one():
    assert nb.minimize(lambda x: (x - 3) ** 2, 0).x.tolist() == pytest.approx([3])


@pytest.mark.parametrize("method", ["BFGS", IPOPT])
def test_a_callback_may_take_an_intermediate_result_and_stop(method):
    def callback(intermediate_result):
        assert intermediate_result.fun == pytest.approx(scipy.optimize.rosen(intermediate_result.x))
        if intermediate_result.fun < 1:
            raise StopIteration

    result = nb.minimize(rosenbrock, [-1.2, 1], method=method, callback=callback)
    assert not result.success and result.status != 0 and 1e-3 < result.fun < 1


def test_trust_constrs_callback_gets_the_state_and_stops_by_returning_true():
    assert nb.minimize(rosenbrock, [-1.2, 1], method="trust-constr", callback=lambda x, state: state.nit == 3).nit == 3


def test_disp_shows_progress(capfd):
    nb.minimize(squares, [1, 2], options={"disp": True})
    assert "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bounds": [(0, 1)] * 3}, "each of the 2 variables"),
        ({"constraints": {"type": "less", "fun": squares}}, "'eq' or 'ineq'"),
        ({"constraints": {"type": "eq"}}, r"\['fun'\] must be a function"),
        ({"constraints": [squares]}, "must be a dict"),
        ({"constraints": LinearConstraint(np.ones((1, 3)), 0)}, "x0 has 2 entries"),
        ({"x0": {"a": 1}}, "use Problem"),
    ],
)
def test_bad_input_is_refused(keywords, message):
    with pytest.raises(nb.ModelError, match=message):
        nb.minimize(**{"fun": squares, "x0": [1, 2]} | keywords)
