"""SciPy's own traps, and the arguments that `to_scipy` hands out."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

from nlpbridge.errors import ModelError, SolverError
from nlpbridge.solvers import SOLVERS, Status, scipy_arguments, solve
from nlpbridge.solvers.backends.scipy.methods import METHODS
from tests.solvers import problems
from tests.solvers.conftest import BOUNDED, CONSTRAINED, FOR_LEAST_SQUARES
from tests.solvers.problems import Dense, bowl, hs071, nearest

DERIVATIVES = {
    "": ["Nelder-Mead", "Powell", "COBYLA", "COBYQA"],
    "jac": ["CG", "BFGS", "L-BFGS-B", "TNC", "SLSQP"],
    "jac hess": ["Newton-CG", "dogleg", "trust-exact", "trust-constr"],
    "jac hessp": ["trust-ncg", "trust-krylov"],
}


@pytest.mark.parametrize(("given", "method"), [(given, name) for given, names in DERIVATIVES.items() for name in names])
def test_arguments_hold_exactly_the_derivatives_that_a_method_uses(given, method):
    arguments = scipy_arguments(method.upper(), bowl())
    assert set(arguments) == {"fun", "x0", "method", *given.split()}
    if "hess" in arguments:
        assert sparse.issparse(arguments["hess"](arguments["x0"])) == (method in ("Newton-CG", "trust-constr"))
    assert_allclose(optimize.minimize(**arguments).x, [1, -2, 0.5], atol=1e-2)


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr", "COBYLA", "COBYQA"])
def test_arguments_with_constraints_work_as_they_stand(method):
    assert optimize.minimize(**scipy_arguments(method, hs071())).fun == pytest.approx(problems.HS071_FUN, abs=1e-3)


def test_trust_constr_gets_full_sparse_matrices_for_the_objective_and_the_rows_apart():
    task, x, weights = hs071(), np.array([1.0, 2, 3, 4]), np.array([0.3, -2])
    arguments = scipy_arguments("trust-constr", task)
    [rows] = arguments["constraints"]
    assert_allclose(arguments["hess"](x).toarray(), task.evaluator.d2f(x))
    assert_allclose(rows.jac(x).toarray(), task.evaluator.dg(x))
    assert_allclose(rows.hess(x, weights).toarray(), np.tensordot(weights, task.evaluator.d2g(x), 1))


def test_inputs_are_copied_and_results_are_fresh():
    task = bowl()
    arguments = scipy_arguments("trust-ncg", task)
    x = np.zeros(3)
    first, second = arguments["jac"](x), arguments["jac"](x)
    assert first.flags.c_contiguous and first.dtype == np.float64 and not np.shares_memory(first, second)
    x += 1
    assert_array_equal(arguments["jac"](x), task.evaluator.df(x))
    assert_array_equal(first, task.evaluator.df(np.zeros(3)))
    assert_allclose(arguments["hessp"](x, np.ones(3, np.int8)), task.evaluator.d2f(x).sum(1))


def test_arguments_never_pass_on_a_derivative_that_is_not_finite():
    task = bowl()
    task.evaluator.df = lambda x: [np.nan, 0, 0]
    with pytest.raises(ModelError, match="NaN or an infinity in the gradient"):
        optimize.minimize(**scipy_arguments("BFGS", task))


@pytest.mark.parametrize("method", [name for name in SOLVERS if name not in CONSTRAINED + FOR_LEAST_SQUARES])
@pytest.mark.parametrize("use", [solve, scipy_arguments])
def test_a_method_that_would_ignore_part_of_the_problem_is_refused(method, use):
    with pytest.raises(SolverError, match="ignore the problem's constraints. Use one of: ipopt, .*SLSQP"):
        use(method, hs071())
    if method not in BOUNDED:
        with pytest.raises(SolverError, match="ignore the problem's bounds.*L-BFGS-B"):
            use(method, bowl(lb=0))


def test_other_unfit_methods_are_refused():
    with pytest.raises(SolverError, match="more equality constraints"):
        scipy_arguments("trust-constr", nearest([5], [[1], [2]], cl=[1, 2], cu=[1, 2]))
    with pytest.raises(SolverError, match="needs the exact Hessian"):
        solve("dogleg", bowl(hessian="limited-memory"))
    with pytest.raises(SolverError, match="Unknown solver 'ipopt'"):
        scipy_arguments("ipopt", bowl())


def test_a_large_problem_is_refused_by_dense_methods_only():
    task = problems.task(Dense(70_000, lambda x: np.square(x - 1).sum(), lambda x: 2 * (x - 1), None), 0)
    with pytest.raises(SolverError, match="dense matrices.*39.2 GB.*L-BFGS-B"):
        solve("BFGS", task)
    assert_allclose(solve("CG", task).x, 1)


def test_an_option_that_scipy_rejects():
    with pytest.raises(SolverError, match="'eta': 2"):
        solve("trust-ncg", bowl(options={"eta": 2}))


@pytest.mark.parametrize("scale", [1e6, 1e12])
def test_slsqp_on_a_steep_objective(scale):
    task = hs071()
    f, df = task.evaluator.f, task.evaluator.df
    task.evaluator.f, task.evaluator.df = lambda x: scale * f(x), lambda x: scale * np.array(df(x))
    outcome = solve("SLSQP", task)
    assert outcome.success and outcome.raw.fun == pytest.approx(scale * problems.HS071_FUN)
    assert_allclose(outcome.multipliers / scale, problems.HS071_MULTIPLIERS, atol=1e-5)


def test_trust_constr_reaches_an_active_bound():
    outcome = solve("trust-constr", bowl(lb=[2, -5, -5], ub=[5, 5, 0]))
    assert outcome.status is Status.SOLVED and outcome.raw.success
    assert_allclose(outcome.x, [2, -2, 0], atol=1e-7)


def test_the_table_of_options_has_all_that_scipy_has():
    from scipy.optimize import _minimize, _trustregion

    functions = {"fun", "func", "jac", "grad", "hess", "hessp", "callback", "subproblem"}
    arguments = functions | {"x0", "args", "bounds", "constraints"}
    special = {"trust-exact": "trustregion_exact", "trust-constr": "trustregion_constr"}
    for method in METHODS:
        name = special.get(method.name, method.name.lower().replace("trust-", "trust_").replace("-", ""))
        parameters = dict(inspect.signature(getattr(_minimize, f"_minimize_{name}")).parameters)
        if "trust_region_options" in parameters:
            parameters |= inspect.signature(_trustregion._minimize_trust_region).parameters
        named = {name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD}
        deprecated = {"disp", "iprint"} if method.name == "L-BFGS-B" else set()
        assert named - arguments - deprecated == set(method.options.split()), method.name
