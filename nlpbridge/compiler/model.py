"""The user's functions as an evaluator, kept true to the Python that they are written in."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults
from nlpbridge.compiler.capture.function_mode import Function, run_on_own
from nlpbridge.compiler.capture.user import UserFunction
from nlpbridge.compiler.evaluator import BoundEvaluator
from nlpbridge.compiler.pipeline import Build, build, by_node
from nlpbridge.compiler.runtime.engine import Engine
from nlpbridge.errors import ModelError, warn
from nlpbridge.modeling.layout import Layout
from nlpbridge.nlp import Evaluator, Vector

if TYPE_CHECKING:
    from nlpbridge.compiler.inspection import Inspection

# Compiled values may differ from plain ones by this much, relatively, plus what moving each variable
# by the second figure does to them; that allows for cancellation.
AGREEMENT, JITTER = 1e-7, 1e-11
PROBE_DISTANCE = 0.05
SHORT = 1000  # Python compares this many numbers sooner than NumPy does


class Model:
    """Captures the functions at `start`, which lies inside the flat `bounds`.

    The first function is the objective. Each takes the variables' leaves and the params' leaves. The params
    that any method gets are contiguous, were not made in inference mode, and are never changed afterwards.
    """

    def __init__(
        self,
        functions: Mapping[str, Function],
        layout: Layout,
        start: Vector,
        params: Sequence[Tensor],
        engine: str,
        bounds: tuple[Vector, Vector],
    ) -> None:
        self._functions, self._route, self._bounds = functions, engine, bounds
        self._lock = threading.RLock()
        self._announced: set[str] = set()
        self._seconds = 0.0
        self._leaves, self._start = layout.tensors, start
        with torch.inference_mode(False):
            self._point = self._leaves(start)
        self._generic = _generic_point(self._start, *bounds)
        self._build: Build
        self.engine: Engine
        self.recapture(params)

    @property
    def setup_seconds(self) -> float:
        """All time spent so far on capturing and compiling."""
        return self._seconds + self.engine.build_seconds

    def evaluator(self, params: Sequence[Tensor]) -> Evaluator:
        """It follows any later capture."""
        return BoundEvaluator(self, by_node(params))

    def refresh(self, params: Sequence[Tensor]) -> None:
        """Capture again if the functions no longer give what they gave after the last capture."""
        with self._lock:
            try:
                now = self._plain_values(self._probe, self._probe_params, self._build.captured)
            except Exception:  # capturing either copes with what changed, or raises this again
                now = None
            if self._is_whole and now is not None and all(_repeats(now[name], self._probed[name]) for name in now):
                self.engine.forget()  # stages that call the user's code see its changes by themselves
            else:
                self.recapture(params)

    def recapture(self, params: Sequence[Tensor]) -> None:
        with self._lock, torch.inference_mode(False):
            start, self._is_whole = time.perf_counter(), False  # if this raises, the probe is newer than the engine
            self._seconds = self.setup_seconds if hasattr(self, "_build") else 0.0
            self._users = [UserFunction(name, function) for name, function in self._functions.items()]
            eager = dict.fromkeys(self._functions, "") if self._route == "eager" else {}
            built = build(self._users, self._point, params, eager)
            self._take_probe(params, bool(built.eager))
            wrong = self._differences(built, self._probe, self._probe_params, self._probed)
            if wrong:
                reason = "its recording gives other values than it does, so some value must leave PyTorch unseen"
                built = build(self._users, self._point, params, built.eager | dict.fromkeys(wrong, reason))
            built.engine.forget()
            self._accept(built)
            built.engine.build_seconds = 0.0
            self._seconds += time.perf_counter() - start
            self._is_whole = True

    def disagreement(self, x: Vector, params: Sequence[Tensor]) -> str | None:
        """In words, where the compiled values at `x` differ from those of the functions themselves."""
        with self._lock:
            plain = self._plain_values(x, params, self._build.captured)
            return next(iter(self._differences(self._build, x, params, plain).values()), None)

    def run_with_autograd(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> dict[str, Tensor]:
        """Every function on these leaves, with its graph."""
        with torch.inference_mode(False), torch.enable_grad():
            return {user.name: user.with_autograd(variables, params) for user in self._users}

    def inspection(self) -> Inspection:
        """Facts about the latest capture, for diagnostics."""
        from nlpbridge.compiler.inspection import Inspection  # a solve that goes well never needs it

        with self._lock:
            return Inspection(self._build, self._users, self._leaves, self._start, self._probe_params)

    def _accept(self, built: Build) -> None:
        for user in self._users:
            reason, subject = built.eager.get(user.name), faults.subject(user.name)
            if reason and self._route == "compiled":
                raise ModelError(f'{subject} cannot be compiled: {reason}. Or pass engine="auto".')
            if user.name in built.eager or user.needs.audit:
                room = np.minimum(self._probe - self._bounds[0], self._bounds[1] - self._probe)
                user.audit_near(self._leaves(self._probe), self._probe_params, self._leaves(room))
            if reason and user.name not in self._announced:
                self._announced.add(user.name)
                warn(f"{subject} runs on the eager engine, which is slower and dense: {reason}.")
        self._build, self.engine = built, built.engine
        self.shapes = {name: node.shape for name, node in built.results.items()}
        self.engines = {name: "eager" if name in built.eager else "compiled" for name in built.results}

    def _take_probe(self, params: Sequence[Tensor], may_branch: bool) -> None:
        """Run the functions twice at a generic point, which shows any randomness that PyTorch does not see."""
        # A param that is zero would hide any later change in what it multiplies.
        generic_params = [] if may_branch or all(leaf.all() for leaf in params) else [_without_zeros(params)]
        self._probe = self._generic
        for trial in (*generic_params, params):
            self._probe_params, probed = trial, self._values_in_domain(self._generic, trial)
            if probed is not None:
                break
        else:
            self._probe, probed = self._start, self._plain_values(self._start, params, self._functions)
        self._probed = probed
        for name, values in self._plain_values(self._probe, self._probe_params, self._functions).items():
            if not _repeats(values, self._probed[name]):
                raise ModelError(
                    f"{faults.subject(name)} gave different values when it was run twice at one point, so it draws "
                    f"random numbers or changes state of its own. {faults.FIX_THE_DRAW}"
                )

    def _values_in_domain(self, x: Vector, params: Sequence[Tensor]) -> dict[str, Vector] | None:
        try:
            found = self._plain_values(x, params, self._functions)
        except ModelError:
            raise
        except Exception:
            return None
        return found if all(np.isfinite(values).all() for values in found.values()) else None

    def _plain_values(self, x: Vector, params: Sequence[Tensor], names: Mapping[str, object]) -> dict[str, Vector]:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self._plain_values(x, params, names)
        with torch.no_grad():
            return {user.name: _flat_value(user, self._leaves(x), params) for user in self._users if user.name in names}

    def _differences(
        self, built: Build, x: Vector, params: Sequence[Tensor], plain: dict[str, Vector]
    ) -> dict[str, str]:
        if not built.captured:
            return {}
        bound, found, end = by_node(params), {}, 0
        flat = np.concatenate([built.engine.evaluate(name, bound, x, None) for name in ("objective", "constraints")])
        for name, node in built.results.items():
            start, end = end, end + node.size
            if name not in built.captured:
                continue
            ours, theirs = flat[start:end], plain[name]
            if len(theirs) not in (1, len(ours)):
                found[name] = f"{faults.label(name)} now returns {len(theirs)} numbers, not {len(ours)}"
                continue
            if len(ours) == len(theirs) <= SHORT and math.dist(ours.tolist(), theirs.tolist()) <= AGREEMENT:
                continue
            wrong = _differs(ours, theirs, 0.0)
            if wrong.any():
                moves = JITTER * x * np.random.default_rng(0).choice([-1.0, 1.0], (2, len(x)))
                nearby = [self._plain_values(x + move, params, {name: None})[name] for move in (*moves, *-moves)]
                with np.errstate(invalid="ignore"):
                    wrong = _differs(
                        ours, theirs, sum(np.nan_to_num(abs(values - theirs), nan=0.0) for values in nearby)
                    )
            if wrong.any():
                entry = int(wrong.argmax())
                expected = np.broadcast_to(theirs, ours.shape)[entry]
                found[name] = (
                    f"{faults.label(name)} gives {expected:.10g} in plain PyTorch, but {ours[entry]:.10g} compiled"
                )
        return found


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
