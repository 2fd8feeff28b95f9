"""Estimate a predator-prey model's rates, and its first state, from noisy counts, with standard errors.

The state at each time is a variable too, and the ODE is a constraint between neighbours (multiple shooting). So the
counts can serve as the start, which makes up for a poor guess of the rates.
The standard errors account for the constraint.
"""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp

import nlpbridge as nb

RATES = {"birth": 1.1, "predation": 0.4, "growth": 0.1, "death": 0.4}
STEP, STEPS, STEPS_BETWEEN_COUNTS = 0.1, 300, 5
NOISE = 0.15  # relative
TIMES = STEP * np.arange(STEPS + 1)


def slope(logs, rates):
    """Lotka and Volterra's equations, for the logarithms of the two populations."""
    prey, predators = logs.exp().unbind(-1)
    return torch.stack([rates["birth"] - rates["predation"] * predators, rates["growth"] * prey - rates["death"]], -1)


def defects(v):
    """How far each state is from a Runge-Kutta step out of the one before."""
    now, rates = v["logs"][:-1], v["rates"]
    k1 = slope(now, rates)
    k2 = slope(now + STEP / 2 * k1, rates)
    k3 = slope(now + STEP / 2 * k2, rates)
    k4 = slope(now + STEP * k3, rates)
    return now + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4) - v["logs"][1:]


def simulate_counts():
    times = TIMES[::STEPS_BETWEEN_COUNTS]
    path = solve_ivp(
        lambda t, y: slope(torch.tensor(y), RATES), times[[0, -1]], np.log([8, 2]), t_eval=times, rtol=1e-9
    )
    return torch.tensor(path.y.T + np.random.default_rng(0).normal(0, NOISE, path.y.T.shape)).exp()


def draw(counts, logs, errors):
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for k, name in enumerate(["prey", "predators"]):
        low, high = ((logs[:, k] + side * errors[:, k]).exp() for side in (-2, 2))
        axes.plot(TIMES[::STEPS_BETWEEN_COUNTS], counts[:, k], ".", color=f"C{k}", label=f"{name}, counted")
        axes.plot(TIMES, logs[:, k].exp(), color=f"C{k}", label=f"{name}, fitted")
        axes.fill_between(TIMES, low, high, color=f"C{k}", alpha=0.25)
    axes.set(xlabel="time", ylabel="population", title="A fitted ODE, with bands of two standard errors")
    figure.legend(loc="outside right upper")
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/ode_parameters.png")


def main():
    counts = simulate_counts()
    guess = counts.log().repeat_interleave(STEPS_BETWEEN_COUNTS, 0)[: STEPS + 1]
    problem = nb.LeastSquares(
        lambda v: v["logs"][::STEPS_BETWEEN_COUNTS] - counts.log(),
        {"rates": dict.fromkeys(RATES, 0.5), "logs": guess},
        constraints={"ode": nb.Constraint(defects, equals=0)},
    )
    result = problem.solve()
    errors = result.standard_errors()
    for name, truth in RATES.items():
        print(f"{name:<10} {result.x['rates'][name]:.4f} ± {errors['rates'][name]:.4f}   true {truth}")
    print(f"The residuals' deviation is {result.residuals.std():.3f}; the noise was {NOISE}.")
    draw(counts, result.x["logs"], errors["logs"])
    print("See build/ode_parameters.png.")
    return result.x["rates"], errors["rates"]


if __name__ == "__main__":
    main()
