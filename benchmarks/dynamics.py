"""Two fits of dynamic models, against CasADi's `mapaccum` and CVODES: python -m benchmarks.dynamics [NAME ...]"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import casadi as ca
import numpy as np
import torch
from scipy.integrate import solve_ivp

import nlpbridge as nb
from benchmarks.measure import Scoreboard, chosen, timed

Solve = Callable[[], np.ndarray]
Builder = Callable[[], Solve]

QUIET = {"print_time": False, "ipopt.print_level": 0, "ipopt.sb": "yes"}
MOST_EXTRA_SETUP = 2.0  # seconds


def solution(fit: nb.LeastSquares) -> np.ndarray:
    result = fit.solve()
    return result.x.numpy() if result.success else np.full(fit.n, np.nan)


def duffing() -> tuple[Builder, Builder]:
    """A Duffing oscillator's four parameters, through 2,000 Runge-Kutta steps."""
    units, guess = np.array([1e-6, 1e-4, 1, 1]), np.array([5.0, 2, 1, 5])
    forces, h = 0.1 * np.random.default_rng(0).random(2000), 1 / 610.1

    def step(x, force, p, stack=torch.stack):
        def rate(x):
            return stack([x[1], (force - p[3] * x[0] ** 3 - p[2] * x[0] - p[1] * x[1]) / p[0]])

        a = rate(x)
        b = rate(x + h / 2 * a)
        c = rate(x + h / 2 * b)
        return x + h / 6 * (a + 2 * b + 2 * c + rate(x + h * c))

    x = np.zeros(2)
    data = np.array([(x := step(x, force, units * [5.625, 2.3, 1, 4.69], np.array))[0] for force in forces])

    def ours() -> Solve:
        start, inputs, scale, seen = map(torch.tensor, (np.zeros(2), forces, units, data))
        return partial(solution, nb.LeastSquares(lambda p: nb.scan(step, start, inputs, p * scale)[:, 0] - seen, guess))

    def theirs() -> Solve:
        x, force, p, unknown = ca.SX.sym("x", 2), ca.SX.sym("u"), ca.SX.sym("p", 4), ca.MX.sym("p", 4)
        steps = ca.Function("step", [x, force, p], [step(x, force, p * units, ca.vcat)]).mapaccum(len(forces))
        residuals = steps([0, 0], forces, unknown)[0, :].T - data
        solver = ca.nlpsol("fit", "ipopt", {"x": unknown, "f": ca.sumsqr(residuals) / 2}, QUIET)
        return lambda: solver(x0=guess)["x"].full().ravel()

    return ours, theirs


def robertson() -> tuple[Builder, Builder]:
    """The three rate constants of Robertson's stiff reactions, from 20 noisy samples over seven decades."""
    start, times, sigma = np.array([1.0, 0, 0]), np.r_[0, np.logspace(-3, 4, 20)], np.array([1e-2, 3e-7, 1e-2])
    guess = np.log([0.1, 1e7, 3e3])

    def rate(time, y, k, stack=torch.stack):
        a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return stack([c - a, a - b - c, b])

    exact = solve_ivp(rate, (0, 1e4), start, "LSODA", times, args=([0.04, 3e7, 1e4], np.array), rtol=1e-11, atol=1e-16)
    data = exact.y.T[1:] + sigma * np.random.default_rng(0).normal(size=(20, 3))

    def ours() -> Solve:
        seen, spread = torch.tensor(data), torch.tensor(sigma)
        fit = nb.LeastSquares(lambda logs: (nb.odeint(rate, start, times, logs.exp())[1:] - seen) / spread, guess)
        return partial(solution, fit)

    def theirs() -> Solve:
        y, p, logs, weight = ca.SX.sym("y", 3), ca.SX.sym("p", 3), ca.MX.sym("logs", 3), ca.MX.sym("weight")
        equation = {"x": y, "p": p, "ode": rate(0, y, ca.exp(p), ca.vcat)}
        options = {"abstol": 1e-12, "reltol": 1e-8, "enable_reverse": False}
        flow = ca.integrator("flow", "cvodes", equation, 0, times[1:], options)
        residuals = ca.vec(ca.diag(1 / sigma) @ (flow(x0=start, p=logs)["xf"] - data.T))
        slopes, empty = ca.jacobian(residuals, logs), ca.MX(0, 1)
        gauss_newton = ca.Function("H", [logs, empty, weight, ca.MX(0, 1)], [weight * ca.triu(slopes.T @ slopes)])
        settings = QUIET | {"hess_lag": gauss_newton, "ipopt.tol": 1e-4}
        solver = ca.nlpsol("fit", "ipopt", {"x": logs, "f": ca.sumsqr(residuals) / 2}, settings)
        return lambda: solver(x0=guess)["x"].full().ravel()

    return ours, theirs


RACES = {"duffing": duffing, "robertson": robertson}


def measure(build: Builder) -> tuple[np.ndarray, float, float]:
    """The answer, the seconds to the first with set-up, and the best of three later solves."""
    setup, solve = timed(build)
    first, answer = timed(solve)
    return answer, setup + first, min(timed(solve)[0] for _ in range(3))


def main() -> None:
    board = Scoreboard()
    nb.Problem(lambda x: (x**4).sum(), [1.0, 2.0]).solve()  # what happens once in a process is left out
    for name in chosen(RACES, __doc__):
        (answer, first, later), (expected, their_first, their_later) = map(measure, RACES[name]())
        print(f"{name}: the first answer in {first:.2f} s, against CasADi's {their_first:.2f} s")
        print(f"{name}: a later solve in {1e3 * later:.1f} ms, against {1e3 * their_later:.0f} ms", flush=True)
        board.at_most(f"{name}, difference from CasADi's answer", np.abs(answer / expected - 1).max(), 1e-3, "")
        board.at_most(f"{name}, the first answer after CasADi's", first - their_first, MOST_EXTRA_SETUP, " s")
        board.at_least(f"{name}, speed of a later solve against CasADi's", their_later / later, 1)
    board.finish()


if __name__ == "__main__":
    main()
