"""Each lowering pass by itself, on a small graph."""

import numpy as np
import pytest
import torch

from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Graph, Kind, toposort
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.compiler.lowering import splitting
from nlpbridge.compiler.lowering.batching import batched
from nlpbridge.compiler.lowering.cuts import MAX_SUMMANDS, STORED, TERM, choose_cuts
from nlpbridge.compiler.lowering.elements import find_elements
from nlpbridge.compiler.lowering.partition import Region, partition
from nlpbridge.compiler.lowering.program import make_program
from nlpbridge.compiler.lowering.scalar_graph import ACTIVE, FIRST_OPERATOR, LINEAR, NAMES, OUTPUT
from nlpbridge.compiler.lowering.scalarize import scalarize
from nlpbridge.compiler.lowering.simplify import simplify
from nlpbridge.compiler.lowering.slots import allocate_slots
from tests.compiler.checks import random


def variable(*shape):
    return Graph().node(Kind.VARIABLE, (), shape, 0)


def unbound(n):
    x = variable(n)
    return [views.select(x, 0, k) for k in range(n)]


def simplified(n, *results):
    scalars, _ = scalarize(toposort(results), results, n, 0)
    simplify(scalars)
    return scalars


def operators(scalars, chosen):
    return [NAMES[code] for code in scalars.codes[chosen].tolist() if code >= FIRST_OPERATOR]


def test_batching_joins_independent_products_but_not_a_chain():
    x = variable(4, 40)
    matrix, rows = x.graph.constant(random(40, 40)), [views.narrow(x, 0, k, 1) for k in range(4)]

    def layer(row):
        return call("tanh", algebra.matrix_product(row, matrix))

    def counts(results):
        operations = [node.operation for node in toposort(batched(results))]
        return operations.count("matmul"), operations.count("tanh")

    assert counts([layer(row) for row in rows]) == (1, 1)
    assert counts([layer(layer(layer(rows[0])))]) == (3, 3)


@pytest.mark.parametrize(("width", "staged"), [(10, []), (200, [["matmul", "tanh", "sum"]])])
def test_partition_stages_a_large_product_until_its_result_is_narrow(width, staged):
    x = variable(1, width)
    hidden = call("tanh", algebra.matrix_product(x, x.graph.constant(random(width, width))))
    steps = partition([call("exp", algebra.sum_over(hidden, [1]))], [])
    regions = [step for step in steps if isinstance(step, Region)]
    assert [[node.operation for node in region.nodes if node.kind is not Kind.VIEW] for region in regions] == staged
    assert steps[-1].operation == "exp"


def test_scalarize_makes_no_node_for_a_view():
    x = variable(2, 2)
    transposed = views.permute(x, (1, 0))
    scalars, _ = scalarize([x, transposed], [transposed], 4, 0)
    assert scalars.size == 8
    assert scalars.operands.reshape(-1, 3)[scalars.codes == OUTPUT, 0].tolist() == [0, 2, 1, 3]


def test_simplify_merges_equal_scalars_of_different_tensors():
    x = variable(3)
    a, b = views.select(x, 0, 0), views.select(x, 0, 1)
    scalars = simplified(3, call("sin", x), call("sin", views.narrow(x, 0, 1, 2)), a / b, b / a)
    assert operators(scalars, scalars.uses > 0) == ["sin", "sin", "sin", "div", "div"]


def test_simplify_merges_products_and_sums_in_either_order():
    x = variable(80)
    a, b = views.narrow(x, 0, 0, 40), views.narrow(x, 0, 37, 40)
    scalars = simplified(80, a * b, b * a, a + b, b + a)
    assert operators(scalars, scalars.uses > 0) == ["mul"] * 40 + ["add"] * 40


def test_a_cost_on_some_time_steps_leaves_all_steps_one_type():
    states = unbound(3)

    def step(state):
        state = state * state
        for _ in range(120):
            state = call("sin", state)
        return state

    scalars = simplified(3, *(state * state for state in states[1:]), *map(step, states))
    assert np.bincount(find_elements(scalars, choose_cuts(scalars)).types).tolist() == [2, 3]


