"""Fit a mixture of two normal distributions by constrained maximum likelihood, with standard errors.

The shares sum to one, so their errors are equal and perfectly anticorrelated: `standard_errors()` accounts for that.
"""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.distributions import Normal

import nlpbridge as nb

TRUTH = {"share": [0.3, 0.7], "mean": [-2.0, 1.5], "sigma": [0.7, 1.2]}


def log_density(v, points):
    return (v["share"].log() + Normal(v["mean"], v["sigma"]).log_prob(points[:, None])).logsumexp(1)


def draw(data, estimates):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    grid = torch.linspace(-5, 6, 200)
    axes.hist(data.numpy(), bins=40, density=True, color="lightgrey", label="data")
    axes.plot(grid, log_density(estimates, grid).exp(), label="fit")
    axes.set(xlabel="value", ylabel="density", title="A mixture fitted by maximum likelihood")
    axes.legend()
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/maximum_likelihood.png")


def main():
    rng = np.random.default_rng(0)
    component = rng.choice(2, size=1000, p=TRUTH["share"])
    data = torch.tensor(rng.normal(np.take(TRUTH["mean"], component), np.take(TRUTH["sigma"], component)))

    problem = nb.Problem(
        lambda v: log_density(v, data).sum(),
        {"share": [0.5, 0.5], "mean": [-1.0, 1.0], "sigma": [1.0, 1.0]},
        lower={"share": 0, "sigma": 0},
        constraints={
            "shares": nb.Constraint(lambda v: v["share"].sum(), equals=1),
            "order": nb.Constraint(lambda v: v["mean"][1] - v["mean"][0], lower=0),
        },
        maximize=True,
    )
    result = problem.solve()
    errors = result.standard_errors()
    for name, truths in TRUTH.items():
        for k, truth in enumerate(truths):
            print(f"{name}[{k}]".ljust(9), f"{result.x[name][k]:6.3f} ± {errors[name][k]:.3f}   true {truth:4}")
    draw(data, result.x)
    print("See build/maximum_likelihood.png.")
    return result.x, errors


if __name__ == "__main__":
    main()
