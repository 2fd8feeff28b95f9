"""When a loop has settled: each entry is judged by its own size, so that a large one cannot hide a small one."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nlpbridge.loops.inverse import max_abs

ROUNDING = 8  # units in the last place
# Moves within `tol * (1 + abs(entry))` that have neither shrunk nor grown for this many steps are taken for noise.
PATIENCE = 25


class Settling:
    """Follows the iterates of `step` from `start`."""

    def __init__(self, step: Callable[[Tensor], Tensor], start: Tensor, tol: float) -> None:
        self._step, self._tol = step, tol
        self._peaks = start.abs()
        self._noise = torch.zeros_like(start)
        self._probes = self._steps_without_trend = 0
        self._least_move, self._most_move = math.inf, 0.0

    def has_settled(self, previous: Tensor, point: Tensor, is_last: bool) -> bool:
        """Whether the loop may end at `point`, which is the step from `previous`."""
        sizes, moves, rounding = point.abs(), (point - previous).abs(), ROUNDING * torch.finfo(point.dtype).eps
        self._peaks, tol = self._peaks.maximum(sizes), max(self._tol, rounding)
        is_near = moves <= tol * (1 + sizes)
        may_be_noise = moves <= rounding * (1 + max_abs(point))
        if not (is_near | may_be_noise).all():
            return False
        # An entry on its way to zero has no size of its own, so it is judged beside the largest that it has had.
        is_moving = moves > tol * sizes.maximum((tol * self._peaks).clamp(max=1))
        if is_moving.any() and (may_be_noise | ~is_moving).all():
            self._probe(previous, point, rounding)
            is_moving &= moves > self._noise
        if not is_moving.any():
            return True
        move = max_abs(moves * is_moving)
        has_trend = move < self._least_move or move > self._most_move
        self._steps_without_trend = 0 if has_trend else self._steps_without_trend + 1
        if move < self._least_move:
            self._least_move = self._most_move = move
        self._most_move = max(move, self._most_move)
        if is_last and has_trend:  # still converging, so small values must not pass just for being small
            is_near = moves <= tol * (min(1.0, max_abs(self._peaks)) + sizes)
        return (is_last or self._steps_without_trend >= PATIENCE) and bool((is_near | ~is_moving).all())

    def _probe(self, previous: Tensor, point: Tensor, rounding: float) -> None:
        """Measure the step's rounding noise: how far its result moves when unsettled entries change by a few ulps."""
        self._probes += 1
        counter = torch.arange(1, len(point) + 1, dtype=torch.float32, device=point.device)
        shares = (counter * self._probes).sin().square().to(point.dtype) * (point != previous)
        # Towards zero, which keeps probabilities and the like in their domains.
        moved = (self._step(previous * (1 - rounding / 2 * shares)) - point).abs()
        self._noise = self._noise.maximum(2 * moved.nan_to_num(0.0, 0.0))
