"""Connects a stage to the arrays of the program around it."""

from __future__ import annotations

import numpy as np

from nlpbridge.compiler.autodiff.triplets import Triplets, as_triplets
from nlpbridge.compiler.ir.graph import Kind
from nlpbridge.compiler.lowering.program import PlacedStage, Program
from nlpbridge.compiler.runtime.spmv import Sources
from nlpbridge.compiler.stages.stage import Stage
from nlpbridge.jit.plans import PythonStep
from nlpbridge.jit.subset import Ints
from nlpbridge.nlp import Mask, Vector


def _as_slice(slots: Ints) -> slice | Ints:
    """The slots as a slice if they are consecutive, since a slice reads without a copy."""
    is_run = len(slots) > 0 and bool((np.diff(slots) == 1).all())
    return slice(int(slots[0]), int(slots[-1]) + 1) if is_run else slots


def _add_at(array: Vector, where: slice | Ints, values: Vector) -> None:
    if isinstance(where, slice):
        array[where] += values
    else:
        np.add.at(array, where, values)


class StageLink:
    """A stage's values and derivatives as steps of a plan. `users` has the flags OBJECTIVE and CONSTRAINTS."""

    def __init__(
        self, program: Program, placed: PlacedStage, stage: Stage, users: int, values: Vector, read: Mask
    ) -> None:
        self.placed, self.stage, self.users, self.results = placed, stage, users, placed.results
        self._program, self._values = program, values
        pairs = list(zip(placed.region.inputs, placed.inputs, strict=True))
        self._inputs = [_as_slice(slots) for node, slots in pairs if node.kind is not Kind.PARAM]
        self._active_slots = [slots for node, slots in pairs if node.active]
        self._active = [_as_slice(slots) for slots in self._active_slots]
        self.reads_defined = any((slots >= program.first_defined).any() for slots in self._active_slots)
        self._is_read = bool(read[placed.results].any())
        self.is_wanted = self._is_moved = self._is_exported = False

    def forget(self) -> None:
        self._is_moved = self._is_exported = False
        self.stage.forget()

    def forward(self, _: Vector) -> None:
        """Give the stage its inputs. Its results are fetched now only if a kernel or a defined variable reads them.

        If only outputs read them, the fetch waits for `export`, which a derivative's callback never needs.
        """
        if self.is_wanted:
            if not self._is_moved:
                self.stage.move([self._values[where] for where in self._inputs])
                self._is_moved = True
            if self._is_read:
                self.export(_)

    def export(self, _: Vector) -> None:
        """Copy the stage's results into their slots, once at each point."""
        if not self._is_exported:
            self._values[self.results] = self.stage.values()
            self._is_exported = True

    def vjp_step(self, adjoints: Vector) -> PythonStep:
        """A step that adds the results' adjoints to the inputs'."""

        def step(_: Vector) -> None:
            for where, part in zip(self._active, self.stage.vjp(adjoints[self.results]), strict=True):
                _add_at(adjoints, where, part)

        return step

    def vjp_step_to_output(self, adjoints: Vector) -> PythonStep:
        """Likewise, but the variables' adjoints are added to the plan's output."""
        n, routes = self._program.n, []
        for slots in self._active_slots:
            sides = [(side, np.flatnonzero(side)) for side in (slots < n, slots >= n)]
            routes.append([(_as_slice(which), _as_slice(slots[side])) for side, which in sides])  # type: ignore[arg-type]

        def step(out: Vector) -> None:
            for route, part in zip(routes, self.stage.vjp(adjoints[self.results]), strict=True):
                for array, (which, where) in zip((out, adjoints), route, strict=True):
                    if isinstance(which, slice) or len(which):
                        _add_at(array, where, part[which])

        return step

    def jvp_step(self, tangents: Vector) -> PythonStep:
        def step(_: Vector) -> None:
            tangents[self.results] = self.stage.jvp([tangents[where] for where in self._active])

        return step

    def hvp_step(self, adjoints: Vector, tangents: Vector, out: Vector) -> PythonStep:
        """A step that adds the stage's own Hessian times the inputs' tangents to `out`."""

        def step(_: Vector) -> None:
            parts = self.stage.hvp(adjoints[self.results], [tangents[where] for where in self._active])
            for where, part in zip(self._active, parts, strict=True):
                _add_at(out, where, part)

        return step

    def jacobian(self, needed: Mask, sources: Sources) -> tuple[Triplets, PythonStep]:
        """The derivatives of the needed results by the inputs, and the step that computes them."""
        block, slots = self.stage.jacobian_block(needed[self.results]), np.concatenate(self._active_slots)
        values = np.zeros(len(block.rows))
        places = sources.add(values) + np.arange(len(values))
        found = as_triplets(self.results.start + block.rows, slots[block.cols], 1.0, places)

        def step(_: Vector) -> None:
            values[:] = block.compute()

        return found.take(self._program.active[found.cols] & needed[found.rows]), step

    def hessian(self, adjoints: Vector, sources: Sources) -> tuple[Triplets, PythonStep]:
        """One triangle of the Hessian of the results weighted by their adjoints, and the step that computes it."""
        block, slots = self.stage.hessian_block(), np.concatenate(self._active_slots)
        values, rows, cols = np.zeros(len(block.rows)), slots[block.rows], slots[block.cols]
        # Two inputs that are the same stored value put both of their mixed derivatives on the diagonal.
        factors = np.where((rows == cols) & (block.rows != block.cols), 2.0, 1.0)
        found = as_triplets(rows, cols, factors, sources.add(values) + np.arange(len(values)))

        def step(_: Vector) -> None:
            if len(values):
                values[:] = block.compute(adjoints[self.results])

        return found.take(self._program.active[rows] & self._program.active[cols]), step
