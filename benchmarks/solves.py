"""Whole solves against CasADi's with its own IPOPT: python -m benchmarks.solves [WORKLOAD ...]"""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks import report
from benchmarks.measure import Scoreboard, timed
from benchmarks.peer import Casadi, compare
from benchmarks.workloads import WORKLOADS, Workload, acopf, as_problem

CASES = {"acopf": acopf, "pegase": lambda: acopf("case1354_pegase")} | WORKLOADS
LEAST_SPEEDUP = {"hs071": 1.0, "acopf": 4.0, "pegase": 4.0, "rocket": 4.5, "electrons": 1.3, "loops": 3.0}
LEAST_OF_OUR_ITERATION = {"hs071": 4.0, "acopf": 6.0, "pegase": 5.5, "rocket": 7.5, "loops": 5.0}
LEAST_SPEEDUP_WITH_SETUP = {"acopf": 1.0, "rocket": 1.0, "electrons": 1.0, "neural_mpc": 5.0, "network_fit": 1.0}
# These have many local minima, so the two solves need not take the same path or end at the same one.
OPTIMUM_SLACK = {"network_fit": 0.2, "electrons": 1e-3}
# The two take turns. No further turn begins once they have had this many seconds.
MOST_TURNS, ENOUGH_SECONDS = 3, 8.0


def measure(name: str, workload: Workload, peers: Sequence[Casadi], board: Scoreboard) -> report.SolveRow:
    """CasADi gets whichever of `peers` is quicker, for a solve alone and for set-up and solve together."""
    print(f"{name}, whole solves", flush=True)
    capture, problem = timed(as_problem, workload)
    first, _ = timed(problem.solve, "ipopt")
    firsts = [(peer.solve(), peer) for peer in peers]
    their_total = min(peer.setup_seconds + seconds for (_, seconds, _), peer in firsts)
    (optimum, seconds, stats), peer = min(firsts, key=lambda pair: pair[0][1])

    ours, theirs = [], [seconds]
    while True:
        seconds, result = timed(problem.solve)
        ours.append(seconds)
        if len(ours) == MOST_TURNS or sum(ours) + sum(theirs) > ENOUGH_SECONDS:
            break
        theirs.append(peer.solve()[1])

    own = None
    if name in LEAST_OF_OUR_ITERATION:
        own, found = min((timed(problem.solve, "nlpbridge") for _ in range(1 + MOST_TURNS)), key=lambda pair: pair[0])
        is_right = found.success and abs(found.fun - optimum) <= 1e-5 * abs(optimum)
        board.record(f"{name}, optimum of our own iteration", f"{found.fun:.6g}", f"CasADi's {optimum:.6g}", is_right)
        board.at_least(f"{name}, speed of our own iteration", min(theirs) / own, LEAST_OF_OUR_ITERATION[name])

    iterations = stats["iter_count"]
    row = report.SolveRow(
        name, problem.n, result.nit, iterations, min(ours), min(theirs), capture + first, their_total, own
    )
    # A lower objective is no fault: `race` checks that the two compute the same functions.
    agrees = result.success and result.fun - optimum <= OPTIMUM_SLACK.get(name, 1e-5) * abs(optimum)
    board.record(f"{name}, optimum", f"{result.fun:.6g}, {result.status.name}", f"CasADi's {optimum:.6g}", agrees)
    if name in LEAST_SPEEDUP:
        board.at_least(f"{name}, speed of a solve against CasADi's", row.casadi_solve / row.solve, LEAST_SPEEDUP[name])
        if name not in OPTIMUM_SLACK:
            board.at_most(f"{name}, iterations", result.nit, int(1.2 * iterations + 2), "")
    if name in LEAST_SPEEDUP_WITH_SETUP:
        board.at_least(f"{name}, the same with set-up", their_total / row.total, LEAST_SPEEDUP_WITH_SETUP[name])
    return row


if __name__ == "__main__":
    compare(CASES, measure, report.solves_table, __doc__)
