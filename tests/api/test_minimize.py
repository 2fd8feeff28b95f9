"""`minimize` takes SciPy's forms, and gives SciPy's answers."""

import gc
import weakref

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeResult

import nlpbridge as nb
from nlpbridge.model.model import Model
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
    "values": {"only": {"type": "eq", "fun": lambda x: x[0] - 2 * x[1] + 2}}.values(),
    "array of args": {"type": "eq", "fun": lambda x, a, b: x[0] + a * x[1] + b, "args": np.array([-2.0, 2.0])},
    "kwargs": {"type": "eq", "fun": lambda x, a, b=0: x[0] + a * x[1] + b, "args": [-2], "kwargs": {"b": 2}},
    "pair": {"type": "ineq", "fun": lambda x: (x[0] - 2 * x[1] + 2, np.array([1.0, -2.0])), "jac": True},
    "unused derivatives": {"type": "eq", "fun": lambda x: x[0] - 2 * x[1] + 2, "jac": pytest.fail, "hess": pytest.fail},
}
UNO = pytest.param("uno", marks=pytest.mark.uno)
BOUNDED = [IPOPT, UNO, "SLSQP", "trust-constr", "COBYLA", "COBYQA", "L-BFGS-B", "TNC", "Nelder-Mead", "Powell"]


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


@pytest.mark.parametrize("method", [IPOPT, UNO, "TNC", "SLSQP", "trust-constr", "L-BFGS-B"])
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


@pytest.mark.parametrize("bounds", [None, Bounds(0, 9)])
def test_trust_constr_reports_what_scipys_does(bounds):
    def run(minimize, **derivatives):
        states = []
        ball = NonlinearConstraint(lambda x: (x**2).sum(), -np.inf, 4, **derivatives.pop("of_ball", {}))
        keywords = {"method": "trust-constr", "bounds": bounds, "constraints": [FORMS["linear"], ball]}
        options = {"gtol": 1e-12, "xtol": 1e-12}
        result = minimize(
            distance,
            [1.0, 0.5],
            (2.5,),
            callback=lambda x, s: states.append(dict(s)),
            options=options,
            **keywords,
            **derivatives,
        )
        return result, states

    ours, our_states = run(nb.minimize)
    theirs, their_states = run(
        scipy.optimize.minimize,
        jac=lambda x, height: 2 * (x - [1, height]),
        hess=lambda x, height: 2 * np.eye(2),
        of_ball={"jac": lambda x: 2 * x[None], "hess": lambda x, v: 2 * v[0] * np.eye(2)},
    )
    assert ours.success and ours.keys() >= theirs.keys() and ours.nit == len(our_states) == our_states[-1]["nit"]
    for mine, expected in [(ours, theirs), (our_states[0], their_states[0]), (our_states[2], their_states[2])]:
        for name in ("constr", "jac", "v") if mine is ours else ("constr", "jac"):  # SciPy overwrites its states' v
            for part, expected_part in zip(mine[name], expected[name], strict=True):
                assert_allclose(part, expected_part, atol=1e-4, strict=True)
        assert len(mine["constr_nfev"]) == len(expected["constr_nfev"])
    for mine, expected in zip(our_states[:3], their_states, strict=False):
        assert mine.keys() == expected.keys()
        for name in ("nit", "x", "fun", "grad", "lagrangian_grad", "tr_radius", "barrier_parameter", "optimality"):
            assert_allclose(mine[name], expected[name], atol=1e-9)


def test_an_error_in_trust_constrs_callback_arrives_unchanged():
    with pytest.raises(ZeroDivisionError):
        nb.minimize(rosenbrock, [-1.2, 1], method="trust-constr", callback=lambda x, state: 0 / (state.nit - 2))


def test_constraints_from_a_generator():
    result = nb.minimize(distance, (2, 0), 2.5, constraints=(row for row in FORMS["dicts"]))
    assert_allclose(result.x, [1.4, 1.7], atol=1e-5)


def test_kwargs_a_pair_and_derivatives_that_are_never_called():
    def with_gradient(x, height=0.0):
        return distance(x, height), 2 * (x - torch.tensor([1.0, height]))

    result = nb.minimize(with_gradient, [0, 0], jac=True, hess=pytest.fail, hessp=pytest.fail, kwargs={"height": 3.0})
    assert_allclose([result.x, nb.minimize(distance, [0, 0], 3, jac=pytest.fail).x], [[1, 3]] * 2, atol=1e-6)


