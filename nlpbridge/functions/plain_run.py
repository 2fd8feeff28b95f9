"""The user's functions run as plain PyTorch: the reference that compiled values are held to."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from nlpbridge import process
from nlpbridge.errors import ModelError
from nlpbridge.functions.digests.digest import Known
from nlpbridge.functions.digests.outline import Outline
from nlpbridge.functions.user import UserFunction
from nlpbridge.irregular import irregular
from nlpbridge.nlp import Vector
from nlpbridge.pytorch import faults, patches
from nlpbridge.pytorch.arguments import for_sharing

# Compiled values may differ from plain ones by AGREEMENT, relatively. To allow for cancellation, they may also differ
# by as much as the plain ones change when each variable moves by JITTER, relatively.
AGREEMENT, JITTER = 1e-7, 1e-11
# Values that are all below this may be mere rounding errors, which say nothing of the function's size.
ROUNDING = 1e-14
PROBE_DISTANCE = 0.05  # from the start, relatively: off any kink there, but likely inside the functions' domain
SHORT = 1000  # Python compares this many numbers sooner than NumPy does

Values = dict[str, Vector]  # by function, flattened; a single NaN where the evaluation failed


@dataclass(frozen=True)
class Probe:
    """What the functions did at one point. Anything else there later means that Python state has changed."""

    x: Vector
    params: Sequence[Tensor]
    values: Values
    digests: dict[str, bytes]
    unsteady: frozenset[str] = frozenset()  # these give the same values, but by another program each time

    def size(self, name: str) -> float:
        """The size that errors in values near zero are measured against: the function's largest here, up to 1."""
        values = self.values[name]
        largest = np.abs(values[np.isfinite(values)]).max(initial=0.0)
        return float(largest) if ROUNDING < largest < 1 else 1.0

    def changes(self, later: Probe) -> set[str]:
        return {
            name
            for name, values in later.values.items()
            if not _repeats(values, self.values[name])
            or (later.digests[name] != self.digests[name] and name not in self.unsteady)
        }


