"""LeastSquares against closed forms, SciPy's own least_squares and autograd."""

import gc
import pickle
import weakref
from concurrent.futures import Executor, Future

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize

import nlpbridge as nb
from nlpbridge.solvers.backends.least_squares import methods
from tests.solvers.conftest import IPOPT

LOSSES = ["linear", "huber", "soft_l1", "cauchy", "arctan"]
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
TIMES = torch.linspace(0, 5, 40, dtype=torch.float64)
DATA = 30 * (-0.7 * TIMES).exp() + 2 + 0.3 * torch.tensor(np.random.default_rng(0).normal(size=40))
WITH_OUTLIERS = DATA + 20 * (torch.arange(40) % 9 == 4)
START = [20.0, 1.0, 1.0]


def decay(x, data=DATA):
    return x[0] * (-x[1] * TIMES).exp() + x[2] - data


def by_scipy(function, x0=START, **keywords):
    def jacobian(x):
        return torch.autograd.functional.jacobian(function, torch.tensor(x)).numpy()

    return optimize.least_squares(lambda x: function(torch.tensor(x)).numpy(), x0, jacobian, **TIGHT, **keywords)


def covariance_by_autograd(function, fit, loss, scale):
    """As curve_fit computes it, or the sandwich under a robust loss."""
    if loss == "linear":
        return np.linalg.inv(fit.jac.T @ fit.jac) * 2 * fit.cost / 37
    residuals = torch.tensor(fit.fun, requires_grad=True)
    z = (residuals / scale) ** 2
    huber = torch.where(z <= 1, z, 2 * z.sqrt() - 1)
    costs = {"huber": huber, "soft_l1": 2 * (1 + z).sqrt(), "cauchy": z.log1p(), "arctan": z.atan()}
    (pulls,) = torch.autograd.grad(costs[loss].sum(), residuals, create_graph=True)
    (weights,) = torch.autograd.grad(pulls.sum(), residuals)
    jacobian = torch.autograd.functional.jacobian(function, torch.tensor(fit.x))
    influences = torch.linalg.solve(jacobian.T * weights @ jacobian, jacobian.T * pulls.detach())
    return (influences @ influences.T * 40 / 37).numpy()


@pytest.fixture(scope="module")
def problem():
    return nb.LeastSquares(decay, START)


@pytest.fixture(scope="module")
def best():
    return by_scipy(decay)


@pytest.mark.parametrize("solver", [None, "dogbox", "LM", IPOPT, "trust-exact", "SLSQP"])
def test_every_kind_of_solver_finds_the_fit(problem, best, solver):
    result = problem.solve(solver)
    assert result.success and result.solver.lower() == (solver or "trf").lower()
    assert_allclose(result.x, best.x, rtol=1e-5 if solver == "SLSQP" else 1e-7)
    assert_allclose(result.residuals, decay(result.x), atol=1e-13)
    assert result.fun == pytest.approx(best.cost) == result.history["fun"][-1]
    assert result.nit == len(result.history["fun"]) - 1


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_are_scipys(loss):
    def function(x):
        return decay(x, WITH_OUTLIERS)

    problem = nb.LeastSquares(function, [1.0, 1.0, 0.0], loss=loss, loss_scale=0.5)  # every residual is an outlier
    result = problem.solve()
    expected = by_scipy(function, [30.0, 0.7, 2.0], loss=loss, f_scale=0.5)
    assert result.success and len(result.attempts) == 1 and result.nit < 80
    assert_allclose(result.x, expected.x, rtol=1e-6)
    assert result.fun == pytest.approx(expected.cost, rel=1e-12)
    assert_allclose(result.covariance(), covariance_by_autograd(function, expected, loss, 0.5), rtol=1e-5)


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_is_a_plain_square_at_and_near_zero(loss, engine):
    problem = nb.LeastSquares(lambda x: 3 * x, [1.0, 1.0], loss=loss, loss_scale=2.0, engine=engine)
    x = np.array([0.0, 1e-10])
    assert problem.objective(x) == pytest.approx(4.5e-20, rel=1e-12, abs=0)
    assert_allclose(problem.gradient(x), 9 * x)
    assert_allclose(problem.hessian_matrix(x).toarray(), 9 * np.eye(2))


