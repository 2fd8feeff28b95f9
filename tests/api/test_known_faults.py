"""Small inputs for kinds of fault that users of similar tools have met."""

import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import nlpbridge as nb
from tests.api.problems import IPOPT, assert_derivatives_match_differences, f64, rosenbrock, squares

ENGINES = pytest.mark.parametrize("engine", ["compiled", "eager"])
SECOND_ORDER = pytest.mark.parametrize("solver", [IPOPT, "trust-constr"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("solver", [IPOPT, "trust-exact"])
def test_a_float32_start_is_solved_in_float64(solver):
    result = nb.Problem(rosenbrock, torch.tensor([-1.2, 1], dtype=torch.float32)).solve(solver, tol=1e-10)
    assert result.success and result.x.dtype == torch.float64
    assert_allclose(result.x, [1, 1], atol=1e-9)


@ENGINES
@SECOND_ORDER
def test_each_row_of_a_vector_constraint_has_its_own_multiplier(solver, engine):
    rows = nb.Constraint(lambda x: torch.stack([x[0] ** 2 + x[1] ** 2, x[2] ** 2]), equals=[2, 1])
    problem = nb.Problem(torch.sum, [-2, -0.5, -2], constraints=rows, engine=engine)
    assert_allclose(problem.hessian_matrix(problem.x0, np.array([3.0, 5.0])).toarray(), np.diag([6, 6, 10]))
    result = problem.solve(solver)
    assert_allclose(result.x, [-1, -1, -1], atol=1e-6)
    assert_allclose(result.multipliers["0"], [0.5, 0.5], atol=1e-6)


@SECOND_ORDER
def test_the_sparse_hessian_equals_the_dense_one_at_every_iterate(solver):
    def objective(x):
        return (x[0] * x[1] - 1) ** 2 + (x[1] - x[2]) ** 2

    problem, states = nb.Problem(objective, [0, 0, 1]), []
    assert problem.solve(solver, callback=states.append).fun < 1e-10
    assert len(states) > 2
    for state in states:
        dense = torch.autograd.functional.hessian(objective, state.x)
        assert_allclose(problem.hessian_matrix(state.x.numpy()).toarray(), dense, atol=1e-12)


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
@SECOND_ORDER
def test_an_error_in_the_hessian_reaches_the_caller_and_spares_the_next_solve(solver, kind, engine):
    errors = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, incoming):
            if errors:
                raise errors[0]
            return 2 * incoming

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, incoming):
            return incoming * Double.apply(context.saved_tensors[0])

    problem = nb.Problem(lambda x: Square.apply(x - 3).sum(), [0, 1], engine=engine)
    errors.append(kind("no second derivative"))
    with pytest.raises(kind) as raised:
        problem.solve(solver)
    assert raised.value is errors.pop()
    assert_allclose(problem.solve(solver).x, [3, 3], atol=1e-6)


@pytest.mark.parametrize("solver", [IPOPT, "BFGS"])
def test_numpy_scalars_and_ints_are_accepted_as_options_and_a_misspelt_one_is_named(solver):
    problem = nb.Problem(lambda x: squares(x - 1), [5, 5])
    assert problem.solve(solver, tol=np.float64(1e-7), max_iter=np.int64(40)).success
    assert problem.solve(solver, tol=1).success
    options = {"tol": np.float64(1e-7), "max_iter": np.int64(40)} if solver == "ipopt" else {"gtol": np.float32(1e-7)}
    assert problem.solve(solver, options=options).success
    with pytest.raises(nb.SolverError, match="max_itre"):
        problem.solve(solver, options={"max_itre": 5})


@pytest.mark.ipopt
def test_a_restart_takes_earlier_multipliers_with_or_without_constraints():
    constrained = nb.Problem(squares, [3, -1, 2], constraints=nb.Constraint(torch.sum, lower=1))
    first = constrained.solve()
    again = constrained.solve(warm_start=first)
    assert again.success and again.nit < first.nit
    assert_allclose(again.x, [1 / 3] * 3, atol=1e-6)
    free = nb.Problem(squares, [3, -1, 2])
    assert_allclose(free.solve(warm_start=free.solve()).x, 0, atol=1e-8)


@pytest.mark.parametrize("solver", [IPOPT, "Newton-CG"])
def test_a_large_separable_problem_has_a_diagonal_hessian(solver):
    n = 70_000
    problem = nb.Problem(lambda x: squares(x - 1), torch.zeros(n))
    assert_array_equal(problem.hessianstructure(), [np.arange(n)] * 2)
    assert_allclose(problem.solve(solver, hessian="exact").x, 1, atol=1e-6)