@dataclass(frozen=True)
class PlainFunctions:
    """`leaves` turns a flat point into the tensors that the functions take."""

    users: Sequence[UserFunction]
    leaves: Callable[[Vector], list[Tensor]]

    def values(self, x: Vector, params: Sequence[Tensor], names: Container[str] | None = None) -> Values:
        leaves, params = for_sharing(self.leaves(x)), for_sharing(params)
        return {user.name: _flat_value(user, leaves, params) for user in self._chosen(names)}

    def run(self, x: Vector, params: Sequence[Tensor], names: Container[str] | None = None) -> Probe:
        """The functions' values and digests."""
        return self._run(self._chosen(names), x, params, {})

    def outlines(self, probe: Probe, names: Container[str] | None = None) -> dict[str, Outline]:
        leaves, params = for_sharing(self.leaves(probe.x)), for_sharing(probe.params)
        return {user.name: user.outline(leaves, params) for user in self._chosen(names)}

    def _chosen(self, names: Container[str] | None) -> list[UserFunction]:
        return [user for user in self.users if names is None or user.name in names]

    def _run(self, users: Sequence[UserFunction], x: Vector, params: Sequence[Tensor], known: Known) -> Probe:
        probe, leaves, params = Probe(x, params, {}, {}), for_sharing(self.leaves(x)), for_sharing(params)

        def run_all() -> None:
            for user in users:
                value, probe.digests[user.name] = user.digested(leaves, params, known)
                probe.values[user.name] = value.numpy(force=True).reshape(-1)

        process.holding([patches.CONTROL_FLOW, process.NO_COLLECTIONS], run_all)  # patched once for all
        return probe

    def probe(self, x: Vector, params: Sequence[Tensor], known: Known) -> Probe:
        """A first run, in reverse order. That exposes a function which reads a tensor that a later one stores."""
        return self._run(self.users[::-1], x, params, known)

    def generic_probe(
        self, start: Vector, bounds: tuple[Vector, Vector], params: Sequence[Tensor], known: Known, any_params: bool
    ) -> Probe | None:
        """A first run near the start, where nothing vanishes or ties by accident. None if the functions fail there."""
        # A param that is zero would hide a fault in what it multiplies.
        generic_params = [_without_zeros(params)] if any_params and not all(leaf.all() for leaf in params) else []
        x = _generic_point(start, *bounds)
        for trial in (*generic_params, params):
            try:
                probe = self.probe(x, trial, known)
            except ModelError:
                raise
            except Exception:
                continue
            if all(np.isfinite(values).all() for values in probe.values.values()):
                return probe
        return None

    def repeated(self, probe: Probe, known: Known) -> Probe:
        """The probe after a second run, which shows any randomness that PyTorch does not see."""
        again = self._run(self.users, probe.x, probe.params, {key: entry for key, entry in known.items() if entry[2]})
        for name, values in again.values.items():
            if not _repeats(values, probe.values[name]):
                raise ModelError(
                    f"{faults.subject(name)} gave different values when it was run twice at one point, so it draws "
                    f"random numbers or changes state of its own. {faults.FIX_THE_DRAW}"
                )
        return replace(again, unsteady=frozenset(probe.changes(again)))

    def changed_since(self, probe: Probe, names: Container[str] | None = None) -> set[str]:
        """The functions that no longer do what they did at the probe."""
        return probe.changes(self.run(probe.x, probe.params, names))

    def difference(
        self, name: str, ours: Vector, theirs: Vector, x: Vector, params: Sequence[Tensor], size: float
    ) -> str | None:
        """In words, where a function's compiled values at `x` differ from its plain ones, `theirs`."""
        if len(theirs) not in (1, len(ours)):
            return f"{faults.function_label(name)} now returns {len(theirs)} numbers, not {len(ours)}"
        if len(ours) == len(theirs) <= SHORT and math.dist(ours.tolist(), theirs.tolist()) <= AGREEMENT * size:
            return None
        wrong = _differs(ours, theirs, AGREEMENT * size)
        if wrong.any():
            moves = JITTER * x * np.sign([irregular(len(x), variant) for variant in (0, 1)])
            here, *nearby = [self.values(x + move, params, {name})[name] for move in (0.0, *moves, *-moves)]
            with np.errstate(invalid="ignore"):
                allowance = sum(np.nan_to_num(abs(values - here), nan=0.0) for values in nearby)
            if _repeats(here, theirs):  # otherwise it is random, and its changes excuse nothing
                # If the function is zero but for rounding, `size` is far too small a yardstick. The changes just
                # measured then show how large that rounding is.
                noise = min(AGREEMENT, 100 * float(np.max(allowance)))
                wrong = _differs(ours, theirs, allowance + max(AGREEMENT * size, noise))
        if not wrong.any():
            return None
        entry = int(wrong.argmax())
        expected = np.broadcast_to(theirs, ours.shape)[entry]
        return f"{faults.function_label(name)} gives {expected:.10g} in plain PyTorch, but {ours[entry]:.10g} compiled"


def _flat_value(user: UserFunction, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Vector:
    try:
        return user.plainly(variables, params).numpy(force=True).reshape(-1)
    except Exception as error:
        if not faults.is_failed_evaluation(error):
            raise
        return np.array([math.nan])


def _generic_point(start: Vector, lower: Vector, upper: Vector) -> Vector:
    """A point near the start and inside the bounds, at which nothing vanishes or ties by accident."""
    move = PROBE_DISTANCE * np.where(start == 0, 1.0, np.abs(start)) * irregular(len(start))
    room = np.minimum(start - lower, upper - start) / 2 * np.abs(irregular(len(start), 1))
    return start + move.clip(-room, room)


def _without_zeros(params: Sequence[Tensor]) -> list[Tensor]:
    return [leaf.masked_fill(leaf == 0, PROBE_DISTANCE) if leaf.is_floating_point() else leaf for leaf in params]


def _repeats(a: Vector, b: Vector) -> bool:
    """Equal but for the order of sums, which threads and devices may change."""
    if a.shape != b.shape:
        return False
    if a.tobytes() == b.tobytes():
        return True
    largest = np.abs(b, where=np.isfinite(b), out=np.zeros(b.shape)).max(initial=0.0)
    return bool(np.allclose(a, b, rtol=1e-12, atol=1e-14 * largest, equal_nan=True))


def _differs(ours: Vector, theirs: Vector, allowance: Vector | float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        close = np.abs(ours - theirs) <= AGREEMENT * np.abs(ours) + allowance
    return np.where(np.isfinite(ours) & np.isfinite(theirs), ~close, np.isfinite(ours) != np.isfinite(theirs))
