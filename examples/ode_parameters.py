"""Estimate a predator-prey model's rates, and its first state, from noisy counts, with standard errors.

The states along the way are variables too, and `collocation` ties them to the equations. So the counts can serve as the
start, which makes up for a poor guess of the rates. Then `odeint` checks that the grid was fine enough.
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import nlpbridge as nb

RATES = {"birth": 1.1, "predation": 0.4, "growth": 0.1, "death": 0.4}
NOISE = 0.15  # relative
TIMES = torch.linspace(0, 30, 61, dtype=torch.float64)
DEGREE = 3


def slope(time, logs, rates):
    """Lotka and Volterra's equations, for the logarithms of the two populations."""
    prey, predators = logs.exp()
    return torch.stack([rates["birth"] - rates["predation"] * predators, rates["growth"] * prey - rates["death"]])


def at_times(v):
    """The first state, and the last of each interval."""
    return torch.cat([v["first"][None], v["logs"][:, -1]])


def simulate_counts():
    logs = nb.odeint(slope, torch.tensor([8.0, 2.0], dtype=torch.float64).log(), TIMES, RATES, method="dopri5")
    return (logs + NOISE * torch.randn(logs.shape, generator=torch.Generator().manual_seed(0))).exp()


def draw(counts, logs, errors):
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for k, name in enumerate(["prey", "predators"]):
        low, high = ((logs[:, k] + side * errors[:, k]).exp() for side in (-2, 2))
        axes.plot(TIMES, counts[:, k], ".", color=f"C{k}", label=f"{name}, counted")
        axes.plot(TIMES, logs[:, k].exp(), color=f"C{k}", label=f"{name}, fitted")
        axes.fill_between(TIMES, low, high, color=f"C{k}", alpha=0.25)
    axes.set(xlabel="time", ylabel="population", title="A fitted ODE, with bands of two standard errors")
    figure.legend(loc="outside right upper")
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/ode_parameters.png")


def main():
    counts = simulate_counts()
    seen = counts.log()
    motion = nb.Constraint(lambda v: nb.collocation(slope, v["first"], v["logs"], TIMES, v["rates"]), equals=0)
    problem = nb.LeastSquares(
        lambda v: at_times(v) - seen,
        {"rates": dict.fromkeys(RATES, 0.5), "first": seen[0], "logs": seen[1:, None].repeat(1, DEGREE, 1)},
        constraints={"motion": motion},
    )
    result = problem.solve()
    errors = result.standard_errors()
    for name, truth in RATES.items():
        print(f"{name:<10} {result.x['rates'][name]:.4f} ± {errors['rates'][name]:.4f}   true {truth}")
    print(f"The residuals' deviation is {result.residuals.std():.3f}; the noise was {NOISE}.")
    integrated = nb.odeint(slope, result.x["first"], TIMES, result.x["rates"], method="dopri5")
    print(f"The grid's own error is at most {(at_times(result.x) - integrated).abs().max():.1e}.")
    draw(counts, at_times(result.x), at_times(errors))
    print("See build/ode_parameters.png.")
    return result.x["rates"], errors["rates"]


if __name__ == "__main__":
    main()