@pytest.mark.parametrize("method", BOUNDED)
@pytest.mark.parametrize("start", [[0.0, 0.0], [0.9, 0.1]], ids=["on the bounds", "inside"])
@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
def test_keep_feasible_keeps_every_evaluation_inside_the_bounds(method, start):
    def strict(x):
        if (x < 0).any() or (x > 1).any():
            raise RuntimeError(f"{x} is outside the bounds")
        return (x[0] + 1) ** 2 + (x[1] - 0.5) ** 2 + x[0] * x[1]

    result = nb.minimize(strict, start, method=method, bounds=Bounds(0, 1, keep_feasible=True))
    assert result.success
    assert_allclose(result.x, [0, 0.5], atol=1e-4)


def test_keep_feasible_on_a_constraint_is_warned_about():
    with pytest.warns(UserWarning, match=r"constraints\[0\] has keep_feasible"):
        assert nb.minimize(squares, [2, 2], constraints=LinearConstraint([[1, 1]], 1, keep_feasible=True)).success


@pytest.mark.parametrize("method", [None, IPOPT, "trust-constr", "L-BFGS-B"])
def test_a_nan_has_its_own_status(method):
    result = nb.minimize(lambda x: x.log().sum(), [-1.0], method=method)
    assert (result.success, result.status) == (False, 3)


@pytest.mark.parametrize("method", [*BOUNDED, "BFGS", "Newton-CG"])
def test_a_tol_of_zero_and_iprint(method):
    result = nb.minimize(distance, [0, 0], 2.5, method, tol=0, options={"iprint": 1})
    assert result.success
    assert_allclose(result.x, [1, 2.5], atol=1e-6)


@pytest.mark.cyipopt
def test_info_is_cyipopts():
    import cyipopt

    row = {"type": "ineq", "fun": lambda x: 2 - x[0] - x[1]}
    keywords = {"args": (2.5,), "bounds": [(0.5, 9), (-9, 9)], "constraints": row}
    theirs = cyipopt.minimize_ipopt(distance, [1.0, 0.0], options={"sb": "yes"}, **keywords).info
    ours = nb.minimize(distance, [1.0, 0.0], method="ipopt", options={b"tol": 1e-9, "eps": 1e-6}, **keywords).info
    assert ours.keys() == theirs.keys() and theirs["mult_x_L"][0] > 0.9
    for name in ours.keys() - {"status_msg"}:
        assert_allclose(ours[name], theirs[name], atol=1e-5)


def test_it_is_scipys_custom_method():
    seen = []
    result = scipy.optimize.minimize(
        lambda x, height: (distance(x, height), None),
        [2, 0],
        args=(2.5,),
        method=nb.minimize,
        jac=True,
        bounds=[(0, None)] * 2,
        constraints=FORMS["dicts"],
        tol=1e-10,
        callback=seen.append,
        options={"method": "trust-constr", "maxiter": 200},
    )
    assert result.success and "tr_radius" in result and seen
    assert_allclose(result.x, [1.4, 1.7], atol=1e-5)
    with pytest.raises(nb.SolverError, match="Did you mean 'maxiter'"):
        scipy.optimize.minimize(squares, [1], method=nb.minimize, options={"maxitr": 3})


def wavy(x, centre):
    """Its global minimum is 0, at the centre."""
    d = torch.as_tensor(x) - centre
    value = (d**2 + 2 * (1 - torch.cos(4 * d))).sum()
    return value if torch.is_tensor(x) else value.item()


BOX = [(-3.0, 3.0)] * 2
LOCAL = {"method": nb.minimize, "bounds": BOX}
GLOBAL = {
    "basinhopping": lambda f: scipy.optimize.basinhopping(
        f, [2, -1], niter=12, stepsize=1.5, minimizer_kwargs=LOCAL | {"args": (0.3,)}, rng=1
    ),
    "dual_annealing": lambda f: scipy.optimize.dual_annealing(f, BOX, (0.3,), 40, minimizer_kwargs=dict(LOCAL), rng=0),
    "shgo": lambda f: scipy.optimize.shgo(f, BOX, (0.3,), n=128, sampling_method="sobol", minimizer_kwargs=LOCAL),
    "shgo with a pair and a constraint": lambda f: scipy.optimize.shgo(
        lambda x, centre: (f(x, centre), None),
        BOX,
        (0.3,),
        {"type": "ineq", "fun": lambda x: 2 - x[0]},
        iters=4,
        minimizer_kwargs={"method": nb.minimize, "jac": True},
    ),
}


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], Model._capture
    monkeypatch.setattr(Model, "_capture", lambda *arguments: made.append(1) or capture(*arguments))
    return made