@ENGINES
@SECOND_ORDER
def test_a_linear_constraint_has_no_curvature(solver, engine):
    problem = nb.Problem(squares, [0, 1], constraints=nb.Constraint(torch.sum, lower=4), engine=engine)
    assert not problem.hessian(problem.x0, np.ones(1), 0.0).any()
    assert_allclose(problem.solve(solver).x, [2, 2], atol=1e-4)


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "trust-constr"])
def test_several_constraints_on_a_matrix_variable(solver):
    rows = {"sums": nb.Constraint(lambda x: x.sum(1), equals=1), "corner": nb.Constraint(lambda x: x[0, 0], lower=0.8)}
    result = nb.Problem(squares, torch.zeros(2, 2), constraints=rows).solve(solver)
    assert_allclose(result.x, [[0.8, 0.2], [0.5, 0.5]], atol=1e-4)
    assert (result.multipliers["sums"].shape, result.multipliers["corner"].shape) == ((2,), ())
    assert_allclose([*result.multipliers["sums"], result.multipliers["corner"]], [-0.4, -1, -1.2], atol=1e-3)


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "TNC", "trust-constr"])
def test_one_callback_serves_every_solver(solver):
    states = []

    def record(state):
        states.append(state)
        if state.iteration == 3:
            raise StopIteration

    result = nb.Problem(rosenbrock, [-1.2, 1], lower=-5).solve(solver, callback=record)
    assert result.status is nb.Status.STOPPED and not result.success
    assert [(state.iteration, state.violation) for state in states] == [(k, 0) for k in range(4)]
    assert_allclose([state.fun for state in states], [rosenbrock(state.x) for state in states])
    assert_allclose(result.x, states[-1].x)


@ENGINES
def test_a_network_inside_a_constraint_adds_its_curvature(engine):
    net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2))
    rows = nb.Constraint(lambda v: v["y"] - net(v["u"]), equals=0)
    problem = nb.Problem(lambda v: v["y"].sum(), {"u": [0.5, -1], "y": [0, 0]}, constraints=rows, engine=engine)
    assert abs(problem.hessian(problem.x0, np.ones(2), 0.0)).max() > 1e-3
    assert_derivatives_match_differences(problem, problem.x0)


@ENGINES
def test_a_recurrent_model_has_exact_derivatives(engine):
    lstm = nn.LSTM(2, 2)
    over_inputs = nb.Problem(lambda x: lstm(x)[0].sum(), torch.randn(3, 2), engine=engine)
    assert_derivatives_match_differences(over_inputs, over_inputs.x0)
    inputs = torch.randn(3, 1)
    over_weights = nb.Problem(lambda lstm: lstm(inputs)[0].sum(), nn.LSTM(1, 2, bias=False), engine=engine)
    assert_derivatives_match_differences(over_weights, over_weights.x0)


def test_a_batched_network_has_a_block_jacobian():
    net, calls = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), []
    net.register_forward_hook(lambda *_: calls.append(1))
    problem = nb.Problem(None, torch.randn(100, 3), constraints=nb.Constraint(net, upper=0))
    assert_array_equal(problem.jacobianstructure(), [np.repeat(np.arange(100), 3), np.arange(300)])
    calls.clear()
    values = problem.jacobian(problem.x0)
    assert not calls
    x = problem.unpack(problem.x0).float().requires_grad_()
    assert_allclose(values, torch.autograd.grad(net(x).sum(), x)[0].reshape(-1), atol=1e-6)


@pytest.mark.parametrize("solver", [IPOPT, "BFGS"])
def test_a_branch_is_never_frozen(solver):
    with pytest.warns(nb.PerformanceWarning, match="test_known_faults.py"):
        problem = nb.Problem(lambda a: (a - 3) ** 2 if a > 1 else 5 - a, 0)
    result = problem.solve(solver)
    assert result.success and result.x.item() == pytest.approx(3)


@ENGINES
@pytest.mark.parametrize("solver", [IPOPT, "BFGS", "L-BFGS-B", "SLSQP"])
def test_a_nan_gradient_is_reported_with_its_variable(solver, engine):
    problem = nb.Problem(lambda v: (2 * v["a"] ** 2).sqrt() + v["b"] * v["b"], {"a": 0, "b": 1}, engine=engine)
    result = problem.solve(solver)
    assert result.status is nb.Status.EVALUATION_ERROR and not result.success
    assert "with respect to a is NaN" in result.message and "test_known_faults.py" in result.message


@ENGINES
def test_a_kept_gradient_is_not_overwritten(engine):
    problem = nb.Problem(rosenbrock, [-1.2, 1], engine=engine)
    kept = problem.gradient(problem.x0)
    problem.gradient(np.zeros(2))
    assert_allclose(kept, [-215.6, -88])
    assert_allclose(problem.solve("BFGS").x, [1, 1], atol=1e-4)


