"""The user's functions as captures, each true to the Python state at one moment."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults
from nlpbridge.compiler.capture.function_mode import Function
from nlpbridge.compiler.capture.user import UserFunction
from nlpbridge.compiler.evaluator import BoundEvaluator
from nlpbridge.compiler.pipeline import Build, Recording, build, params_by_node, run_passes
from nlpbridge.compiler.plain_run import PlainFunctions, Probe, Values
from nlpbridge.compiler.runtime.engine import Engine
from nlpbridge.errors import ModelError, warn
from nlpbridge.nlp import Evaluator, Vector

if TYPE_CHECKING:
    from nlpbridge.compiler.inspection import Inspection


class Compilation:
    """A recording's engine. The Model keeps it alive, so that results which outlive it hold no native code.

    If one of them then asks for derivatives, the same recording is compiled again.
    """

    def __init__(self, built: Build) -> None:
        self.recording = built.recording
        self._alive: Callable[[], Build | None] = weakref.ref(built)

    def get(self) -> Build:
        built = self._alive()
        if built is None:
            with torch.inference_mode(False):
                built = run_passes(self.recording)
            self._alive = lambda: built
        return built


@dataclass(frozen=True, eq=False)
class Capture:
    """The functions as they were at one moment, compiled. It never changes, so whoever holds one keeps to it.

    The params that any method gets are contiguous, were not made in inference mode, and are never changed afterwards.
    """

    compilation: Compilation
    plain: PlainFunctions
    start: Vector
    probe: Probe
    shapes: dict[str, tuple[int, ...]]

    @property
    def recording(self) -> Recording:
        return self.compilation.recording

    @property
    def built(self) -> Build:
        return self.compilation.get()

    @property
    def engines(self) -> dict[str, str]:
        return {name: "eager" if name in self.recording.eager else "compiled" for name in self.shapes}

    def evaluator(self, params: Sequence[Tensor]) -> Evaluator:
        return BoundEvaluator(self.built.engine, params_by_node(params))

    def disagreement(self, x: Vector, params: Sequence[Tensor]) -> str | None:
        """In words, where the compiled values at `x` differ from those of the functions themselves."""
        plain = self.plain.values(x, params, self.recording.captured)
        return next(iter(self.differences(x, params, plain).values()), None)

    def differences(self, x: Vector, params: Sequence[Tensor], plain: Values) -> dict[str, str]:
        """For each function in `plain` whose evaluator gives other values at `x`, how they differ."""
        if not plain:
            return {}
        evaluator, found, end = self.evaluator(params), {}, 0
        flat = np.append(evaluator.objective(x), evaluator.constraints(x))
        for name, node in self.recording.results.items():
            start, end = end, end + node.size
            if name in plain and (words := self.plain.difference(name, flat[start:end], plain[name], x, params)):
                found[name] = words
        return found

    def is_intact(self) -> bool:
        """Whether the evaluator still gives what it gave. Stages that call the user's code follow its changes."""
        self.built.engine.forget()
        return not self.built.stages or not self.differences(self.probe.x, self.probe.params, self.probe.values)

    def is_current(self) -> bool:
        """Whether the user's functions still are what was captured."""
        return not self.plain.changed_since(self.probe)

    def run_with_autograd(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> dict[str, Tensor]:
        """Every function, as it is now, on these leaves and with its graph."""
        with torch.inference_mode(False), torch.enable_grad():
            return {user.name: user.with_autograd(variables, params) for user in self.plain.users}

    def inspection(self) -> Inspection:
        """Facts about the functions, for diagnostics."""
        from nlpbridge.compiler.inspection import Inspection  # a solve that goes well never needs it

        return Inspection(self.built, self.plain.users, self.plain.leaves, self.start, self.probe.params)


class Model:
    """Keeps `capture` up to date with the functions. They are captured at `start`, which lies inside `bounds`.

    The first function is the objective. Each takes the variables' leaves, which `leaves` makes of a flat
    point, and the params' leaves.
    """

    def __init__(
        self,
        functions: Mapping[str, Function],
        leaves: Callable[[Vector], list[Tensor]],
        start: Vector,
        bounds: tuple[Vector, Vector],
        params: Sequence[Tensor],
        engine: str,
    ) -> None:
        self._functions, self._route, self._bounds = functions, engine, bounds
        self._leaves, self._start = leaves, start
        self._lock = threading.RLock()
        self._announced: set[str] = set()
        self._seconds = self._reported_seconds = 0.0
        self.capture: Capture
        self._built: Build
        self.recapture(params)

    @property
    def engine(self) -> Engine:
        return self._built.engine

    @property
    def setup_seconds(self) -> float:
        """All time spent so far on capturing and compiling."""
        return self._seconds + self.engine.build_seconds

    def claim_setup_seconds(self) -> float:
        """The part of `setup_seconds` that no result has reported yet."""
        with self._lock:
            reported, self._reported_seconds = self._reported_seconds, self.setup_seconds
            return self._reported_seconds - reported

    def refresh(self, params: Sequence[Tensor]) -> Capture:
        """The capture, made anew if the functions no longer give what they gave after the last one."""
        with self._lock:
            capture = self.capture
            try:
                changed = capture.plain.changed_since(capture.probe)
            except Exception:  # capturing either copes with what changed, or raises this again
                return self.recapture(params)
            if not changed.keys().isdisjoint(capture.recording.captured):
                return self.recapture(params)
            self.engine.forget()
            if changed:  # eager functions need no new code, but they are no longer the same problem
                self.capture = replace(capture, probe=replace(capture.probe, values=capture.probe.values | changed))
            return self.capture

    def recapture(self, params: Sequence[Tensor]) -> Capture:
        with self._lock, torch.inference_mode(False):
            started = time.perf_counter()
            earlier = self.setup_seconds if hasattr(self, "capture") else 0.0
            capture, built = self._capture(params)
            self._check(capture)
            self.capture, self._built = capture, built
            self.engine.forget()
            self.engine.build_seconds = 0.0
            self._seconds = earlier + time.perf_counter() - started
            return capture

    def _capture(self, params: Sequence[Tensor]) -> tuple[Capture, Build]:
        users = [UserFunction(name, function) for name, function in self._functions.items()]
        plain, point = PlainFunctions(users, self._leaves), self._leaves(self._start)
        built = build(users, point, params, dict.fromkeys(self._functions, "") if self._route == "eager" else {})
        probe = plain.probe(self._start, self._bounds, params, may_branch=bool(built.recording.eager))
        capture = Capture(
            Compilation(built),
            plain,
            self._start,
            probe,
            {name: node.shape for name, node in built.recording.results.items()},
        )
        wrong = capture.differences(probe.x, probe.params, _only(probe.values, built.recording.captured))
        if not wrong:
            return capture, built
        reason = "its recording gives other values than it does, so some value must leave PyTorch unseen"
        built = build(users, point, params, built.recording.eager | dict.fromkeys(wrong, reason))
        return replace(capture, compilation=Compilation(built)), built

    def _check(self, capture: Capture) -> None:
        """Test the derivatives that autograd supplies, and announce or refuse the eager engine."""
        eager, probe = capture.recording.eager, capture.probe
        for user in capture.plain.users:
            reason, subject = eager.get(user.name), faults.subject(user.name)
            if reason and self._route == "compiled":
                raise ModelError(f'{subject} cannot be compiled: {reason}. Or pass engine="auto".')
            if user.name in eager or user.needs.gradcheck:
                room = np.minimum(probe.x - self._bounds[0], self._bounds[1] - probe.x)
                user.gradcheck_near(self._leaves(probe.x), probe.params, self._leaves(room))
            if reason and user.name not in self._announced:
                self._announced.add(user.name)
                warn(f"{subject} runs on the eager engine, which is slower and dense: {reason}.")


def _only(values: Values, names: Container[str]) -> Values:
    return {name: vector for name, vector in values.items() if name in names}
