"""Tells when a library raises only because its numbers have broken down at a trial point.

GPyTorch raises where a kernel matrix holds a NaN, or cannot be factorised. Without that check the function would be NaN
there, and a solver would step back. So after such an exception the function is run once more, to see what the check
looked at. If that was a NaN or a failed factorisation, the exception counts as a failed evaluation.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.functions.function_mode import ABOUT_THE_OBJECT, FunctionMode
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.precision import tensors_in


class BreakdownWatch(FunctionMode):
    """Marks the boolean and integer tensors that come from a NaN or from a failed factorisation's status."""

    has_seen_a_breakdown = False  # whether the function's latest Python value came from such a tensor, or from a NaN

    def observe(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if name in ABOUT_THE_OBJECT or torch_internals.under_func_transform():
            return result
        shown = (_shows_breakdown(name, tensor) for tensor in tensors_in(args))
        if name.startswith("linalg_") and name.endswith("_ex"):
            result.info.nlpbridge_shows_breakdown = bool(result.info.any())
        elif type(result) in (bool, int, float) and not name.startswith("is_"):
            self.has_seen_a_breakdown = any(shown)
        elif isinstance(result, Tensor) and not result.is_floating_point() and any(shown):
            result.nlpbridge_shows_breakdown = True  # type: ignore[attr-defined]
        return result


def _shows_breakdown(name: str, tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return getattr(tensor, "nlpbridge_shows_breakdown", False)
    return bool((~tensor.isfinite() if name in ("isfinite", "isinf") else tensor.isnan()).any())


def is_raised_by_a_library(error: BaseException) -> bool:
    """Whether a package other than that of the user's function raised it. The user's own exceptions always stand."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame in frames
        if not faults.is_a_library(frame.f_code.co_filename)
    ]
    return bool(packages) and packages[0] != packages[-1]


def note_breakdown(error: Exception, watch: BreakdownWatch, run_again: Callable[[FunctionMode], object]) -> None:
    """Mark `error` as a failed evaluation, if a run under `watch` shows that it is one."""
    if isinstance(error, ModelError) or faults.is_failed_evaluation(error) or not faults.is_deliberate(error):
        return
    try:
        run_again(watch)
    except Exception as again:
        if type(again) is type(error) and watch.has_seen_a_breakdown:
            faults.mark_as_failed_evaluation(error)
