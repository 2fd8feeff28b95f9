"""Rebalance a portfolio for the best return, with a limit on its conditional value at risk and a fee on each trade.

The conditional value at risk is the mean loss in the worst scenarios. It and the fees have kinks, and the solution lies
on them: some positions are not traded at all. They are written with relu and abs, and solved exactly.
"""

import torch

import nlpbridge as nb

ASSETS, SCENARIOS = 20, 1000
WORST, MOST_RISK, FEE = 0.05, 0.02, 0.002


def main():
    torch.manual_seed(0)
    risks = torch.linspace(0.01, 0.06, ASSETS, dtype=torch.float64)
    returns = risks * (0.2 + 0.4 * torch.randn(SCENARIOS, 1) + torch.randn(SCENARIOS, ASSETS))
    held = torch.full((ASSETS,), 1 / ASSETS, dtype=torch.float64)

    def gain(v):
        return (returns @ v["weights"]).mean() - FEE * (v["weights"] - held).abs().sum()

    def risk(v):
        """Rockafellar and Uryasev's formula. Its least value over the threshold is the conditional value at risk."""
        losses = -returns @ v["weights"]
        return v["threshold"] + (losses - v["threshold"]).relu().mean() / WORST

    problem = nb.Problem(
        gain,
        x0={"weights": held, "threshold": 0.0},
        lower={"weights": 0},
        constraints={
            "invested": nb.Constraint(lambda v: v["weights"].sum(), equals=1),
            "risk": nb.Constraint(risk, upper=MOST_RISK),
        },
        maximize=True,
    )
    result = problem.solve()
    weights = result.x["weights"]
    worst = (-returns @ weights).topk(round(WORST * SCENARIOS)).values.mean().item()
    untraded = int(((weights - held).abs() < 1e-12).sum())
    print(f"{result.status.name} after {result.nit} iterations: a return of {result.fun:.3%} after fees")
    print(f"The worst {WORST:.0%} of the scenarios lose {worst:.3%} on average. {untraded} positions are not traded.")
    return result, worst, untraded


if __name__ == "__main__":
    main()
