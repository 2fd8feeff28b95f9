"""Real power grids reach their published optima."""

from benchmarks.measure import Scoreboard, timed
from examples.power_flow import CREDIT, power_flow, published_cost, read_grid

CASES = ["case118_ieee", "case2000_goc", "case9241_pegase"]


def main() -> None:
    board = Scoreboard()
    print(f"AC optimal power flow. {CREDIT}", flush=True)
    for case in CASES:
        capture, problem = timed(power_flow, read_grid(case))
        solve, result = timed(problem.solve, "ipopt")
        found, published = f"{result.fun:.4e}", f"{published_cost(case):.4e}"
        label = f"{case}, {problem.n:,} variables, {result.nit} iterations, {capture + solve:.1f} s in all"
        board.record(label, f"{found} $/h, {result.status.name}", published, result.success and found == published)
    board.finish()


if __name__ == "__main__":
    main()
