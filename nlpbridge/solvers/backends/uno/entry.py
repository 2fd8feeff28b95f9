"""What the table of solvers needs to know of Uno. unopy is optional, so nothing here imports it until Uno is used."""

from __future__ import annotations

from typing import Any

from nlpbridge.nlp import Bounds
from nlpbridge.solvers.monitor.monitor import Monitor
from nlpbridge.solvers.task.types import Claim, Task, Units

OPTIONS_WITH_UNITS = frozenset(
    [
        "tr_radius",
        "tr_min_radius",
        "diverging_iterate_threshold",
        "unbounded_objective_threshold",
        "option_file",
        *(
            f"{level}_unscaled_{error}_tolerance"
            for level in ("tight", "acceptable")
            for error in ("primal_infeasibility", "stationarity", "complementarity")
        ),
    ]
)


def why_missing() -> str | None:
    try:
        import unopy  # noqa: F401
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "unopy":
            return "unopy is missing. Uno, which also suits large problems, comes with `pip install unopy`."
        return f"unopy is installed, but importing it raises {type(error).__name__}: {error}."
    return None


def check(task: Task) -> None:
    from nlpbridge.solvers.backends.uno.options import checked_options

    checked_options(task.settings.options or {})


def solve(preset: str, monitor: Monitor) -> Claim:
    from nlpbridge.solvers.backends.uno.driver import solve_with_uno

    return solve_with_uno(preset, monitor)


def restore_report(report: dict[str, Any], units: Units, bounds: Bounds) -> dict[str, Any]:
    per_variable = units.objective / units.variables
    factors = {
        "primal_solution": units.variables,
        "solution_objective": units.objective,
        "solution_constraints": units.rows,
        "constraint_dual_solution": units.objective / units.rows,
        "lower_bound_dual_solution": per_variable,
        "upper_bound_dual_solution": per_variable,
    }
    return report | {name: report[name] * factor for name, factor in factors.items() if name in report}
