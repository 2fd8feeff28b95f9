"""The race's results as a Markdown table and a chart."""

from __future__ import annotations

import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import cyipopt
import psutil
from matplotlib.figure import Figure

START, END = "<!-- table:start -->", "<!-- table:end -->"


@dataclass
class Row:
    """One workload's sizes, and its times in seconds."""

    name: str
    variables: int
    constraints: int
    round: float
    casadi_round: float
    autograd_round: float | None
    setup: float
    casadi_setup: float
    solve: float
    casadi_solve: float


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "too large"
    unit, size = next((pair for pair in (("s", 1), ("ms", 1e-3)) if seconds >= pair[1]), ("µs", 1e-6))
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def speedup(row: Row) -> str:
    ratio = row.casadi_round / row.round
    return f"{ratio:.1f}x faster" if ratio >= 1 else f"{1 / ratio:.1f}x slower"


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model.group(1) if model else platform.processor() or platform.machine()
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "llvmlite", "casadi", "cyipopt"))
    return (
        f"Measured on one thread of: {processor}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}.\n"
        f"Python {platform.python_version()}, {packages}, IPOPT {'.'.join(map(str, cyipopt.IPOPT_VERSION))}; "
        "CasADi solves with its own build of IPOPT."
    )


def table(rows: list[Row]) -> str:
    lines = [
        "| Workload | Variables | Constraints | Round: nlpbridge | CasADi | autograd by hand | Against CasADi "
        "| Set-up: nlpbridge | CasADi | Solve: nlpbridge | CasADi |",
        "|---" + "|--:" * 10 + "|",
    ]
    for row in rows:
        cells = [
            row.name,
            f"{row.variables:,}",
            f"{row.constraints:,}",
            *map(duration, (row.round, row.casadi_round, row.autograd_round)),
            speedup(row),
            *map(duration, (row.setup, row.casadi_setup, row.solve, row.casadi_solve)),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", machine()])


def chart(rows: list[Row]) -> Figure:
    """Dots, since on a logarithmic axis the length of a bar would mean nothing."""
    figure = Figure(figsize=(9, 1.5 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for label, field, colour, marker in (
        ("nlpbridge", "round", "#0072b2", "o"),
        ("CasADi, best mode", "casadi_round", "#e69f00", "s"),
        ("dense autograd by hand (where it fits)", "autograd_round", "#888888", "D"),
    ):
        seconds = [getattr(row, field) or float("nan") for row in rows]
        axes.plot(seconds, range(len(rows)), marker, color=colour, markersize=9, label=label)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(lambda seconds, _: duration(seconds))
    axes.set_xlabel("Time for all five callbacks of one IPOPT iteration (further left is faster)")
    axes.set_yticks(range(len(rows)), [f"{row.name} (n = {row.variables:,})" for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(color="#e5e5e5")
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)

    ratios = axes.secondary_yaxis("right")
    ratios.set_yticks(range(len(rows)), [speedup(row) for row in rows], fontweight="bold")
    ratios.tick_params(length=0)
    ratios.spines[:].set_visible(False)
    axes.annotate("vs. CasADi", (1, 1), (4, 4), xycoords="axes fraction", textcoords="offset points")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def has_markers(page: Path) -> bool:
    return page.is_file() and END in page.read_text(encoding="utf-8").partition(START)[2]


def write(rows: list[Row], page: Path) -> None:
    """Replace what stands between the page's markers, and the chart beside the page."""
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    after = rest.partition(END)[2]
    page.write_text(f"{before}{START}\n\n{table(rows)}\n\n{END}{after}", encoding="utf-8")
    chart(rows).savefig(page.with_name("benchmark.png"), dpi=130)