@pytest.mark.parametrize("loss", ["linear", "soft_l1"])
@pytest.mark.parametrize("given", [False, True])
def test_units_change_nothing(loss, given):
    units, of_data = torch.tensor([1e-9, 1e7, 1e-12], dtype=torch.float64), 1e-11
    expected = by_scipy(decay, loss=loss, f_scale=0.4)
    result = nb.LeastSquares(
        lambda x: of_data * decay(x / units),
        units * torch.tensor(START),
        loss=loss,
        loss_scale=0.4 * of_data,
        scale=units if given else None,
    ).solve()
    assert result.success
    assert_allclose(result.x / units, expected.x, rtol=1e-7)
    assert_allclose(result.raw.x, result.x)
    assert_allclose(result.raw.fun, result.residuals, rtol=1e-7)  # SciPy's own, before the final Newton steps
    assert_allclose(result.raw.jac * units.numpy() / of_data, expected.jac, rtol=1e-4, atol=1e-6)
    errors = np.sqrt(covariance_by_autograd(decay, expected, loss, 0.4).diagonal())
    assert_allclose(result.standard_errors() / units, errors, rtol=1e-6)


@pytest.mark.parametrize("solver", [None, "dogbox"])
def test_bounds_and_fixed_variables(problem, solver):
    result = problem.solve(solver, lower=[None, 0.5, None], upper=[None, 0.5, None])
    assert_allclose(result.x[[0, 2]], np.linalg.lstsq(np.c_[np.exp(-0.5 * TIMES.numpy()), np.ones(40)], DATA)[0])
    pressed = problem.solve(solver, upper=[None, 0.5, None])
    assert pressed.success and pressed.bound_multipliers[1] > 0
    assert_allclose(pressed.x, result.x, rtol=1e-7)
    assert_allclose(pressed.bound_multipliers, result.bound_multipliers, rtol=1e-5)
    assert problem.solve(solver, lower=START, upper=START).success
    corner = problem.solve(solver, lower=[0, 1, 0], upper=[1, 2, 1])
    assert corner.success and corner.x.tolist() == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("solver", ["trf", "dogbox"])
def test_x_scale_has_an_entry_for_a_fixed_variable_too(problem, solver):
    fixed = [None, 0.5, None]
    result = problem.solve(solver, lower=fixed, upper=fixed, options={"x_scale": [30, 1, 2]})
    assert_allclose(result.x[[0, 2]], np.linalg.lstsq(np.c_[np.exp(-0.5 * TIMES.numpy()), np.ones(40)], DATA)[0])


def test_a_start_on_the_bounds():
    rng = np.random.default_rng(0)
    a, b = torch.tensor(rng.normal(size=(30, 8))), torch.tensor(rng.normal(size=30))
    result = nb.LeastSquares(lambda x: a @ x - b, torch.zeros(8), lower=0).solve()
    assert result.success
    assert_allclose(result.x, optimize.nnls(a, b)[0], atol=1e-7)


def test_a_symmetric_start_does_not_end_at_its_saddle():
    result = nb.LeastSquares(lambda x: [x[0] + x[1] - 2, x[0] * x[1] + 3], [1.5, 1.5]).solve()
    assert result.success and sorted(result.x.tolist()) == pytest.approx([-1, 3])
    result = nb.LeastSquares(lambda x: x[0] * x[1] * TIMES - TIMES, [0.0, 0.0]).solve()
    assert result.success and result.x.prod().item() == pytest.approx(1)


@pytest.mark.ipopt
@pytest.mark.parametrize("hessian", ["auto", "gauss-newton"])
def test_constraints_go_to_ipopt(hessian):
    target = torch.tensor([3.0, 4.0])
    on_circle = nb.Constraint(lambda x: x.square().sum(), equals=1)
    result = nb.LeastSquares(lambda x: x - target, [1.0, 0.0], constraints=on_circle).solve(hessian=hessian)
    assert result.success and result.solver == "ipopt" and result.nit < 12
    assert_allclose(result.x, [0.6, 0.8], rtol=1e-7)
    assert_allclose(result.residuals, [-2.4, -3.2], rtol=1e-7)


@pytest.mark.parametrize("solver", [IPOPT, "trust-constr", "trust-krylov", "dogleg", "trf"])
def test_gauss_newton_needs_no_second_derivative(solver, best):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = torch.from_numpy(np.exp(x.detach().numpy()))
            return ctx.result.clone()

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, upstream):
            return upstream * ctx.result

    problem = nb.LeastSquares(lambda x: x[0] * Exp.apply(-x[1] * TIMES) + x[2] - DATA, START)
    result = problem.solve(solver, hessian="gauss-newton")
    assert result.success
    assert_allclose(result.x, best.x, rtol=1e-5)
    assert_allclose(result.covariance(), np.linalg.inv(best.jac.T @ best.jac) * 2 * best.cost / 37, rtol=1e-4)


