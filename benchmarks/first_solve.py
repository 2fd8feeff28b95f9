"""A small script spends its time importing, not warming autograd up."""

from __future__ import annotations

import compileall
import cProfile
import pstats
import subprocess
import sys

from benchmarks.measure import Scoreboard, timed
from benchmarks.workloads import as_problem, hs071
from nlpbridge.errors import PACKAGE_FOLDER

IMPORTS = "import torch, scipy.optimize, cyipopt"
OURS = """
import nlpbridge as nb

problem = nb.Problem(
    lambda x: x[0] * x[3] * x[:3].sum() + x[2],
    x0=[1, 5, 5, 1],
    lower=1,
    upper=5,
    constraints=[nb.Constraint(lambda x: x.prod(), lower=25), nb.Constraint(lambda x: x.square().sum(), equals=40)],
)
assert abs(problem.solve("ipopt").fun - 17.014) < 1e-3
"""
BY_HAND = """
import cyipopt, numpy as np, torch
from torch.autograd.functional import hessian, jacobian

def f(x): return x[0] * x[3] * x[:3].sum() + x[2]
def g(x): return torch.stack([x.prod(), x.square().sum()])

class Bridge:
    def objective(self, x): return f(torch.tensor(x)).item()
    def gradient(self, x): return jacobian(f, torch.tensor(x)).numpy()
    def constraints(self, x): return g(torch.tensor(x)).numpy()
    def jacobian(self, x): return jacobian(g, torch.tensor(x)).numpy().ravel()
    def hessian(self, x, lagrange, factor):
        full = hessian(lambda at: factor * f(at) + g(at) @ torch.tensor(lagrange), torch.tensor(x))
        return full.numpy()[np.tril_indices(4)]

solver = cyipopt.Problem(4, 2, Bridge(), [1] * 4, [5] * 4, [25, 40], [np.inf, 40])
solver.add_option("print_level", 0)
solver.add_option("sb", "yes")
assert abs(solver.solve([1.0, 5, 5, 1])[1]["obj_val"] - 17.014) < 1e-3
"""


def script_seconds(*scripts: str) -> list[float]:
    """The best of seven runs of each in a new interpreter, taking turns."""
    runs = [[timed(subprocess.run, [sys.executable, "-c", code], check=True)[0] for code in scripts] for _ in range(7)]
    return [min(seconds) for seconds in zip(*runs, strict=True)]


def backward_passes(script: str) -> int:
    with cProfile.Profile() as profile:
        exec(script, {})
    functions = pstats.Stats(profile).stats.items()
    return sum(calls for (_, _, name), (_, calls, *_) in functions if name == "_engine_run_backward")


def eager_forward_passes_per_point() -> float:
    w, passes = hs071(), []
    objective = w.objective
    w.objective = lambda v: passes.append(None) or objective(v)
    problem = as_problem(w, engine="eager")

    def visit(x) -> None:
        problem.objective(x)
        problem.gradient(x)
        problem.hessian(x, [1.0, 1.0], 1.0)

    visit(problem.x0)
    passes.clear()
    for shift in range(1, 101):
        visit(problem.x0 + 1e-3 * shift)
    return len(passes) / 100


def main() -> None:
    board = Scoreboard()
    print("HS071 as a whole script", flush=True)
    compileall.compile_dir(PACKAGE_FOLDER, quiet=1)  # as pip does, for the other packages too
    imports, ours, by_hand = script_seconds(IMPORTS, OURS, BY_HAND)
    print(f"  imports alone {imports:.2f} s, nlpbridge {ours:.2f} s, a cyipopt bridge by hand {by_hand:.2f} s")
    board.at_most("the script against its imports alone", ours / imports, 1.3)
    board.at_most(f"calls of run_backward (by hand: {backward_passes(BY_HAND)})", backward_passes(OURS), 0, "")
    board.at_most("forward passes per point on the eager engine", eager_forward_passes_per_point(), 1, "")

    result = as_problem(hs071()).solve("ipopt")
    parts = (f"{name} {timing.seconds * 1e3:.2f} ms in {timing.calls}" for name, timing in result.timings.items())
    print(f"  result.timings, with calls: {', '.join(parts)}")
    board.finish()


if __name__ == "__main__":
    main()