@pytest.mark.parametrize("optimise", GLOBAL.values(), ids=GLOBAL)
def test_it_is_the_local_method_of_global_optimisers_and_compiles_at_most_twice(optimise, captures):
    result = optimise(lambda x, centre: wavy(x, centre))
    assert_allclose(result.x, [0.3, 0.3], atol=1e-6)
    assert 1 <= len(captures) <= 2


def test_a_function_that_stays_compiled_follows_every_change(captures):
    target, matrix = torch.zeros(2, dtype=torch.float64), np.array([[1.0, 0.0]])

    def solved(shift=0.0, upper=9, limit=9, size=2):
        rows = LinearConstraint(matrix, ub=limit)
        return nb.minimize(fun, np.ones(size), (shift,), bounds=[(None, upper)], constraints=rows).x

    def fun(x, shift):
        return (x - target - shift).square().sum()

    assert_allclose(
        [solved(), solved(), solved(upper=-1), solved(limit=-2)], [[0, 0], [0, 0], [-1, -1], [-2, 0]], atol=1e-6
    )
    assert len(captures) == 2
    assert_allclose(solved(shift=3.0), [3, 3], atol=1e-6)
    target += 4
    assert_allclose(solved(), [4, 4], atol=1e-6)
    matrix[:] = [0, 1]
    assert_allclose(solved(limit=1), [4, 1], atol=1e-6)
    matrix = np.eye(2)
    assert_allclose(solved(limit=[1, 2]), [1, 2], atol=1e-6)


def test_earlier_calls_do_not_change_an_answer():
    def fun(x):
        return rosenbrock(x)

    fresh = nb.minimize(lambda x: rosenbrock(x), [-1.2, 1])
    for _ in range(2):
        nb.minimize(fun, [1e7, 1e-3], options={"maxiter": 1})
    again = nb.minimize(fun, [-1.2, 1])
    assert (again.nit, again.x.tolist()) == (fresh.nit, fresh.x.tolist())
    with pytest.raises(nb.ModelError, match="x0"):
        nb.minimize(fun, [np.nan, 1])


def test_a_later_call_need_not_allow_an_earlier_start():
    def fun(x, edge):
        if (x <= edge).any():
            raise AssertionError
        return (x - edge - (x - edge).log()).sum()

    for edge in (0, 0, 0, 50):
        assert nb.minimize(fun, [edge + 3.0], (edge,)).x == pytest.approx([edge + 1], abs=1e-5)


def test_what_stays_compiled_keeps_no_function_alive_and_goes_with_it(monkeypatch):
    models, create = weakref.WeakSet(), Model.__init__
    monkeypatch.setattr(Model, "__init__", lambda model, *arguments: models.add(model) or create(model, *arguments))

    def fun(x):
        return squares(x)

    for alive in (0, 1):
        nb.minimize(fun, [1.0])
        gc.collect()
        assert len(models) == alive
    del fun
    gc.collect()
    assert not models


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
        ({"bounds": 3}, "^bounds must be.*got a int"),
        ({"bounds": squares}, "^bounds must be.*got a function"),
        ({"options": 3}, "^options must be a dict"),
        ({"kwargs": 3}, "^kwargs must be a dict"),
        ({"callback": 3}, "^callback must be a function"),
        ({"constraints": 3}, "must be a dict"),
        ({"constraints": {"type": "eq", "fun": squares, "arg": ()}}, "'arg'.*Did you mean 'args'"),
        ({"jac": True}, "must return a pair"),
    ],
)
def test_bad_input_is_refused(keywords, message):
    with pytest.raises(nb.ModelError, match=message):
        nb.minimize(**{"fun": squares, "x0": [1, 2]} | keywords)
