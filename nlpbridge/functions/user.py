"""One of the user's functions, and the ways in which it can be run."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.functions.autograd import AutogradMode, run_with_autograd
from nlpbridge.functions.breakdowns import BreakdownWatch, is_raised_by_a_library, note_breakdown
from nlpbridge.functions.custom import Check
from nlpbridge.functions.digests.digest import DigestMode, Known
from nlpbridge.functions.digests.outline import Outline, OutlineMode
from nlpbridge.functions.function_mode import Function
from nlpbridge.functions.in_context import Context
from nlpbridge.functions.needs import Needs
from nlpbridge.functions.unwatched import Survey, run_unwatched
from nlpbridge.functions.values import run_plainly
from nlpbridge.pytorch import faults, torch_internals

logger = logging.getLogger(__name__)


class UserFunction:
    def __init__(self, name: str, function: Function) -> None:
        self.name, self.function, self.needs = name, function, Needs(name)
        self.largest_tensor = 0  # the size of the largest tensor that it has been seen to make under autograd
        self._custom_gradchecks: dict[type, Check] = {}
        self._own_gradcheck: Check | None = None
        self._has_run_with_autograd = False
        self._is_unwatched: bool | None = None  # None until a survey has told
        self._digest = b""

    def plainly(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        """Its value, without a graph."""
        return self._run_plainly(variables, params, None)

    def fill_caches(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> None:
        """Run it once, so that any cache which it fills gets plain PyTorch's dtype and holds no graph."""
        with torch_internals.outside_inference(), suppress(Exception):  # the next run meets any fault again
            leaves = [leaf.detach().requires_grad_() for leaf in variables]
            copies = [leaf.clone() for leaf in leaves], [leaf.clone() for leaf in params]
            mode = AutogradMode(self.needs, leaves, {})
            torch.set_grad_enabled(False)  # the mode turns it on for what depends on the variables, and only that
            try:
                mode.run(self.function, *copies, first_run=True)
            finally:
                mode.precision.hand_back(None, lambda copy: not mode.depends(copy))

    def digested(self, variables: Sequence[Tensor], params: Sequence[Tensor], known: Known) -> tuple[Tensor, bytes]:
        """Its value, and the digest of the program that gave it. Outside its domain, the value is one NaN."""
        self.needs.wide_weights.clear()  # they may be stale: a write through `.data` raises no version
        mode = DigestMode(self.needs, known)
        try:
            value = self._run_plainly(variables, params, mode)
        except Exception as error:
            if not faults.is_failed_evaluation(error):
                raise
            value = torch.tensor(math.nan, dtype=torch.float64)
        earlier, self._digest = self._digest, mode.digest()
        if self._is_unwatched and (self._digest != earlier or mode.change):
            self._is_unwatched = None
        return value, self._digest

    def outline(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Outline:
        """The program that it runs, in a form that another machine can compare with its own."""
        self.needs.wide_weights.clear()
        mode = OutlineMode(self.needs)
        try:
            self._run_plainly(variables, params, mode)
        except Exception as error:
            if not faults.is_failed_evaluation(error):
                raise
        return mode.outline()

    def with_autograd(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        """Its value, with a graph."""
        mode = AutogradMode(self.needs, [*variables, *params], self._custom_gradchecks)
        return self._run(mode, variables, params)

    # The eager engine's runs, by the highest order of derivative that will be taken. Float32 weights get no gradient.

    def to_zeroth_order(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        self.needs.expect_any_branch()
        return self.plainly(variables, params)

    def to_first_order(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        """Unless it `is_watched`, a derivative may be NaN where `to_second_order` would correct that."""
        if self._is_unwatched:
            return run_unwatched(self.function, variables, params).double()
        if self.is_watched or not self._has_run_with_autograd:
            return self.to_second_order(variables, params)
        survey = Survey(self.needs, [*variables, *params], self._custom_gradchecks)
        try:
            result = self._run(survey, variables, params)
        except ModelError:  # the survey's own dispatch mode may be the cause; if not, the next run raises too
            self._is_unwatched = False
            return self.to_second_order(variables, params)
        self._is_unwatched = not survey.objection
        if survey.objection:
            logger.debug("slower route: each call in %s is watched, as %s", self.name, survey.objection)
        return result

    def to_second_order(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        mode = AutogradMode(self.needs, [*variables, *params], self._custom_gradchecks)
        if self._has_run_with_autograd:
            mode.take_fast_path()
        return self._run(mode, variables, params)

    def save_copies(self) -> bool:
        """Let it overwrite what autograd has saved, from now on. Returns whether that is new."""
        is_new, self.needs.saved_copies, self._is_unwatched = not self.needs.saved_copies, True, False
        if is_new and self.needs.context is not None:
            self.needs.context.whole.forget()
        return is_new

    @property
    def is_watched(self) -> bool:
        return self._is_unwatched is False

    def _run(self, mode: AutogradMode, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        try:
            result = run_with_autograd(mode, self.function, variables, params, not self._has_run_with_autograd)
        except Exception as error:
            self._note_breakdown(error, variables, params)
            raise
        self._has_run_with_autograd, self.largest_tensor = True, max(self.largest_tensor, mode.largest_tensor)
        faults.check_result(self.name, result)
        return result.double()

    def _run_plainly(self, variables: Sequence[Tensor], params: Sequence[Tensor], mode: DigestMode | None) -> Tensor:
        try:
            return run_plainly(self.function, self.needs, variables, params, mode)
        except Exception as error:
            self._note_breakdown(error, variables, params)
            raise

    def _note_breakdown(self, error: Exception, variables: Sequence[Tensor], params: Sequence[Tensor]) -> None:
        if is_raised_by_a_library(error):
            run_again = partial(run_plainly, self.function, self.needs, variables, params)
            note_breakdown(error, BreakdownWatch(self.needs), run_again)

    def locate(self, variables: Sequence[Tensor], params: Sequence[Tensor], room: Sequence[Tensor]) -> None:
        """Set the point, clear of kinks, for any check of the whole function. Each entry may move by its `room`."""
        self.needs.context = Context(self.function, self.needs, variables, params, room)

    def gradcheck_near(self, variables: Sequence[Tensor], params: Sequence[Tensor], room: Sequence[Tensor]) -> None:
        """Check autograd's gradient now, and its second derivative when `gradcheck` is asked for that."""
        self.locate(variables, params, room)
        self._own_gradcheck = self.needs.context.whole
        self.gradcheck(1)

    def gradcheck(self, order: int) -> None:
        """Raise if a derivative of this order disagrees with finite differences. Each check runs only once."""
        for check in (*self._custom_gradchecks.values(), self._own_gradcheck):
            if check is not None:
                check(order)
