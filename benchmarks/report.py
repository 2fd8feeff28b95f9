"""The results of `make bench` as Markdown tables and a chart."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from matplotlib.axes import Axes
from matplotlib.figure import Figure

SECTIONS = ("solves", "mpc", "batches", "callbacks", "machine")
HEADLINES = {  # the rows that the README repeats
    "acopf": "Optimal power flow on 2,000 buses",
    "rocket": "The Goddard rocket, 25,605 variables",
    "neural_mpc": "Control through a neural network",
    "quadrotor": "One MPC step of a quadrotor, written as a Python loop",
    "car": "One MPC step of a car, likewise",
    "128 dense QPs": "A `Layer` of 128 dense QPs, forward and backward",
    "128 pendulum controllers": "A `Layer` of 128 pendulum controllers, likewise",
}
STYLES = {
    "nlpbridge": ("#0072b2", "o"),
    "CasADi with IPOPT": ("#e69f00", "s"),
    "Fatrop on generated C": ("#009e73", "D"),
    "The peer named": ("#cc79a7", "^"),
}


class SolveRow(NamedTuple):
    """Here and below, times are in seconds. A total is set-up and the first solve."""

    name: str
    variables: int
    iterations: int
    casadi_iterations: int
    solve: float
    casadi_solve: float
    total: float
    casadi_total: float
    own_solve: float | None  # by our own iteration


class MpcRow(NamedTuple):
    name: str
    variables: int
    step: float
    ipopt_step: float
    fatrop_step: float
    first: float
    ipopt_first: float
    fatrop_first: float


class BatchRow(NamedTuple):
    name: str
    peer: str
    seconds: float
    peer_seconds: float


class RoundRow(NamedTuple):
    name: str
    variables: int
    constraints: int
    round: float
    casadi_round: float
    autograd_round: float | None
    setup: float
    casadi_setup: float


@dataclass
class Results:
    solves: list[SolveRow] = field(default_factory=list)
    steps: list[MpcRow] = field(default_factory=list)
    batches: list[BatchRow] = field(default_factory=list)
    rounds: list[RoundRow] = field(default_factory=list)

    def sections(self) -> dict[str, str]:
        repeated = mpc_table(self.steps), batches_table(self.batches)
        texts = solves_table(self.solves), *repeated, rounds_table(self.rounds), machine()
        return dict(zip(SECTIONS, texts, strict=True))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "too large"
    unit, size = next((pair for pair in (("s", 1), ("ms", 1e-3)) if seconds >= pair[1]), ("µs", 1e-6))
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def speedup(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.1f}x faster" if theirs >= ours else f"{ours / theirs:.1f}x slower"


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model.group(1) if model else platform.processor() or platform.machine()
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "llvmlite", "casadi", "cyipopt"))
    return (
        f"Measured on one thread of: {processor}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}.\n"
        f"Python {platform.python_version()}, {packages}, and CasADi's build of IPOPT."
    )


def table(header: str, rows: Iterable[Sequence[Any]]) -> str:
    """A count is written in full, and any other number is a time."""

    def cell(value: Any) -> str:
        return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else duration(value)

    lines = [f"| {' | '.join(map(cell, row))} |" for row in rows]
    return "\n".join([f"| {header} |", "|---" + "|--:" * header.count("|") + "|", *lines])


def solves_table(rows: Sequence[SolveRow]) -> str:
    return table(
        "Workload | Variables | Iterations: nlpbridge | CasADi | Solve: nlpbridge | CasADi | Against CasADi "
        "| By our own iteration | With set-up: nlpbridge | CasADi | Against CasADi",
        (
            (
                *row[:6],
                speedup(row.solve, row.casadi_solve),
                speedup(row.own_solve, row.casadi_solve) if row.own_solve else "",
                *row[6:8],
                speedup(row.total, row.casadi_total),
            )
            for row in rows
        ),
    )


def mpc_table(rows: Sequence[MpcRow]) -> str:
    return table(
        "Plant | Variables | Step: nlpbridge | CasADi with IPOPT | compiled Fatrop | Against IPOPT | Against Fatrop "
        "| First solution: nlpbridge | CasADi with IPOPT | compiled Fatrop",
        ((*row[:5], speedup(row.step, row.ipopt_step), speedup(row.step, row.fatrop_step), *row[5:]) for row in rows),
    )


def batches_table(rows: Sequence[BatchRow]) -> str:
    return table(
        "Batch | Peer | nlpbridge | The peer | Against the peer",
        ((*row, speedup(row.seconds, row.peer_seconds)) for row in rows),
    )


def rounds_table(rows: Sequence[RoundRow]) -> str:
    return table(
        "Workload | Variables | Constraints | Round: nlpbridge | CasADi | autograd by hand | Against CasADi "
        "| Set-up: nlpbridge | CasADi",
        ((*row[:6], speedup(row.round, row.casadi_round), *row[6:]) for row in rows),
    )


def headline_table(results: Results) -> str:
    rows = [(row.name, row.solve, "CasADi with IPOPT", row.casadi_solve) for row in results.solves]
    rows += [(row.name, row.step, "Fatrop on generated C", row.fatrop_step) for row in results.steps]
    rows += [(row.name, row.seconds, row.peer, row.peer_seconds) for row in results.batches]
    shown = ((HEADLINES[name], *row, speedup(row[0], row[2])) for name, *row in rows if name in HEADLINES)
    return f"{table('Problem | nlpbridge | Peer | Its time | Against it', shown)}\n\n{machine().splitlines()[0]}"


class Panel(NamedTuple):
    title: str
    headings: dict[str, str]  # by each style's name, ours first: the heading above the speed-ups
    times: dict[str, Sequence[Any]]  # by each row's label, in that order


def chart(results: Results) -> Figure:
    """Dots, since on a logarithmic axis the length of a bar would mean nothing."""
    ours, ipopt, fatrop, named = STYLES
    panels = [
        Panel(
            "A whole solve, set-up apart",
            {ours: "", ipopt: "vs. IPOPT"},
            {f"{row.name} (n = {row.variables:,})": (row.solve, row.casadi_solve) for row in results.solves},
        ),
        Panel(
            "One step of model-predictive control",
            {ours: "", ipopt: "vs. IPOPT", fatrop: "vs. Fatrop"},
            {f"{row.name} (n = {row.variables:,})": row[2:5] for row in results.steps},
        ),
        Panel(
            "A batch of small problems",
            {ours: "", named: "vs. the peer"},
            {f"{row.name} ({row.peer})": row[2:] for row in results.batches},
        ),
    ]
    panels = [panel for panel in panels if panel.times]
    heights = [len(panel.times) for panel in panels]
    figure = Figure(figsize=(9.5, 0.8 + 0.7 * len(panels) + 0.36 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    legend = {}
    for axes, panel in zip(column, panels, strict=True):
        draw(axes, panel)
        legend |= {line.get_label(): line for line in axes.lines}
    column[-1].set_xlabel("Time on one thread (further left is faster)")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def draw(axes: Axes, panel: Panel) -> None:
    places, times = range(len(panel.times)), list(panel.times.values())
    for label, seconds in zip(panel.headings, zip(*times, strict=True), strict=True):
        colour, marker = STYLES[label]
        axes.plot(seconds, places, marker, color=colour, markersize=9, label=label, zorder=2 + (label == "nlpbridge"))
    axes.set_title(panel.title, loc="left", fontweight="bold", fontsize=11)
    axes.set_xscale("log")
    low, high = min(map(min, times)) / 1.5, max(map(max, times)) * 1.5
    ticks = [first * 10.0**power for power in range(-6, 4) for first in ((1,) if high > 300 * low else (1, 2, 5))]
    axes.set_xticks(ticks, map(duration, ticks))
    axes.minorticks_off()
    axes.set_xlim(low, high)
    axes.set_yticks(places, list(panel.times))
    axes.set_ylim(len(times) - 0.5, -0.5)
    axes.grid(color="#e5e5e5")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for peer, heading in enumerate(list(panel.headings.values())[1:], start=1):
        beside = {"xytext": (10 + 85 * (peer - 1), 0), "textcoords": "offset points"}
        axes.annotate(heading, (1, 1), xycoords="axes fraction", va="bottom", **beside)
        for place, seconds in zip(places, times, strict=True):
            text, where = speedup(seconds[0], seconds[peer]), axes.get_yaxis_transform()
            axes.annotate(text, (1, place), xycoords=where, va="center", fontweight="bold", **beside)


def markers(section: str) -> tuple[str, str]:
    return f"<!-- {section}:start -->", f"<!-- {section}:end -->"


def write(sections: dict[str, str], page: Path) -> None:
    """Replace what stands between each pair of the page's markers."""
    text = page.read_text(encoding="utf-8")
    for section, content in sections.items():
        start, end = markers(section)
        before, _, rest = text.partition(start)
        text = f"{before}{start}\n\n{content}\n\n{end}{rest.partition(end)[2]}"
    page.write_text(text, encoding="utf-8")