def test_simplify_folds_zeros():
    a, b = unbound(2)
    scalars = simplified(2, call("exp", a) * 0 + call("sin", b) + ((a + 0) * b - a * b))
    assert operators(scalars, scalars.uses > 0) == ["sin"]


def test_simplify_flags_linear_and_active_nodes():
    a, b = unbound(2)
    scalars = simplified(2, (2 * a - b) / 3, a / b, call("floor", a))
    assert operators(scalars, scalars.flags & LINEAR > 0) == ["mul", "sub", "div"]
    assert operators(scalars, scalars.flags & ACTIVE == 0) == ["floor"]


@pytest.mark.parametrize(
    ("n", "defined", "terms"),
    [(MAX_SUMMANDS, [], ["log"]), (MAX_SUMMANDS + 1, ["add"], ["square"] * (MAX_SUMMANDS + 1) + ["log"])],
)
def test_only_a_wide_sum_is_cut(n, defined, terms):
    x = variable(n)
    scalars = simplified(n, call("log", algebra.sum_over(x * x, [0])))
    cuts = choose_cuts(scalars)
    assert operators(scalars, cuts.roles & STORED > 0) == defined
    assert operators(scalars, cuts.roles & TERM > 0) == terms
    assert cuts.levels.max() == 1 + len(defined)


@pytest.mark.parametrize(("summands", "defined"), [(2 * MAX_SUMMANDS, []), (2 * MAX_SUMMANDS + 1, ["add"])])
def test_a_moderate_sum_of_few_inputs_is_not_cut(summands, defined):
    x = variable(1)
    waves = call("sin", x * x.graph.constant(random(summands)))
    scalars = simplified(1, call("exp", algebra.sum_over(waves, [0])))
    assert operators(scalars, choose_cuts(scalars).roles & STORED > 0) == defined


def test_terms_that_share_work_are_one_element_and_like_elements_one_type():
    a, b, c = unbound(3)
    scalars = simplified(3, *(call(name, product) for product in (a * b, b * c) for name in ("sin", "cos")), a / c)
    elements = find_elements(scalars, choose_cuts(scalars))
    assert elements.types.tolist() == [0, 0, 1]
    assert np.diff(elements.term_starts).tolist() == [2, 2, 1]


@pytest.mark.parametrize(("budget", "types"), [(splitting.COST_IN_ALL, 4), (0, 2)])
def test_types_over_the_budget_are_split_into_operators(budget, types, monkeypatch):
    monkeypatch.setattr(splitting, "COST_IN_ALL", budget)
    names = [(outer, inner) for outer in ("sin", "exp") for inner in ("sin", "exp")]
    scalars = simplified(4, *(call(outer, call(inner, x)) for (outer, inner), x in zip(names, unbound(4), strict=True)))
    cuts = choose_cuts(scalars)
    _, elements = splitting.split_costly_types(scalars, cuts, find_elements(scalars, cuts))
    assert len(set(elements.types.tolist())) == types


def test_only_constants_that_differ_between_elements_get_a_table():
    x = variable(3)
    scalars = simplified(3, call("sin", 2 * x + x.graph.constant(torch.tensor([4, 5, 6]))))
    cuts = choose_cuts(scalars)
    (sines,) = allocate_slots(scalars, cuts, find_elements(scalars, cuts), 3).element_sets
    assert (sines.inputs.tolist(), sines.constants.tolist()) == ([[0, 1, 2]], [[4, 5, 6]])


def test_a_linear_form_collects_its_coefficients():
    a, b = unbound(2)
    scalars = simplified(2, 2 * (a + call("sin", b)) - a / 4 + 3)
    cuts = choose_cuts(scalars)
    program = make_program(scalars, cuts, allocate_slots(scalars, cuts, find_elements(scalars, cuts), 2), [], 2)
    coefficients = dict(zip(program.forms.indices.tolist(), program.forms.data.tolist(), strict=True))
    assert coefficients == {0: 1.75, program.n_stored: 3, program.element_sets[0].term_slot(0): 2}
