"""Connects the driver of a held operation to the arrays of the program around it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nlpbridge.compiler.autodiff.triplets import Triplets, as_triplets
from nlpbridge.compiler.held.driver import Driver, LocalBlock, copying
from nlpbridge.compiler.ir.held import Held
from nlpbridge.compiler.lowering.program import PlacedStage, Program
from nlpbridge.compiler.runtime.spmv import gather
from nlpbridge.jit.plans import Calls, chained, check_indices
from nlpbridge.nlp import Mask, Vector

# From the inputs, which of them are active, and the results.
MakeDriver = Callable[[Held, Vector, Mask, Vector], Driver]


class HeldLink:
    def __init__(self, program: Program, placed: PlacedStage, make_driver: MakeDriver, values: Vector) -> None:
        (node,), (slots,) = placed.region.outputs, placed.inputs
        self.placed, self.results, self.is_active = placed, placed.results, node.active
        self._is_steady, inputs = node.data.is_steady, np.zeros(len(slots))
        self._slots = np.append(slots, np.arange(self.results.start, self.results.stop))
        self._active = program.active[self._slots]
        self.driver = make_driver(node.data, inputs, program.active[slots], values[self.results])
        self.forward = chained([gather(values, slots, inputs), self.driver.values()])

    def first_derivatives(self, block: LocalBlock, first: int, partials: Vector) -> tuple[Triplets, Mask, Calls]:
        """The Jacobian's triplets, which of them vary, and the calls that put their values at `first` in `partials`."""
        check_indices(block.rows, self.results.stop - self.results.start)
        check_indices(block.cols, len(self._slots))
        rows, cols, kept = self.results.start + block.rows, self._slots[block.cols], self._active[block.cols]
        if (cols >= rows).any():
            raise IndexError("a result of a held operation depends on a later one")
        varies = ~np.broadcast_to(block.is_constant, kept.shape) | (not self._is_steady)
        triplets = as_triplets(rows, cols, 1.0, first + np.arange(len(rows)))
        return triplets.take(kept), varies[kept], _placing(block, first, partials)

    def second_derivatives(self, block: LocalBlock, first: int, partials: Vector) -> tuple[Triplets, Calls]:
        check_indices(np.append(block.rows, block.cols), len(self._slots))
        rows, cols = self._slots[block.rows], self._slots[block.cols]
        # Two inputs that are the same stored value put both of their mixed derivatives on the diagonal.
        factors = np.where((rows == cols) & (block.rows != block.cols), 2.0, 1.0)
        triplets = as_triplets(rows, cols, factors, first + np.arange(len(rows)))
        return triplets.take(self._active[block.rows] & self._active[block.cols]), _placing(block, first, partials)


def _placing(block: LocalBlock, first: int, partials: Vector) -> Calls:
    return chained([block.calls, copying(block.values, partials[first : first + len(block.rows)])])
