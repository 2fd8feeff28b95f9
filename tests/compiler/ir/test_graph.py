"""What the tensor graph shares and folds as it is built."""

import torch

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Graph, Kind
from nlpbridge.compiler.ir.symbolic import call


def variable(*shape):
    return Graph().node(Kind.VARIABLE, (), shape, 0)


def test_equal_nodes_and_equal_constants_are_shared():
    x = variable(3)
    assert x + x.graph.constant(torch.ones(3)) is x + x.graph.constant(torch.ones(3))
    assert x * x is call("square", x)


def test_constants_that_differ_in_an_unsampled_entry_are_not_shared():
    graph, other = Graph(), torch.zeros(1000)
    other[1] = 1
    assert graph.constant(torch.zeros(1000)) is not graph.constant(other)


def test_operations_on_constants_are_folded():
    assert (Graph().constant(torch.arange(3)) * 2 + 1).tensor().tolist() == [1, 3, 5]


def test_views_that_undo_each_other_vanish():
    x = variable(2, 3)
    assert views.permute(views.permute(x, (1, 0)), (1, 0)) is x
    assert views.reshape(views.reshape(x, (6,)), (2, 3)) is x


def test_a_comparison_is_not_active():
    x = variable(3)
    assert [node.active for node in (x + 1, x > 0, call("stop_gradient", x))] == [True, False, False]
