"""A workload built in CasADi."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import casadi as ca
import numpy as np
import torch

from benchmarks.measure import Scoreboard, best_seconds, chosen
from benchmarks.workloads import INF, Workload, warm_up

Row = TypeVar("Row")


def flat_limits(w: Workload) -> tuple[np.ndarray, ...]:
    """x0, lb, ub, cl, cu as flat vectors."""

    def stack(pairs):
        parts = [torch.as_tensor(a, dtype=torch.float64).expand(like.shape).reshape(-1) for a, like in pairs]
        return torch.cat(parts).numpy() if parts else np.zeros(0)

    box = [(w.bounds.get(k, (-INF, INF)), v) for k, v in w.x0.items()]
    limits = [((lo, hi), fn(w.x0)) for fn, lo, hi in w.constraints.values()]
    sides = (stack((pair[side], like) for pair, like in group) for group in (box, limits) for side in (0, 1))
    return stack((v, v) for v in w.x0.values()), *sides


class Casadi:
    """The workload as a CasADi IPOPT solver, in one of its two expression modes."""

    def __init__(self, w: Workload, mode: str) -> None:
        self.limits = flat_limits(w)
        start = time.perf_counter()
        columns = {k: getattr(ca, mode).sym("v", v.numel()) for k, v in w.x0.items()}
        f, g = w.twin(columns)
        options = {"print_time": False, "record_time": True, "ipopt": {"print_level": 0, "sb": "yes"}}
        self.solver = ca.nlpsol("peer", "ipopt", {"x": ca.vertcat(*columns.values()), "f": f, "g": g}, options)
        self.setup_seconds = time.perf_counter() - start

    def derivatives(self, x: np.ndarray, lam: np.ndarray, sigma: float) -> tuple:
        """f, gradient, g, Jacobian and the Lagrangian Hessian's lower triangle."""
        f, grad = self.solver.get_function("nlp_grad_f")(x, [])
        g, jac = self.solver.get_function("nlp_jac_g")(x, [])
        hess = self.solver.get_function("nlp_hess_l")(x, [], sigma, lam)
        return float(f), grad.full().ravel(), g.full().ravel(), jac.sparse(), hess.sparse().T

    def round_seconds(self, x: np.ndarray, lam: np.ndarray) -> float:
        """The five callbacks of one IPOPT iteration, through buffers, so with no conversion cost."""
        calls, keep = [], []
        for name in ("nlp_f", "nlp_g", "nlp_grad_f", "nlp_jac_g", "nlp_hess_l"):
            fn = self.solver.get_function(name)
            buffer, call = fn.buffer()
            outputs = [np.zeros(fn.nnz_out(k)) for k in range(fn.n_out())]
            inputs = [x, np.zeros(0), np.ones(1), lam][: fn.n_in()]
            for k, a in enumerate(inputs):
                buffer.set_arg(k, memoryview(a))
            for k, a in enumerate(outputs):
                buffer.set_res(k, memoryview(a))
            calls.append(call)
            keep.append((buffer, inputs, outputs))
        return best_seconds(lambda _: [call() for call in calls])

    def solve(self) -> tuple[float, float, dict]:
        """The optimum, the solve's seconds and CasADi's statistics."""
        start = time.perf_counter()
        found = self.solver(**dict(zip(("x0", "lbx", "ubx", "lbg", "ubg"), self.limits, strict=True)))
        return float(found["f"]), time.perf_counter() - start, self.solver.stats()


def in_each_mode(w: Workload) -> list[Casadi]:
    return [Casadi(w, mode) for mode in w.casadi_modes]


def compare(
    cases: Mapping[str, Callable[[], Workload]],
    measure: Callable[[str, Workload, list[Casadi], Scoreboard], Row],
    table: Callable[[list[Row]], str],
    description: str | None,
) -> None:
    """Measure the cases that the command line names beside CasADi, and print their table."""
    names, board, rows = chosen(cases, description), Scoreboard(), []
    warm_up()
    for name in names:
        workload = cases[name]()
        rows.append(measure(name, workload, in_each_mode(workload), board))
    print(f"\n{table(rows)}")
    board.finish()
