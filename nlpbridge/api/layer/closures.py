"""The tensors that a Layer's functions close over and that want gradients.

They become further params of the problem, so that a training step compiles nothing. Where that cannot be done they stay
constants of each capture, and autograd differentiates in them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from nlpbridge.api.instance import Instance
from nlpbridge.api.layer.inputs import First
from nlpbridge.errors import warn
from nlpbridge.functions.closures import ClosureSearch
from nlpbridge.functions.note import Note
from nlpbridge.model.model import Capture
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Vector
from nlpbridge.pytorch.torch_internals import outside_func_transforms, plain_value, under_func_transform

Place = tuple[Vector, Sequence[Tensor]]  # a point, and params


class Closures:
    """After `update`, `instance` is what to solve. Its last params are `as_params`; the others are `by_autograd`."""

    def __init__(self, problem: Instance) -> None:
        self._problem = self.instance = problem
        self.as_params: list[Tensor] = []
        self.by_autograd: list[Tensor] = []
        self._positions: dict[int, int] = {}
        self._form: list[Any] | None = None
        self._note: Note | None = None  # of a state in which all this was found
        self._places: list[Place] = []  # besides the start: where the functions have been seen to use further tensors
        self._has_searched = self._is_complete = self._are_params_refused = self._has_warned = False

    def update(self, first: First, recheck: bool) -> None:
        """Search again, unless nothing that the functions reach has changed."""
        if self._has_searched and (not recheck or (self._note is not None and self._note.holds())):
            return
        self._note, is_transformed = None, under_func_transform()
        with outside_func_transforms():
            params = first()
            search, self._is_complete = self._search([(self._problem.definition.inner_start(), params), *self._places])
            if is_transformed:
                search.require_usable_under_transforms()
            if search.hidden or self._are_params_refused or not self._make_params(search, params):
                self._make_params(ClosureSearch(), params)
                self.by_autograd = list(search.leaves().values())
                self._announce_autograd()
        self._has_searched = True

    def _search(self, places: Iterable[Place]) -> tuple[ClosureSearch, bool]:
        definition, search = self._problem.definition, ClosureSearch()
        ended = [
            search.run(name, function, definition.variables.layout.tensors(x), params[: len(definition.params.names)])
            for x, params in places
            for name, function in definition.functions.items()
        ]
        return search, all(ended)

    def _make_params(self, search: ClosureSearch, params: Sequence[Tensor]) -> bool:
        tensors, definition = list(search.replaceable.values()), self._problem.definition
        self.as_params, self.by_autograd = tensors, []
        positions = {id(tensor): position for position, tensor in enumerate(tensors, len(params))}
        form = [(tensor.shape, tensor.is_floating_point(), tensor.device) for tensor in tensors]
        if form == self._form:
            self._positions.clear()
            self._positions.update(positions)
            return True
        instance = self._problem
        if tensors:
            values = {f"closed-over tensor {k}": plain_value(tensor) for k, tensor in enumerate(tensors)}
            sources = dict(zip(definition.params.names, params, strict=True)) | values
            instance = Instance(definition.closing_over(definition.params.extended(values), positions), sources)
        try:
            instance.capture_with(instance.read_params if tensors else lambda: params)
        except Exception:
            if not tensors:
                raise
            self._are_params_refused = True  # an operation may need a constant, or a function may differentiate in one
            return False
        self.instance, self._positions, self._form = instance, positions, form
        return True

    def _announce_autograd(self) -> None:
        if self.by_autograd and not self._has_warned:
            self._has_warned = True
            warn(
                "A Layer's functions close over tensors that require gradients, and use them where they cannot be "
                "replaced, as in a custom Function or TorchScript. So each change of them compiles the problem again, "
                "and autograd differentiates item by item. Pass them through params, or freeze them."
            )

    def confirm(self, capture: Capture) -> None:
        """The functions have just been rechecked, in the state that the latest update saw."""
        if self._note is None and capture.watch.is_quiet():
            self._note = capture.watch.note

    def may_miss(self, capture: Capture) -> bool:
        """Whether the functions may run other code somewhere than they did in the search."""
        may_branch = capture.needs_autograd or bool(capture.assumptions.listed)
        return may_branch or not self._is_complete

    def has_missed(self, solutions: Iterable[Solution]) -> bool:
        """Whether a branch at one of these solutions uses a further tensor. If so, later searches look there too."""
        known = {*map(id, self.as_params), *map(id, self.by_autograd)}
        for solution in solutions:
            if self.may_miss(solution.require_capture()):
                place = solution.outcome.x, solution.params
                with outside_func_transforms():
                    search, _ = self._search([place])
                if not (search.leaves() if self.by_autograd else search.replaceable | search.hidden).keys() <= known:
                    self._places.append(place)
                    self._has_searched = False
                    return True
        return False
