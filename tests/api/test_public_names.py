"""What is exported is a promise: names and signatures may be added here, but never changed or removed."""

import inspect
import operator
import subprocess
import sys
from pathlib import Path

import pytest

import nlpbridge as nb
from tests.api.problems import hs071

SIGNATURES = {
    "Constraint": "(fun, lower=None, upper=None, *, equals=None, scale=None)",
    "Interpolant": "(points, values, method='cubic')",
    "Layer": "(problem, *, strict=True, **solve_arguments)",
    "LeastSquares": (
        "(residuals, x0, *, loss='linear', loss_scale=1.0, lower=None, upper=None, constraints=None, params=None, "
        "engine='auto', scale=None, objective_scale=None)"
    ),
    "Problem": (
        "(objective, x0, *, lower=None, upper=None, constraints=None, params=None, maximize=False, engine='auto', "
        "scale=None, objective_scale=None)"
    ),
    "Problem.check": "(x=None)",
    "Problem.constraints": "(x)",
    "Problem.gradient": "(x)",
    "Problem.hessian": "(x, lagrange, obj_factor)",
    "Problem.hessian_matrix": "(x, lagrange=None, obj_factor=1.0)",
    "Problem.hessian_vector": "(x, v, lagrange=None, obj_factor=1.0)",
    "Problem.hessianstructure": "()",
    "Problem.jacobian": "(x)",
    "Problem.jacobian_matrix": "(x)",
    "Problem.jacobianstructure": "()",
    "Problem.memory_report": "()",
    "Problem.objective": "(x)",
    "Problem.pack": "(structured)",
    "Problem.refresh": "()",
    "Problem.solve": (
        "(solver=None, *, x0=None, params=None, lower=None, upper=None, limits=None, warm_start=None, hessian='auto', "
        "tol=None, max_iter=None, max_time=None, callback=None, verbose=False, options=None, recheck=True)"
    ),
    "Problem.solve_many": "(cases, *, executor=None, **shared)",
    "Problem.spy": "()",
    "Problem.to_scipy": "(method)",
    "Problem.unpack": "(flat)",
    "Problem.with_params": "(params)",
    "Result.apply_to": "(module)",
    "Result.covariance": "(*names, absolute_sigma=False)",
    "Result.explain": "()",
    "Result.plot": "()",
    "Result.shifted": "(*names, steps=1)",
    "Result.standard_errors": "(*names, absolute_sigma=False)",
    "Result.state_dict": "()",
    "curvature.fisher": "(model, loss, data, *, empirical=False)",
    "curvature.gauss_newton": "(model, loss, data)",
    "curvature.hessian": "(model, loss, data)",
    "curvature.jacobian": "(model, inputs)",
    "fixed_point": "(step, start, *args, tol=1e-10, max_iter=1000)",
    "minimize": (
        "(fun, x0, args=(), method=None, bounds=None, constraints=(), tol=None, callback=None, options=None, *, "
        "jac=None, hess=None, hessp=None, kwargs=None, **more_options)"
    ),
}
PROPERTIES = {f"Problem.{name}" for name in ("n", "m", "x0", "lb", "ub", "cl", "cu", "engines")}
OTHERS = {"ModelError", "PerformanceWarning", "Result", "SolverError", "Status", "curvature"}
NAMES = SIGNATURES.keys() | PROPERTIES | OTHERS
RESULT_FIELDS = {"x", "fun", "success", "status", "message", "nit", "solver", "constraints", "multipliers"}
RESULT_FIELDS |= {"bound_multipliers", "violation", "optimality", "history", "timings", "raw", "attempts"}
RESULT_FIELDS |= {"residuals"}
STATUSES = "SOLVED ACCEPTABLE INFEASIBLE DIVERGED ITERATION_LIMIT TIME_LIMIT STOPPED EVALUATION_ERROR FAILED"


def public(names):
    return {name for name in names if not name.startswith("_")}


def bare_signature(name):
    parameters = inspect.signature(operator.attrgetter(name)(nb)).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def test_the_exported_names_are_exactly_these():
    members = {f"{owner.__name__}.{name}" for owner in (nb.Problem, nb.Result) for name in public(dir(owner))}
    members -= {f"Result.{name}" for name in RESULT_FIELDS}  # some are made when they are read
    assert {*nb.__all__, *members, *(f"curvature.{name}" for name in nb.curvature.__all__)} == NAMES
    assert public(dir(nb.LeastSquares)) == public(dir(nb.Problem))
    problem = hs071()
    result = problem.solve("SLSQP")
    assert all(hasattr(result, name) for name in RESULT_FIELDS) and public(vars(result)) == RESULT_FIELDS
    assert public(vars(problem)) == {"last_result"}
    assert " ".join(status.name for status in nb.Status) == STATUSES
    assert issubclass(nb.ModelError, ValueError) and issubclass(nb.SolverError, RuntimeError)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert bare_signature(name) == SIGNATURES[name]


def test_every_public_name_has_a_docstring():
    assert [name for name in NAMES if not operator.attrgetter(name)(nb).__doc__] == []
    assert [field for field in RESULT_FIELDS if f" {field}: " not in nb.Result.__doc__] == []


def test_the_reference_gives_every_name_and_signature():
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    page = " ".join(page.replace('"', "'").split())
    short = {name: name.removeprefix("Problem.").removeprefix("Result.") for name in NAMES}
    assert [name for name in NAMES if f"`{short[name]}{SIGNATURES.get(name, '')}" not in page] == []
    assert [field for field in RESULT_FIELDS | set(STATUSES.split()) if f"`{field}`" not in page] == []


def test_the_package_is_typed_and_imports_nothing_optional():
    assert Path(nb.__file__).with_name("py.typed").exists()
    code = "import sys, nlpbridge; print(*{'cyipopt', 'matplotlib', 'cloudpickle', 'dask', 'pandas'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split() == []
