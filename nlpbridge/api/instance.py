"""A problem with values for its params: the one way in for `Problem`, `solve_many` and `Layer`."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.result import Result
from nlpbridge.api.solve import History, Solve
from nlpbridge.model.model import Capture, Model
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.params import Sources
from nlpbridge.solvers import Task


class Instance:
    """A definition, its model, and the user's own objects behind the params. Threads may share one."""

    def __init__(self, definition: Definition, sources: Sources) -> None:
        self.definition = definition
        self.sources = sources
        self.history = History()

    @cached_property
    def model(self) -> Model:
        """Captured when it is first needed, so that unpickling costs nothing."""
        return self.definition.new_model(self.read_params())

    def capture_with(self, params: Callable[[], Sequence[Tensor]]) -> None:
        """Make the model with these params, unless there is one."""
        if "model" not in vars(self):
            self.model = self.definition.new_model(params())

    def read_params(self) -> Sequence[Tensor]:
        """The params' present values."""
        return self.definition.params.read(self.sources)

    def with_params(self, params: Mapping[str, Any] | None) -> Instance:
        """An instance with other values for some of the params, sharing the model."""
        other = Instance(self.definition, self.definition.params.updated(self.sources, params))
        other.model, other.history = self.model, self.history
        return other

    def refresh(self) -> Capture:
        """The capture of the functions as they are now."""
        params, fit = self.read_params(), self.definition.fit
        capture = self.model.refresh(params)
        if fit is not None:  # results that come back from workers may need them, after the functions have changed
            fit.capture_residuals(capture, params)
        return capture

    def task(self) -> Task:
        """The flat problem as it was defined, on the latest capture."""
        params, definition = self.read_params(), self.definition
        capture = self.model.variant(params)
        return Task(capture.evaluator(params), definition.variables.start, definition.bounds(capture))

    def solve(self, arguments: SolveArguments, keep: Callable[[Result], object]) -> Result:
        """`keep` gets the result too, even one that an exception or Ctrl-C ends."""
        params = self.definition.params
        values = params.read(params.updated(self.sources, arguments.params))
        return Solve(self.definition, self.model, self.history, values, arguments, keep).run()

    def __deepcopy__(self, memo: dict[int, Any]) -> Instance:
        """The modules and tensors that it reaches are copied as part of whatever else is being copied."""
        from nlpbridge.api.copying import packed, unpacked

        return unpacked(*copy.deepcopy(packed(self, (nn.Module, Tensor, type)), memo))

    def state_in_a_copy(self) -> dict[str, Any]:
        return {"definition": self.definition, "sources": self.sources, "history": History()}

    def __getstate__(self) -> bytes:
        import cloudpickle  # carries lambdas, whichever pickler the caller uses

        return cloudpickle.dumps((self.definition, self.sources))

    def __setstate__(self, state: bytes) -> None:
        Instance.__init__(self, *pickle.loads(state))