@pytest.mark.parametrize("solver", [IPOPT, "L-BFGS-B"])
def test_thread_settings_are_restored_after_a_solve(solver):
    import threadpoolctl

    def threads():
        pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return pools | {"torch": torch.get_num_threads()}

    problem = nb.Problem(rosenbrock, [-1.2, 1])
    problem.solve(solver)  # loads the solver's libraries
    with threadpoolctl.threadpool_limits(2):
        before = threads()
        assert problem.solve(solver).success
        assert threads() == before


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "trust-constr"])
def test_trial_points_outside_the_domain_are_survived(solver):
    problem = nb.Problem(
        lambda x: -(1 - x.sum()).log() - x.log().sum(), [0.1, 0.8], constraints=nb.Constraint(torch.sum, upper=1)
    )
    result = problem.solve(solver)
    assert result.success
    assert_allclose(result.x, [1 / 3, 1 / 3], atol=1e-4)


def test_the_squared_norm_has_its_true_hessian_at_zero():
    problem = nb.Problem(lambda x: torch.linalg.norm(x) ** 2, [0, 0])
    assert_allclose(problem.gradient(problem.x0), [0, 0])
    assert_allclose(problem.hessian_matrix(problem.x0).toarray(), 2 * np.eye(2))


def test_the_determinant_has_its_true_hessian_at_the_identity():
    problem = nb.Problem(torch.linalg.det, torch.eye(2))
    assert_allclose(problem.hessian_matrix(problem.x0).toarray(), np.fliplr(np.diag([1, -1, -1, 1])), atol=1e-12)


@ENGINES
def test_fused_attention_has_exact_second_derivatives(engine):
    problem = nb.Problem(
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x).sum() ** 2, torch.randn(1, 1, 3, 2), engine=engine
    )
    assert_derivatives_match_differences(problem, problem.x0)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_dropout_in_training_mode_is_refused(engine):
    net = nn.Sequential(nn.Linear(2, 4), nn.Dropout())
    with pytest.raises(nb.ModelError, match=r"(?s)random.*eval\(\)"):
        nb.Problem(lambda x: net(x).sum(), [1, 2], engine=engine)
    assert nb.Problem(lambda x: net.eval()(x).sum(), [1, 2], engine=engine).n == 2


def test_a_banded_problem_takes_memory_in_proportion_to_its_size():
    def peak(n):
        tracemalloc.start()
        try:
            problem = nb.Problem(None, torch.ones(n), constraints=nb.Constraint(lambda x: x[:-1] * x[1:], upper=1))
            assert problem.jacobian(problem.x0).size == 2 * (n - 1)
            assert problem.hessian(problem.x0, np.ones(n - 1), 1.0).size == n - 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    nb.Problem(squares, [1]).solve("BFGS")  # imports, which are slow under tracing
    assert peak(20_000) < 12 * peak(2_000)


@pytest.mark.parametrize("solver", [IPOPT, "L-BFGS-B"])
def test_nothing_is_evaluated_outside_the_bounds(solver):
    seen = []

    def objective(x):
        seen.append(bool(x >= 0))
        return x**1.5 + x

    result = nb.Problem(objective, 1, lower=0, engine="eager").solve(solver)
    assert result.success and 0 <= result.x < 1e-6 and all(seen)


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_the_pattern_covers_what_is_flat_at_the_start(solver):
    rows = nb.Constraint(lambda x: (x[0] - 5).relu() ** 2 + x[1], upper=4)
    result = nb.Problem(lambda x: squares(x - 8), [0, 0], constraints=rows).solve(solver)
    assert result.success and result.fun == pytest.approx(24.01, abs=0.01)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_writing_the_variables_into_a_module_is_refused(engine):
    net = nn.Linear(2, 1).double()
    before = nn.utils.parameters_to_vector(net.parameters()).detach()

    def loss(x):
        nn.utils.vector_to_parameters(x, net.parameters())
        return squares(net(f64([1, 2])))

    with pytest.raises(nb.ModelError, match=r"(?s)module.* as `?x0"):
        nb.Problem(loss, [1, 2, 3], engine=engine)
    assert torch.equal(nn.utils.parameters_to_vector(net.parameters()), before)


@ENGINES
@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "trust-constr"])
def test_a_distribution_may_reject_a_trial_point(solver, engine):
    data = 0.1 * torch.randn(50, dtype=torch.float64) + 0.3

    def negative_log_likelihood(v):
        return -torch.distributions.Normal(v["mu"], v["sigma"], validate_args=True).log_prob(data).sum()

    result = nb.Problem(negative_log_likelihood, {"mu": 0, "sigma": 1}, lower={"sigma": 0}, engine=engine).solve(solver)
    assert result.success
    assert_allclose([result.x["mu"], result.x["sigma"]], [data.mean(), data.std(correction=0)], atol=1e-4)
