"""The Lagrangian of a lifted problem, for `param_gradients.py`.

A param may move a kink, as the data do in `abs(A @ x - b)`, and then the solution follows it. Only the pieces tell how.
So the functions are captured with the wanted params as variables, and the same kinks are lifted in that graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from torch import Tensor

from nlpbridge.compiler.capture.function import Captured
from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Kind
from nlpbridge.compiler.kinks.proof import Proof
from nlpbridge.compiler.kinks.rewrite import lifted_graph
from nlpbridge.compiler.kinks.signs import Signs, signs_within
from nlpbridge.compiler.kinks.survey import KinkSurvey
from nlpbridge.compiler.pipeline import device_of_recording, params_by_node, run_passes
from nlpbridge.compiler.runtime.engine import Engine
from nlpbridge.functions.function_mode import Function
from nlpbridge.irregular import irregular
from nlpbridge.model.evaluator import BoundEvaluator
from nlpbridge.model.liftings import trends_of, value_of
from nlpbridge.modeling.companions import RowsModel
from nlpbridge.modeling.constraints import OBJECTIVE
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Vector

AGREEING = 1e-9  # relative to the Lagrangian's terms


def lifted_lagrangian(
    solution: Solution,
    functions: Mapping[str, Function],
    leaves: Callable[[Vector], list[Tensor]],
    point: Vector,
    bounds: tuple[Vector, Vector],
) -> Engine | None:
    """An engine whose objective is L, less the terms of any functions that are missing. `solution` is a lifted one.

    None if other kinks are lifted in that graph, as some rules record more for an operand that varies.
    """
    assert solution.lifting is not None
    layout, n, m = solution.lifting.layout, solution.variables.size, solution.rows.size
    recording = RowsModel(functions, leaves, point, bounds, solution.params, "compiled").capture.recording
    blocks = [block for block in solution.rows.blocks[:-1] if block.name in functions]
    rows = np.concatenate([np.zeros(0, int), *(np.arange(block.start, block.stop) for block in blocks)])
    if (survey := KinkSurvey.of(recording.results, layout.n)) is None:
        return None
    signs = Signs(
        survey,
        signs_within(solution.bounds.lb, solution.bounds.ub),
        partial(value_of, params=solution.params, variables=leaves(point)),
    )
    trends = trends_of(solution.bounds, solution.residuals is not None)[np.append(0, 1 + rows)]
    lifted = lifted_graph(Proof.of(survey, trends, signs), layout.n)
    if not (np.array_equal(lifted.owners, layout.owners) and np.array_equal(lifted.floors, layout.floors)):
        return None
    objective, *constraints = map(views.flatten, [*lifted.results.values(), lifted.rows])
    total, graph = objective, objective.graph
    for block, values in zip([*blocks, solution.rows.blocks[-1]], constraints, strict=True):
        if values.size:
            multipliers = views.flatten(graph.node(Kind.VARIABLE, (), block.shape, n + block.start))
            total = total + algebra.sum_over(multipliers * values, [0])
    captured = {OBJECTIVE: Captured(total, total, device_of_recording(recording))}
    engine = run_passes(recording._replace(captured=captured, results={OBJECTIVE: total}))
    weights = np.zeros(1 + m)
    weights[0], weights[1 + rows], weights[1 + layout.m :] = OBJECTIVE in functions, 1.0, 1.0
    return engine if _agrees(engine, solution, point, weights) else None


def _agrees(engine: Engine, solution: Solution, point: Vector, is_used: Vector) -> bool:
    """With the problem that was solved, beside the point, where no two pieces are equal."""
    evaluator, n = solution.evaluator(), solution.variables.size
    x, weights = point[:n], is_used * np.append(1.0, irregular(is_used.size - 1))
    room = np.minimum(x - solution.bounds.lb, solution.bounds.ub - x)
    x = x + 1e-4 * irregular(n) * np.minimum(room, np.where(x == 0, np.abs(x).max() or 1.0, np.abs(x)))
    terms = (weights * np.append(evaluator.objective(x), evaluator.constraints(x)))[is_used > 0]
    ours = BoundEvaluator(engine, params_by_node(solution.params)).objective(
        np.concatenate([x, weights[1:], point[n + weights.size - 1 :]])
    )
    return bool(abs(ours - terms.sum()) <= AGREEING * np.abs(terms).sum())
