"""A second opinion on a custom Function that fails the check on its own arguments.

That check moves the arguments freely, but a Function may be right only on those that it really gets: symmetric
matrices, unit quaternions, a float and its successor. So here the variables move, and the user's whole function runs.
The Function is accepted if the whole derivative is right, and one of these shows that the check really tested it:

- its own results change with the variables as autograd says;
- the whole derivative's error is small beside the share that flows through the Function. This admits a backward pass
  with a convention of its own. A Lie group's, for one, passes on tangent vectors, which only the next Function reads.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.functions.autograd import AutogradMode, run_with_autograd
from nlpbridge.functions.function_mode import Function
from nlpbridge.functions.gradcheck import Gradcheck
from nlpbridge.functions.needs import Needs
from nlpbridge.pytorch import faults

logger = logging.getLogger(__name__)


class Context:
    """The user's function near one point. `whole` checks its derivatives there."""

    def __init__(
        self,
        function: Function,
        needs: Needs,
        variables: Sequence[Tensor],
        params: Sequence[Tensor],
        room: Sequence[Tensor],
    ) -> None:
        self._function, self._needs, self._params = function, needs, params
        self._check_of = partial(Gradcheck, faults.subject(needs.name), point=variables, room=room)
        self.whole = self._check_of(lambda leaves: self._run(None, leaves)[0])
        self._verdicts: dict[tuple[type, int], bool] = {}

    def require(self, custom: type, alone: Gradcheck, order: int) -> None:
        """Raise unless this derivative of the Function `custom` is right. `alone` checks it on its own arguments."""
        if self._verdicts.get((custom, order)):
            return
        try:
            alone(order)
        except ModelError:
            if not self._vouches_for(custom, order):
                raise
        else:
            if order == 2 and self._verdicts.get((custom, 1)):
                # Its gradient failed alone, so passing alone proves little.
                self.whole(order)

    def _vouches_for(self, custom: type, order: int) -> bool:
        if (custom, order) not in self._verdicts:
            results = self._check_of(partial(self._results, custom))
            found = self._verdicts[custom, order] = self.whole.holds(order) and (
                self.whole.confirms(order, partial(self._without, custom))
                or (results.confirms(order) and results.holds(order))
            )
            logger.debug("%s, order %d, fails alone; on the arguments that it gets: %s", custom.__name__, order, found)
        return self._verdicts[custom, order]

    def _run(self, custom: type | None, leaves: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The function's value, and the results of its calls of `custom`."""
        mode = AutogradMode(self._needs, leaves, {})
        mode.watched = custom
        mode.take_fast_path()
        value = run_with_autograd(mode, self._function, leaves, self._params).double()
        return value, [result for result in mode.watched_results if result.requires_grad]

    def _results(self, custom: type, leaves: Sequence[Tensor]) -> Tensor:
        return torch.cat([result.reshape(-1) for result in self._run(custom, leaves)[1]])

    def _without(self, custom: type, leaves: Sequence[Tensor]) -> Tensor:
        """The function's value, with no derivative through `custom`."""
        value, results = self._run(custom, leaves)
        for result in results:
            result.register_hook(lambda adjoint: None if adjoint is None else torch.zeros_like(adjoint))
        return value
