"""Pack circles in a square from many random starts, on a pool of worker processes.

The problem has many local optima. `solve_many` sends it to each worker, lambdas and all, where it is compiled once.
For a Dask cluster, pass `executor=client.get_executor()` instead.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle

import nlpbridge as nb

CIRCLES = 10
STARTS = 60


def packing():
    i, j = torch.triu_indices(CIRCLES, CIRCLES, 1)
    return nb.Problem(
        lambda v: v["radius"],
        {"centres": torch.rand(CIRCLES, 2), "radius": 0.05},
        lower=0,
        constraints={
            "apart": nb.Constraint(
                lambda v: (v["centres"][i] - v["centres"][j]).square().sum(1) - 4 * v["radius"] ** 2, lower=0
            ),
            "inside": nb.Constraint(lambda v: [v["centres"] - v["radius"], 1 - v["centres"] - v["radius"]], lower=0),
        },
        maximize=True,
    )


def draw(radii, best):
    figure = Figure(figsize=(8, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(sorted(radii), ".")
    left.set(xlabel="start, sorted", ylabel="radius", title="Each start's local optimum")
    for centre in best.x["centres"].tolist():
        right.add_patch(Circle(centre, best.fun, alpha=0.6))
    right.set(aspect="equal", xticks=[], yticks=[], title="The best packing")
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/multi_start.png")


def main():
    torch.manual_seed(0)
    problem = packing()
    cases = [{"x0": {"centres": torch.rand(CIRCLES, 2)}} for _ in range(STARTS)]
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        results = problem.solve_many(cases, executor=pool, verbose=True)

    solved = [result for result in results if result.success]
    radii = [result.fun for result in solved]
    best = max(solved, key=lambda result: result.fun)
    print(f"Radii from {min(radii):.6f} to {best.fun:.6f}, in {len({round(r, 6) for r in radii})} different optima.")
    draw(radii, best)
    print("See build/multi_start.png.")
    return best


if __name__ == "__main__":
    main()
