"""Place depots to serve customers at the least transport cost, outside the old town and not too close together.

The cost comes from Sinkhorn's loop. `fixed_point` gives it exact first and second derivatives without unrolling it.
"""

import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle

import nlpbridge as nb

DEPOTS, CUSTOMERS = 5, 40
BLUR, TOWN_RADIUS, SPACING = 0.3, 0.9, 1.0


def sinkhorn(f, cost):
    """One round in the log domain. Each customer needs one unit, and the depots supply equal shares."""
    g = -(f[:, None] - cost).logsumexp(0)
    return math.log(CUSTOMERS / DEPOTS) - (g - cost).logsumexp(1)


def transport(depots, customers):
    """The plan, and its cost with the entropy term."""
    cost = (depots[:, None] - customers).square().sum(2) / BLUR
    f = nb.fixed_point(sinkhorn, torch.zeros(DEPOTS, dtype=torch.float64), cost, max_iter=5000)
    scores = f[:, None] - cost
    return scores.softmax(0), BLUR * (f.mean() - scores.logsumexp(0).mean())


def draw(depots, customers, plan):
    figure = Figure(figsize=(5.5, 5), layout="constrained")
    axes = figure.subplots()
    axes.add_patch(Circle((0, 0), TOWN_RADIUS, color="lightblue", label="old town: no depots"))
    axes.scatter(*customers.T, c=plan.argmax(0), cmap="tab10", vmax=9, s=15)
    axes.scatter(*depots.T, c=range(DEPOTS), cmap="tab10", vmax=9, s=200, marker="*", edgecolors="black")
    axes.set(aspect="equal", title="Depots, and the customers that each mostly serves")
    axes.legend()
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/optimal_transport.png")


def main():
    torch.manual_seed(0)
    customers = torch.randn(CUSTOMERS, 2, dtype=torch.float64) * torch.tensor([0.9, 0.5])
    angles = 2 * torch.pi / DEPOTS * torch.arange(DEPOTS)
    first, second = torch.triu_indices(DEPOTS, DEPOTS, 1)

    problem = nb.Problem(
        lambda depots: transport(depots, customers)[1],
        x0=1.2 * torch.stack([angles.cos(), angles.sin()], 1),
        constraints={
            "old town": nb.Constraint(lambda depots: depots.square().sum(1), lower=TOWN_RADIUS**2),
            "spacing": nb.Constraint(lambda depots: (depots[first] - depots[second]).square().sum(1), lower=SPACING**2),
        },
    )
    result = problem.solve()
    plan, _ = transport(result.x, customers)
    draw(result.x, customers, plan)
    print(result)
    print("See build/optimal_transport.png.")
    return result, plan


if __name__ == "__main__":
    main()
