"""The user's functions run as plain PyTorch: the reference that compiled values are held to."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults
from nlpbridge.compiler.capture.function_mode import run_on_own
from nlpbridge.compiler.capture.user import UserFunction
from nlpbridge.errors import ModelError
from nlpbridge.nlp import Vector

# Compiled values may differ from plain ones by this much, relatively, plus what moving each variable
# by the second figure does to them; that allows for cancellation.
AGREEMENT, JITTER = 1e-7, 1e-11
PROBE_DISTANCE = 0.05  # from the start, relatively: off any kink there, but likely inside the functions' domain
SHORT = 1000  # Python compares this many numbers sooner than NumPy does

Values = dict[str, Vector]  # by function, flattened; a single NaN where the evaluation failed


@dataclass(frozen=True)
class Probe:
    """The functions' values at one generic point. Other values there later mean that Python state has changed."""

    x: Vector
    params: Sequence[Tensor]
    values: Values


@dataclass(frozen=True)
class PlainFunctions:
    """`leaves` turns a flat point into the tensors that the functions take."""

    users: Sequence[UserFunction]
    leaves: Callable[[Vector], list[Tensor]]

    def values(self, x: Vector, params: Sequence[Tensor], names: Container[str] | None = None) -> Values:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.values(x, params, names)
        with torch.no_grad():
            chosen = [user for user in self.users if names is None or user.name in names]
            return {user.name: _flat_value(user, self.leaves(x), params) for user in chosen}

    def probe(self, start: Vector, bounds: tuple[Vector, Vector], params: Sequence[Tensor], may_branch: bool) -> Probe:
        """Run the functions twice at a generic point, which shows any randomness that PyTorch does not see."""
        # A param that is zero would hide any later change in what it multiplies.
        generic_params = [] if may_branch or all(leaf.all() for leaf in params) else [_without_zeros(params)]
        x = _generic_point(start, *bounds)
        for trial in (*generic_params, params):
            values = self._values_in_domain(x, trial)
            if values is not None:
                probe = Probe(x, trial, values)
                break
        else:
            probe = Probe(start, params, self.values(start, params))
        for name in self.changed_since(probe):
            raise ModelError(
                f"{faults.subject(name)} gave different values when it was run twice at one point, so it draws "
                f"random numbers or changes state of its own. {faults.FIX_THE_DRAW}"
            )
        return probe

    def changed_since(self, probe: Probe, names: Container[str] | None = None) -> Values:
        """The new values of the functions that no longer give what they gave at the probe."""
        now = self.values(probe.x, probe.params, names)
        return {name: values for name, values in now.items() if not _repeats(values, probe.values[name])}

    def difference(self, name: str, ours: Vector, theirs: Vector, x: Vector, params: Sequence[Tensor]) -> str | None:
        """In words, where a function's compiled values at `x` differ from its plain ones, `theirs`."""
        if len(theirs) not in (1, len(ours)):
            return f"{faults.function_label(name)} now returns {len(theirs)} numbers, not {len(ours)}"
        if len(ours) == len(theirs) <= SHORT and math.dist(ours.tolist(), theirs.tolist()) <= AGREEMENT:
            return None
        wrong = _differs(ours, theirs, 0.0)
        if wrong.any():
            moves = JITTER * x * np.random.default_rng(0).choice([-1.0, 1.0], (2, len(x)))
            here, *nearby = [self.values(x + move, params, {name})[name] for move in (0.0, *moves, *-moves)]
            with np.errstate(invalid="ignore"):
                wrong = _differs(ours, theirs, sum(np.nan_to_num(abs(values - here), nan=0.0) for values in nearby))
        if not wrong.any():
            return None
        entry = int(wrong.argmax())
        expected = np.broadcast_to(theirs, ours.shape)[entry]
        return f"{faults.function_label(name)} gives {expected:.10g} in plain PyTorch, but {ours[entry]:.10g} compiled"

    def _values_in_domain(self, x: Vector, params: Sequence[Tensor]) -> Values | None:
        try:
            found = self.values(x, params)
        except ModelError:
            raise
        except Exception:
            return None
        return found if all(np.isfinite(values).all() for values in found.values()) else None


def _flat_value(user: UserFunction, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Vector:
    try:
        return run_on_own(user.name, user.function, user.needs, variables, params).numpy(force=True).reshape(-1)
    except Exception as error:
        if not faults.is_failed_evaluation(error):
            raise
        return np.array([math.nan])


def _generic_point(start: Vector, lower: Vector, upper: Vector) -> Vector:
    """A point near the start and inside the bounds, at which nothing vanishes or ties by accident."""
    rng = np.random.default_rng(0)
    move = PROBE_DISTANCE * np.where(start == 0, 1.0, np.abs(start)) * rng.uniform(0.2, 1.0, len(start))
    room = np.minimum(start - lower, upper - start) / 2
    return start + np.minimum(move, room * rng.uniform(0.2, 1.0, len(start))) * rng.choice([-1.0, 1.0], len(start))


def _without_zeros(params: Sequence[Tensor]) -> list[Tensor]:
    return [leaf.masked_fill(leaf == 0, PROBE_DISTANCE) if leaf.is_floating_point() else leaf for leaf in params]


def _repeats(a: Vector, b: Vector) -> bool:
    """Equal but for the order of sums, which threads and devices may change."""
    if a.shape != b.shape:
        return False
    if a.tobytes() == b.tobytes():
        return True
    scale = np.abs(b, where=np.isfinite(b), out=np.zeros(b.shape)).max(initial=0.0)
    return bool(np.allclose(a, b, rtol=1e-12, atol=1e-14 * scale, equal_nan=True))


def _differs(ours: Vector, theirs: Vector, allowance: Vector | float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        close = np.abs(ours - theirs) <= AGREEMENT * (1 + np.abs(ours)) + allowance
    return np.where(np.isfinite(ours) & np.isfinite(theirs), ~close, np.isfinite(ours) != np.isfinite(theirs))
