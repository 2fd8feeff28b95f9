"""Every solver as a fixture, with IPOPT once for each route to it."""

import warnings
from dataclasses import dataclass

import pytest

from nlpbridge import solvers
from nlpbridge.solvers.backends.ipopt import library

IPOPT = pytest.param("ipopt", marks=pytest.mark.ipopt)
IPOPT_ROUTES = ["ipopt", "ipopt by cyipopt"]
UNO = ["uno", "uno-sqp"]
OF_NEWTON_TYPE = [*IPOPT_ROUTES, "nlpbridge", *UNO]
CONSTRAINED = [*OF_NEWTON_TYPE, "SLSQP", "trust-constr", "COBYLA", "COBYQA"]
BOUNDED = [*CONSTRAINED, "L-BFGS-B", "TNC", "Nelder-Mead", "Powell"]
EVERY = [*BOUNDED, "CG", "BFGS", "Newton-CG", "trust-ncg", "trust-krylov", "dogleg", "trust-exact"]
FOR_LEAST_SQUARES = ["trf", "dogbox", "lm"]  # they need residuals; tests/api/test_least_squares.py covers them
DERIVATIVE_FREE = ["Nelder-Mead", "Powell", "COBYLA", "COBYQA"]
NEEDS = {"ipopt": ["ipopt"], "ipopt by cyipopt": ["ipopt", "cyipopt"], "uno": ["uno"], "uno-sqp": ["uno"]}
SECOND_ORDER = [*OF_NEWTON_TYPE, "trust-constr", "Newton-CG", "trust-ncg", "trust-krylov", "dogleg", "trust-exact"]


@dataclass
class Solver:
    name: str

    def __call__(self, task):
        return solvers.solve(self.name, task)


def over(names, without=()):
    """Run a test with `solve` bound to each of these solvers in turn."""
    chosen = [name for name in names if name not in without]
    cases = [pytest.param(name, marks=[getattr(pytest.mark, need) for need in NEEDS.get(name, ())]) for name in chosen]
    return pytest.mark.parametrize("solve", cases, indirect=True)


@pytest.fixture
def solve(request, monkeypatch):
    if request.param == "ipopt by cyipopt":
        monkeypatch.setattr(library, "load", lambda: None)
        warnings.filterwarnings("ignore", "IPOPT's C interface cannot be reached")
    return Solver(request.param.split()[0])