def test_a_large_jacobian_stays_sparse():
    data = torch.tensor(np.random.default_rng(0).uniform(1, 2, (3, 20_000)))
    result = nb.LeastSquares(lambda x: x.exp() - data, torch.zeros(20_000)).solve()
    assert result.success and result.solver == "trf" and result.raw.jac.nnz == 60_000
    assert_allclose(result.x, data.mean(0).log(), atol=1e-7)
    assert result.residuals.shape == (3, 20_000)


@pytest.mark.ipopt
def test_a_jacobian_that_lsmr_cannot_solve_with_is_factorised():
    data = torch.tensor(np.random.default_rng(0).normal(size=2000)).cumsum(0)
    result = nb.LeastSquares(lambda u: [u - data, 100 * u.diff(n=2)], torch.zeros(2000)).solve()
    assert result.success and [attempt.solver for attempt in result.attempts][0] == "ipopt"
    u = result.x.clone().requires_grad_()
    ((u - data).square().sum() + (100 * u.diff(n=2)).square().sum()).backward()
    assert u.grad.abs().max() < 1e-6


def test_a_module_with_params():
    inputs = torch.tensor(np.random.default_rng(0).normal(size=(12, 2)))
    problem = nb.LeastSquares(lambda net, p: net(inputs) - p["y"], torch.nn.Linear(2, 1), params={"y": inputs[:, :1]})
    other = problem.with_params({"y": 3 * inputs[:, 1:] + 2})
    for copy in (other, pickle.loads(pickle.dumps(other))):
        result = copy.solve()
        assert type(copy) is nb.LeastSquares and result.solver == "trf" and result.residuals.shape == (12, 1)
        assert_allclose([*result.x["weight"][0], *result.x["bias"]], [0, 3, 2], atol=1e-12)
    assert torch.equal(pickle.loads(pickle.dumps(result)).residuals, result.residuals)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_residuals_follow_a_closure_and_results_keep_to_their_own(engine):
    state = {"data": DATA[:10]}
    problem = nb.LeastSquares(lambda x: x - state["data"], 0.0, engine=engine)
    first = problem.solve()
    state["data"] = DATA[:20]
    second = problem.solve(x0=first.x)
    assert second.x.item() == pytest.approx(DATA[:20].mean().item())
    assert_allclose(second.residuals, second.x - DATA[:20])
    if engine == "auto":
        assert first.standard_errors().item() == pytest.approx(DATA[:10].std().item() / 10**0.5)


def test_solving_again_without_rechecking_runs_no_python():
    runs = []
    problem = nb.LeastSquares(lambda x, p: runs.append(0) or x - p["y"], 0.0, params={"y": [1.0, 2.0]})
    problem.solve()
    runs.clear()
    result = problem.solve(params={"y": [3.0, 5.0]}, recheck=False)
    assert result.residuals.tolist() == pytest.approx([1, -1]) and not runs


