"""Choose a batch reactor's jacket temperatures for the best yield, by shooting and by collocation.

A turns into an intermediate and back within milliseconds, which makes the hour's equations stiff. The intermediate
gives the product, and heat, and the product decays. The vessel holds no heat, so its temperature solves an algebraic
equation. That temperature is limited at the end of each interval.
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import nlpbridge as nb

TIMES = torch.linspace(0, 1, 21, dtype=torch.float64)  # hours
START = [0.8, 0.2, 0.0, 340.0]  # A, the intermediate and the product in mol/l; and a guess of the temperature in K
ALGEBRAIC = [False, False, False, True]
COLDEST, WARMEST, LIMIT = 300.0, 380.0, 365.0  # of the jacket, and of the vessel


def reactor(time, y, jacket):
    a, intermediate, product, temperature = y
    heat = 1 / 350 - 1 / temperature
    exchange = 1e6 * (a - 4 * intermediate)
    making, decay = 12 * (3000 * heat).exp() * intermediate, 0.3 * (8000 * heat).exp() * product
    return torch.stack([-exchange, exchange - making, making - decay, jacket + 4 * making - temperature])


def simulate(jacket, rtol=1e-8):
    return nb.odeint(reactor, START, TIMES, inputs=jacket, algebraic=ALGEBRAIC, rtol=rtol)


def by_shooting(guess):
    """Only the jacket's temperatures are variables."""
    limit = nb.Constraint(lambda jacket: simulate(jacket)[1:, 3], upper=LIMIT)
    problem = nb.Problem(
        lambda jacket: simulate(jacket)[-1, 2],
        guess,
        lower=COLDEST,
        upper=WARMEST,
        constraints={"temperature": limit},
        maximize=True,
    )
    return problem.solve()


def by_collocation(guess):
    """The states are variables too, and a simulation gives them their start."""

    def defects(v):
        return nb.collocation(reactor, START, v["states"], TIMES, inputs=v["jacket"], algebraic=ALGEBRAIC)

    limit = nb.Constraint(lambda v: v["states"][:, -1, 3], upper=LIMIT)
    problem = nb.Problem(
        lambda v: v["states"][-1, -1, 2],
        {"jacket": guess, "states": simulate(guess, rtol=1e-2)[1:, None].repeat(1, 3, 1)},
        lower={"jacket": COLDEST},
        upper={"jacket": WARMEST},
        constraints={
            "motion": nb.Constraint(defects, equals=0),
            "temperature": limit,
        },
        maximize=True,
    )
    return problem.solve()


def draw(jacket, states):
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(TIMES, states[:, :3], label=["A", "intermediate", "product"])
    left.set(xlabel="hours", ylabel="mol/l")
    right.stairs(jacket, TIMES, baseline=None, label="jacket")
    right.plot(TIMES, states[:, 3], ".", label="vessel")
    right.set(xlabel="hours", ylabel="K")
    left.legend()
    right.legend()
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/batch_reactor.png")


def main():
    guess = torch.full((len(TIMES) - 1,), 330.0, dtype=torch.float64)
    shooting, collocation = by_shooting(guess), by_collocation(guess)
    for name, result in {"shooting": shooting, "collocation": collocation}.items():
        print(f"{name:<12} {result.status.name} in {result.nit} iterations, with a yield of {result.fun:.5f} mol/l")
    states = simulate(collocation.x["jacket"], rtol=1e-5)
    error = ((collocation.x["states"][:, -1] - states[1:]).abs() / states.amax(0)).max().item()
    print(f"Collocation's states are within {error:.1e} of a simulation, relatively.")
    draw(collocation.x["jacket"], states)
    print("See build/batch_reactor.png.")
    return shooting, collocation, error


if __name__ == "__main__":
    main()
