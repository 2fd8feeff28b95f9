"""A result in a few lines, as text or HTML."""

from __future__ import annotations

from html import escape

from nlpbridge.diagnostics.formatting import duration, wrapped
from nlpbridge.errors import counted
from nlpbridge.modeling.solution import Solution

_MOST_VARIABLES = 6
_MOST_VALUES = 6


def headline(solution: Solution) -> str:
    outcome = solution.outcome
    return f"{outcome.status.name} after {counted(outcome.nit, 'iteration')} of {outcome.solver}"


def measures(solution: Solution) -> dict[str, str]:
    outcome = solution.outcome
    return {
        "objective": f"{outcome.fun:.8g}",
        "violation": f"{outcome.violation:.2g}",
        "optimality": f"{outcome.optimality:.2g}",
    }


def _rows(solution: Solution) -> list[tuple[str, str]]:
    outcome, blocks = solution.outcome, solution.variables.blocks
    rows = [*measures(solution).items(), ("time", duration(sum(part.seconds for part in outcome.timings.values())))]
    for block in blocks[:_MOST_VARIABLES]:
        values = outcome.x[block.start : block.stop]
        text = ", ".join(f"{value:.6g}" for value in values[:_MOST_VALUES]) + (", ..." * (values.size > _MOST_VALUES))
        shape = f" of shape {block.shape}" if len(block.shape) > 1 or values.size > _MOST_VALUES else ""
        rows.append((block.name, f"[{text}]{shape}" if block.shape else text))
    if len(blocks) > _MOST_VARIABLES:
        rows.append(("...", counted(len(blocks) - _MOST_VARIABLES, "more variable")))
    return rows


def _note(solution: Solution) -> str:
    return "" if solution.outcome.success else f"{solution.outcome.message} See result.explain()."


def as_text(solution: Solution) -> str:
    rows = _rows(solution)
    width = max(len(name) for name, _ in rows)
    lines = [headline(solution), *(f"  {name:<{width}}  {value}" for name, value in rows), wrapped(_note(solution))]
    return "\n".join(lines).rstrip()


def as_html(solution: Solution) -> str:
    colour = "#2e8540" if solution.outcome.success else "#d1403f"
    left = 'style="text-align:left"'
    rows = "".join(
        f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(value)}</td></tr>" for name, value in _rows(solution)
    )
    note = f"<p>{escape(_note(solution))}</p>" if _note(solution) else ""
    return f'<div><b style="color:{colour}">{escape(headline(solution))}</b><table>{rows}</table>{note}</div>'