class Here(Executor):
    """Packs everything as a process pool does, but runs it in this process."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*pickle.loads(pickle.dumps(arguments))))
        return future


def test_results_from_workers_are_whole():
    weight = [1.0]
    problem = nb.LeastSquares(lambda x, p: weight[0] * x - p["y"], 0.0, params={"y": [1.0, 2.0]})
    (result,) = problem.solve_many([{"params": {"y": [3.0, 5.0]}}], executor=Here())
    weight[0] = 7.0
    assert result.solver == "nlpbridge" and result.residuals.tolist() == pytest.approx([1, -1])
    assert result.standard_errors().item() == pytest.approx(1)


def test_a_result_does_not_keep_the_residuals_native_code():
    problem = nb.LeastSquares(lambda x: x - DATA, 0.0)
    result = problem.solve()
    rows = problem._definition.fit.capture_residuals(problem._model.capture, [])
    engine = weakref.ref(rows.compilation.engine)
    del problem
    gc.collect()
    assert engine() is None
    assert result.standard_errors().item() == pytest.approx(DATA.std().item() / 40**0.5)


def test_a_branch_is_announced_once():
    with pytest.warns(nb.PerformanceWarning) as caught:
        result = nb.LeastSquares(lambda x: (x if x > 1 else 2 * x - 1) - DATA, 0.0).solve()
    assert len(caught) == 1 and result.x.item() == pytest.approx(DATA.mean().item())


@pytest.mark.parametrize("loss", ["linear", "huber"])
def test_a_layer(loss):
    layer = nb.Layer(nb.LeastSquares(lambda x, p: decay(x, p["y"]), START, params={"y": DATA}, loss=loss))
    data, direction = WITH_OUTLIERS.clone().requires_grad_(), TIMES.cos()
    layer({"y": data})[1].backward()
    up, down = (layer({"y": WITH_OUTLIERS + step * direction})[1].item() for step in (1e-5, -1e-5))
    assert (data.grad @ direction).item() == pytest.approx((up - down) / 2e-5, rel=1e-6)


@pytest.mark.parametrize("solver", methods.METHODS)
def test_limits_and_callbacks(problem, solver):
    limited = problem.solve(solver, max_iter=2)
    assert limited.status is nb.Status.ITERATION_LIMIT and limited.nit == 2
    assert problem.solve(solver, max_time=0).status is nb.Status.TIME_LIMIT
    assert problem.solve(solver, options={"max_nfev": 2}).status is nb.Status.ITERATION_LIMIT

    def stop(state, error=StopIteration):
        if state.iteration == 2:
            raise error

    stopped = problem.solve(solver, callback=stop)
    assert stopped.status is nb.Status.STOPPED and torch.equal(stopped.residuals, limited.residuals)
    with pytest.raises(ValueError, match="mine"):
        problem.solve(solver, callback=lambda state: stop(state, ValueError("mine")))
    assert torch.equal(problem.last_result.x, limited.x) and problem.last_result.residuals.isnan().all()


@pytest.mark.parametrize("solver", methods.METHODS)
def test_points_outside_the_domain(solver):
    problem = nb.LeastSquares(lambda x: [x.log() + 5, x.log() + 7], 10.0)
    assert problem.solve(solver).x.item() == pytest.approx(np.exp(-6))
    result = problem.solve(solver, x0=-1.0)
    assert result.status is nb.Status.EVALUATION_ERROR and "residuals at the start" in result.message


@pytest.mark.parametrize(
    ("residuals", "keywords", "message"),
    [
        (None, {}, "residuals must be a function"),
        (lambda: 0, {}, "'residuals' takes"),
        (lambda x: None, {}, "residuals must return a tensor.*return missing"),
        (lambda x: x > 0, {}, "residuals must return a tensor.*boolean"),
        (lambda x: [], {}, "no residuals"),
        (decay, {"loss": "hubber"}, "Did you mean 'huber'"),
        (decay, {"loss_scale": 0}, "one positive number"),
        (decay, {"loss_scale": [1, 2]}, "one positive number"),
    ],
)
def test_bad_definitions(residuals, keywords, message):
    with pytest.raises(nb.ModelError, match=message):
        nb.LeastSquares(residuals, START, **keywords)


def test_what_a_method_cannot_take(problem):
    plain = nb.Problem(lambda x: x.square(), 1.0)
    for solve, message in [
        (lambda: plain.solve("trf"), "needs residuals"),
        (lambda: plain.solve("BFGS", hessian="gauss-newton"), "needs residuals"),
        (lambda: problem.solve("lm", lower=0), "would ignore the problem's bounds.*trf"),
        (lambda: problem.solve(options={"x_scal": 1}), "Did you mean 'x_scale'"),
        (lambda: problem.solve(options={"ftol": "small"}), "must be a number"),
        (lambda: problem.solve(options={"tr_solver": "qr"}), "cannot run with the options"),
        (lambda: nb.LeastSquares(torch.sin, 1.0, loss="huber").solve("lm"), "only the linear loss"),
        (lambda: nb.LeastSquares(torch.sum, [1.0, 1.0]).solve("lm"), "as many residuals"),
        (lambda: nb.LeastSquares(torch.sin, 1.0, constraints=nb.Constraint(torch.cos, 0)).solve("trf"), "constraints"),
    ]:
        with pytest.raises(nb.SolverError, match=message):
            solve()
    assert plain.solve("BFGS").residuals is None


def test_a_fit_that_is_solved_again_with_other_data_goes_to_our_own_solver():
    times = torch.linspace(0, 5, 50, dtype=torch.float64)
    fit = nb.LeastSquares(lambda x, p: x[0] * (-x[1] * times).exp() - p["y"], [1.0, 1.0], params={"y": (-times).exp()})
    assert fit.solve().solver == "trf"
    again = fit.solve(params={"y": 2 * (-0.7 * times).exp()})
    assert again.success and again.solver == "nlpbridge"
    assert_allclose(again.x, [2, 0.7])
