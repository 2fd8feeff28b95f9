"""What `make bench` runs: whole solves, MPC steps, batches and the callbacks' race, each beside its peers."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks import batches, closed_loop, race, report, solves
from benchmarks.measure import Scoreboard
from benchmarks.peer import in_each_mode
from benchmarks.plants import PLANTS
from benchmarks.workloads import WORKLOADS, warm_up

ROOT = Path(__file__).parents[1]


def main() -> None:
    known = [*solves.CASES, *PLANTS, *batches.RACES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; default all")
    parser.add_argument("--write", action="store_true", help="put the tables and the chart in docs/ and the README")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown name: {', '.join(sorted(unknown))}")
    if arguments.write and arguments.names:
        parser.error("--write replaces whole tables, so it takes no names")
    names = arguments.names or known

    warm_up()
    board, results = Scoreboard(), report.Results()
    results.steps += [closed_loop.measure(name, board) for name in names if name in PLANTS]
    for name in (name for name in names if name in solves.CASES):
        # Building CasADi's functions takes longer than all else, so both measurements share them.
        workload = solves.CASES[name]()
        peers = in_each_mode(workload)
        results.solves.append(solves.measure(name, workload, peers, board))
        if name in WORKLOADS:
            results.rounds.append(race.measure(name, workload, peers, board))
    results.batches += [batches.measure(name, board) for name in names if name in batches.RACES]
    print("", *results.sections().values(), sep="\n\n")
    if arguments.write:
        report.write(results.sections(), ROOT / "docs" / "benchmarks.md")
        report.write({"headline": report.headline_table(results)}, ROOT / "README.md")
        report.chart(results).savefig(ROOT / "docs" / "benchmark.png", dpi=130)
    board.finish()


if __name__ == "__main__":
    main()
