"""What each SciPy method takes, and how to read what it returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import scipy
from numpy.lib import NumpyVersion

from nlpbridge.solvers.task.types import Status

LIMIT, INFEASIBLE, NOT_FINITE = Status.ITERATION_LIMIT, Status.INFEASIBLE, Status.EVALUATION_ERROR
FINITE_DIFFERENCES = "eps finite_diff_rel_step workers"
TRUST_REGION = "initial_trust_radius max_trust_radius eta gtol maxiter disp return_all inexact workers"
if NumpyVersion(scipy.__version__) >= "1.17.0":
    TRUST_REGION += " subproblem_maxiter"


@dataclass(frozen=True)
class Method:
    """One method of `scipy.optimize.minimize`."""

    name: str
    options: str  # every option's name, separated by spaces
    gradient: bool = True
    hessian: Literal["sparse", "dense", "product"] | None = None
    bounds: bool = False
    constraints: bool = False
    dense: bool = False  # whether it keeps an n × n array
    needs_finite_values: bool = False  # whether even an infinite objective defeats its line search
    limits: tuple[str, ...] = ("maxiter",)  # the options that end a long run
    endings: Mapping[int, Status] = field(default_factory=lambda: {1: LIMIT})  # for statuses other than success
    # Its stopping tolerances, as (option, what it bounds, our default). SciPy's `tol` sets them all.
    tolerances: tuple[tuple[str, Literal["gradient", "step", "decrease"], float], ...] = (("gtol", "gradient", 1e-6),)
    defaults: Mapping[str, float] = field(default_factory=dict)
    feasibility_option: str = ""


METHODS = (
    Method(
        "Nelder-Mead",
        "maxiter maxfev disp return_all initial_simplex xatol fatol adaptive",
        gradient=False,
        bounds=True,
        dense=True,
        limits=("maxiter", "maxfev"),
        endings={1: LIMIT, 2: LIMIT},
        tolerances=(("xatol", "step", 1e-7), ("fatol", "decrease", 1e-10)),
        defaults={"maxiter": 20_000},
    ),
    Method(
        "Powell",
        "xtol ftol maxiter maxfev disp direc return_all",
        gradient=False,
        bounds=True,
        dense=True,
        limits=("maxiter", "maxfev"),
        endings={1: LIMIT, 2: LIMIT, 3: NOT_FINITE},
        tolerances=(("xtol", "step", 1e-7), ("ftol", "decrease", 1e-12)),
    ),
    Method(
        "COBYLA",
        "rhobeg tol maxiter disp catol f_target",
        gradient=False,
        bounds=True,
        constraints=True,
        dense=True,
        endings={0: INFEASIBLE, 3: LIMIT, 20: LIMIT},
        tolerances=(("tol", "step", 1e-7),),
        defaults={"maxiter": 5000},
        feasibility_option="catol",
    ),
    Method(
        "COBYQA",
        "disp maxfev maxiter f_target feasibility_tol initial_tr_radius final_tr_radius scale",
        gradient=False,
        bounds=True,
        constraints=True,
        dense=True,
        limits=("maxiter", "maxfev"),
        endings={0: INFEASIBLE, -1: INFEASIBLE, 5: LIMIT, 6: LIMIT},
        tolerances=(("final_tr_radius", "step", 1e-7),),
        feasibility_option="feasibility_tol",
    ),
    Method("CG", f"gtol norm maxiter disp return_all c1 c2 {FINITE_DIFFERENCES}"),
    Method("BFGS", f"gtol norm maxiter disp return_all xrtol c1 c2 hess_inv0 {FINITE_DIFFERENCES}", dense=True),
    Method(
        "L-BFGS-B",
        f"maxcor ftol gtol maxfun maxiter maxls {FINITE_DIFFERENCES}",
        bounds=True,
        needs_finite_values=True,
        limits=("maxiter", "maxfun"),
        tolerances=(("gtol", "gradient", 1e-6), ("ftol", "decrease", 1e-14)),
    ),
    Method(
        "TNC",
        "scale offset mesg_num maxCGit eta stepmx accuracy minfev ftol xtol gtol rescale disp maxfun "
        + FINITE_DIFFERENCES,
        bounds=True,
        needs_finite_values=True,
        limits=("maxfun",),
        endings={3: LIMIT},
        tolerances=(("gtol", "gradient", 1e-8), ("ftol", "decrease", 0.0), ("xtol", "step", 0.0)),
        defaults={"maxfun": 15_000},
    ),
    Method(
        "SLSQP",
        f"maxiter ftol iprint disp {FINITE_DIFFERENCES}",
        bounds=True,
        constraints=True,
        dense=True,
        endings={4: INFEASIBLE, 9: LIMIT},
        tolerances=(("ftol", "decrease", 1e-12),),
        defaults={"maxiter": 1000},
        feasibility_option="ftol",
    ),
    Method(
        "Newton-CG",
        "xtol eps maxiter disp return_all c1 c2 workers",
        hessian="sparse",
        tolerances=(("xtol", "step", 1e-9),),
    ),
    Method("trust-ncg", TRUST_REGION, hessian="product"),
    Method("trust-krylov", TRUST_REGION, hessian="product"),
    Method("dogleg", TRUST_REGION, hessian="dense", dense=True),
    Method("trust-exact", TRUST_REGION, hessian="dense", dense=True),
    Method(
        "trust-constr",
        "xtol gtol barrier_tol sparse_jacobian maxiter verbose finite_diff_rel_step initial_constr_penalty "
        "initial_tr_radius initial_barrier_parameter initial_barrier_tolerance factorization_method disp workers",
        hessian="sparse",
        bounds=True,
        constraints=True,
        endings={0: LIMIT, 4: INFEASIBLE},
        tolerances=(("gtol", "gradient", 1e-8), ("xtol", "step", 1e-10), ("barrier_tol", "gradient", 1e-8)),
        defaults={"maxiter": 3000},
        feasibility_option="gtol",
    ),
)
BY_NAME = {method.name: method for method in METHODS}
