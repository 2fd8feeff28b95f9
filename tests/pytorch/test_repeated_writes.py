"""A corrected write gives the CPU's result in whichever order its entries land, as on a GPU."""

import pytest
import torch

from nlpbridge.pytorch.corrections.indices import with_lasting_values
from tests.compiler.checks import random

INDEX = torch.tensor([2, 0, 2, 2, 0])
WRITES = {
    "index_put": (lambda index: [[index]], random(5, 3)),
    "index_copy": (lambda index: [0, index], random(5, 3)),
    "scatter": (lambda index: [0, index[:, None].expand(5, 3)], random(5, 3)),
    "put": (lambda index: [index], random(5)),
}


@pytest.mark.parametrize("name", WRITES)
def test_the_order_of_writes_makes_no_difference(name):
    (where, values), target, write = WRITES[name], random(4, 3), getattr(torch.ops.aten, name)
    corrected = with_lasting_values(name, target, *where(INDEX), values)[-1]
    backwards = write(target, *where(INDEX.flip(0)), corrected.flip(0))
    assert torch.equal(backwards, write(target, *where(INDEX), values))
