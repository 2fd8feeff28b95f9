"""The flat view: order, freshness, and use by cyipopt and SciPy as it stands."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nlpbridge as nb
from tests.api.problems import HS071_FUN, HS071_X, assert_derivatives_match_differences, hs071, squares


def structured_problem():
    return nb.Problem(
        lambda v: squares(v["m"]) * v["t"] + v["inner"]["w"].sum(),
        {"m": torch.arange(6).reshape(3, 2).T, "t": 7, "inner": {"w": np.array([8, 9], dtype=np.float32)}},
        lower={"m": [[-1], [-2]], "inner.w": [None, 3]},
        upper={"inner": 10},
        constraints={
            "rows": nb.Constraint(lambda v: v["m"] * v["t"], upper=[1, 2, 3]),
            "pieces": nb.Constraint(lambda v: (v["t"], [v["inner"]["w"], 4.0]), equals=0),
        },
    )


def test_variables_and_rows_are_flattened_in_insertion_order_and_row_major():
    problem = structured_problem()
    assert (problem.n, problem.m) == (9, 10)
    assert_array_equal(problem.x0, [0, 2, 4, 1, 3, 5, 7, 8, 9])
    assert_array_equal(problem.lb, [-1, -1, -1, -2, -2, -2, -np.inf, -np.inf, 3])
    assert_array_equal(problem.ub, [np.inf] * 7 + [10, 10])
    assert_array_equal(problem.cl, [-np.inf] * 6 + [0] * 4)
    assert_array_equal(problem.cu, [1, 2, 3, 1, 2, 3, 0, 0, 0, 0])
    assert_allclose(problem.constraints(problem.x0), [0, 14, 28, 7, 21, 35, 7, 8, 9, 4])
    assert_derivatives_match_differences(problem, problem.x0)


def test_pack_undoes_unpack():
    problem = structured_problem()
    flat = np.arange(9.0)
    structured = problem.unpack(flat)
    assert (structured["m"].shape, structured["t"].shape) == ((2, 3), ())
    assert structured["inner"]["w"].tolist() == [7, 8]
    assert_array_equal(problem.pack(dict(reversed(structured.items()))), flat)
    structured["m"] += 1
    assert flat[0] == 0


def test_pack_and_unpack_refuse_what_does_not_fit():
    problem = structured_problem()
    with pytest.raises(nb.ModelError, match="lacks the variable 'm'"):
        problem.pack({"t": 1})
    with pytest.raises(nb.ModelError, match="9 variables"):
        problem.unpack(np.zeros(8))


@pytest.mark.parametrize("name", ["x0", "lb", "ub", "cl", "cu"])
def test_writing_into_a_flat_vector_leaves_the_problem_alone(name):
    problem = hs071()
    before = getattr(problem, name).copy()
    getattr(problem, name)[:] = -7
    assert_array_equal(getattr(problem, name), before)


def test_callbacks_return_fresh_contiguous_float64():
    problem = hs071()
    for callback in (problem.gradient, problem.constraints, problem.jacobian, lambda x: problem.hessian(x, [1, 2], 1)):
        first, second = callback(problem.x0), callback(problem.x0)
        assert first.dtype == np.float64 and first.flags.c_contiguous and first.flags.writeable
        assert not np.shares_memory(first, second)


def test_matrices_match_the_closed_form():
    problem = hs071()
    a, b, c, d = x = np.array([1.5, 2.0, 3.0, 4.0])
    s = 2 * a + b + c
    objective = np.array([[2 * d, d, d, s], [d, 0, 0, a], [d, 0, 0, a], [s, a, a, 0]])
    product = x.prod() / np.outer(x, x) * (1 - np.eye(4))
    lagrangian = 0.5 * objective + 2 * product + 3 * 2 * np.eye(4)
    assert isinstance(problem.jacobian_matrix(x), scipy.sparse.sparray)
    assert_allclose(problem.jacobian_matrix(x).toarray(), [x.prod() / x, 2 * x])
    assert_allclose(problem.hessian_matrix(x).toarray(), objective)
    assert_allclose(problem.hessian_matrix(x, np.array([2.0, 3.0]), 0.5).toarray(), lagrangian)
    assert_allclose(problem.hessian_vector(x, x), objective @ x)
    assert_allclose(problem.hessian_vector(x, x, np.array([2.0, 3.0]), 0.5), lagrangian @ x)
    rows, columns = problem.hessianstructure()
    assert (rows >= columns).all() and len(set(zip(rows, columns, strict=True))) == len(rows)


def test_the_flat_view_minimises_under_maximize():
    problem = nb.Problem(lambda x: -squares(x - 1), [3.0], maximize=True)
    assert problem.objective(problem.x0) == pytest.approx(4)
    assert_allclose(problem.gradient(problem.x0), [4])


@pytest.mark.cyipopt
def test_a_problem_is_a_cyipopt_problem_object():
    import cyipopt

    p = hs071()
    solver = cyipopt.Problem(p.n, p.m, p, p.lb, p.ub, p.cl, p.cu)
    solver.add_option("print_level", 0)
    x, info = solver.solve(p.x0)
    assert info["status"] == 0
    assert_allclose(x, HS071_X, atol=1e-5)


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
def test_to_scipy_works_as_it_stands(method):
    assert scipy.optimize.minimize(**hs071().to_scipy(method)).fun == pytest.approx(HS071_FUN, abs=1e-3)


def test_repr_gives_sizes_and_names():
    assert repr(structured_problem()) == (
        "<Problem with 9 variables: m (2, 3), t, inner.w (2,); 10 constraint rows: rows (2, 3), pieces (4,)>"
    )


def test_engines_names_each_function():
    assert hs071().engines == {"objective": "compiled", "product": "compiled", "sphere": "compiled"}
    assert set(hs071(engine="eager").engines.values()) == {"eager"}


def test_refresh_notices_changed_python_state():
    state = {"scale": 1.0}
    problem = nb.Problem(lambda x: state["scale"] * squares(x), [2.0])
    assert problem.objective(problem.x0) == pytest.approx(4)
    state["scale"] = 3.0
    problem.refresh()
    assert problem.objective(problem.x0) == pytest.approx(12)


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("length", [0, 3, 5])
def test_a_vector_of_the_wrong_length_is_refused(length, engine):
    problem, wrong = hs071(engine=engine), np.ones(length)
    x, lagrange = problem.x0, np.ones(2)
    calls = [
        (callback, wrong) for callback in (problem.objective, problem.gradient, problem.constraints, problem.jacobian)
    ]
    calls += [(problem.hessian, wrong, lagrange, 1.0), (problem.hessian, x, wrong, 1.0)]
    calls += [(problem.hessian_vector, x, wrong), (problem.hessian_vector, x, x, wrong)]
    for callback, *arguments in calls:
        with pytest.raises(ValueError, match=str(length)):
            callback(*arguments)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_callbacks_take_lists_ints_and_strided_vectors(engine):
    problem = hs071(engine=engine)
    for x in (
        [1, 5, 5, 1],
        np.array([1, 5, 5, 1], dtype=np.int8),
        np.repeat(problem.x0, 2)[::2],
        torch.tensor(problem.x0),
    ):
        assert_allclose(problem.gradient(x), [12, 1, 2, 11])
