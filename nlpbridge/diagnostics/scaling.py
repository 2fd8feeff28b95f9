"""Quantities whose sizes are far from one. A solve rescales them, but given scales are surer than inferred ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from nlpbridge.diagnostics.findings import Finding
from nlpbridge.diagnostics.formatting import by_block, listed
from nlpbridge.diagnostics.formulation import Derivatives, largest
from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from nlpbridge.nlp import Mask, Vector
from nlpbridge.solvers.optimality.sizes import in_other_units

WELL_SCALED = 1e6  # solvers' tolerances are absolute, near 1e-8, and so assume numbers within this factor of one
_ADVICE = "A solve infers scales from the start. To be sure, give the typical magnitude as {}, or change the units."


def bad_scaling(
    problem: ProblemAtPoint, here: Derivatives, nearby: Sequence[Derivatives], is_constant: Mask
) -> Iterator[Finding]:
    """Whatever has been given a scale is left out, and so are the rows that are constant."""
    given, sizes = problem.scales, problem.sizes
    of_variables = _is_inferred(given.variables, problem.x.size) & (problem.bounds.lb < problem.bounds.ub)
    of_functions = np.concatenate([[given.objective is None], _is_inferred(given.rows, problem.rows.size)])

    # A derivative may be small just here, as at a minimum; it is a matter of scale only if it stays so further off.
    unit = np.ones(problem.x.size) if given.variables is None else np.where(of_variables, 1.0, given.variables)
    here, nearby = here.multiply(unit).tocsr(), [matrix.multiply(unit).tocsr() for matrix in nearby]
    steepest, flattest = largest([here], 1), largest([here, *nearby], 1)
    changes = np.concatenate([[sizes.objective_in_all], sizes.rows])
    varies, reported = (flattest > 0) & np.append(True, ~is_constant), set()
    for phrase, figures, is_extreme in (
        ("the derivatives of {} are as large as", steepest, steepest >= WELL_SCALED),
        ("the derivatives of {} are at most", flattest, flattest <= 1 / WELL_SCALED),
        ("the variables change {} by only about", changes, (changes > 0) & (changes <= 1 / WELL_SCALED)),
    ):
        for function, group in problem.by_function(np.flatnonzero(is_extreme & varies & of_functions)):
            if function not in reported:
                reported.add(function)
                worst = int(group[np.abs(np.log(figures[group])).argmax()])
                variable = problem.variables.entry(int(abs(here[[worst]]).argmax()))
                ending = f", with respect to {variable}." if figures is steepest else "."
                message = f"Bad scaling: {phrase.format(problem.value_name(worst))} {figures[worst]:.1e}{ending}"
                argument = "the Constraint's scale" if worst else "the Problem's objective_scale"
                yield Finding("scaling", "warning", message, _ADVICE.format(argument))

    is_small = in_other_units(sizes.variables, (10 / WELL_SCALED, np.inf), given.variable_blocks)
    for phrase, figures, is_extreme in (
        ("as large as", np.abs(problem.x), np.abs(problem.x) > WELL_SCALED),
        ("only about", sizes.variables, is_small),
    ):
        for _, positions in by_block(problem.variables, np.flatnonzero(is_extreme & of_variables)):
            names, figure = listed(problem.variables, positions), figures[positions].max()
            message = f"Bad scaling: the variable {names} is {phrase} {figure:.1e}."
            yield Finding("scaling", "warning", message, _ADVICE.format("the Problem's scale"))


def _is_inferred(given: Vector | None, size: int) -> Mask:
    return np.ones(size, bool) if given is None else given == 0
