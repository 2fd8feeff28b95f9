"""Real power grids reach their published optima, and the largest does so several times sooner than with CasADi."""

from benchmarks.measure import Scoreboard, timed
from benchmarks.peer import Casadi
from benchmarks.workloads import acopf, as_problem
from examples.power_flow import CREDIT, power_flow, published_cost, read_grid

CASES = ["case118_ieee", "case2000_goc", "case9241_pegase"]
LEAST_SPEEDUP = 4.0


def against_casadi(case: str, board: Scoreboard) -> None:
    """One solve each of the same formulation, set-up apart."""
    workload = acopf(case)
    problem = as_problem(workload)
    problem.solve("ipopt", max_iter=1)  # compiles
    seconds, result = timed(problem.solve, "ipopt")
    optimum, their_seconds, stats = Casadi(workload, "SX").solve()
    agrees = result.success and abs(result.fun - optimum) <= 1e-5 * abs(optimum)
    board.record(f"{case}, optimum", f"{result.fun:.6g}, {result.status.name}", f"CasADi's {optimum:.6g}", agrees)
    times = f"{seconds:.3g} s ({result.nit} iterations) against CasADi's {their_seconds:.3g} s ({stats['iter_count']})"
    board.at_least(f"{case}, {times}, speed-up", their_seconds / seconds, LEAST_SPEEDUP)


def main() -> None:
    board = Scoreboard()
    print(f"AC optimal power flow. {CREDIT}", flush=True)
    for case in CASES:
        capture, problem = timed(power_flow, read_grid(case))
        solve, result = timed(problem.solve, "ipopt")
        found, published = f"{result.fun:.4e}", f"{published_cost(case):.4e}"
        label = f"{case}, {problem.n:,} variables, {result.nit} iterations, {capture + solve:.1f} s in all"
        board.record(label, f"{found} $/h, {result.status.name}", published, result.success and found == published)
    against_casadi(CASES[-1], board)
    board.finish()


if __name__ == "__main__":
    main()
