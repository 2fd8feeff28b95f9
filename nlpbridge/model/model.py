"""The user's functions as captures, each true to the Python state at one moment."""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from nlpbridge import process
from nlpbridge.compiler.pipeline import build, run_passes
from nlpbridge.compiler.runtime.engine import Engine
from nlpbridge.errors import ModelError, PerformanceWarning, warn
from nlpbridge.functions.digests.digest import Known
from nlpbridge.functions.function_mode import Function
from nlpbridge.functions.notes.note import Note
from nlpbridge.functions.plain_run import PlainFunctions, Probe, Values
from nlpbridge.functions.user import UserFunction
from nlpbridge.model.assumptions import Assumptions
from nlpbridge.model.compilation import Compilation
from nlpbridge.model.guards import evaluator_of
from nlpbridge.model.liftings import Liftings, survey_of
from nlpbridge.model.notices import notices, slower_route, unsteady
from nlpbridge.model.watch import Watch
from nlpbridge.nlp import Evaluator, Vector
from nlpbridge.pytorch import faults
from nlpbridge.pytorch.arguments import for_sharing
from nlpbridge.pytorch.torch_internals import outside_inference

MOST_CAPTURES = 8  # kept at once, for different Python values of params

Near = Callable[[], tuple[Sequence[Tensor], ...]]  # gives the variables, params and room for a gradcheck
Derived = TypeVar("Derived")


class Capture:
    """The functions as they were at one moment, compiled. What it computes never changes.

    The params that any method gets are contiguous, were not made in inference mode, and are never changed afterwards.
    """

    def __init__(
        self, model: Model, compilation: Compilation, start: Vector, params: Sequence[Tensor], probe: Probe
    ) -> None:
        self.model, self.start, self.probe = weakref.ref(model), start, probe
        self.recording, self.plain, self._on_branch = compilation.recording, compilation.plain, compilation.on_branch
        self.shapes = {name: node.shape for name, node in self.recording.results.items()}
        self.assumptions = Assumptions(self.recording.assumptions, params)
        self.survey = survey_of(self.recording)  # of its kinks, if it has any
        self.watch = Watch(self.plain, self.recording.not_compiled)
        self.needs_autograd = bool(self.recording.not_compiled)
        self._compilation: Callable[[], Compilation | None] = weakref.ref(compilation)
        self._has_agreed = False  # whether its values were those of a plain run, at the end of some solve
        self._derived: dict[tuple[tuple[str, ...], Hashable], Any] = {}
        self._lock = process.new_lock()

    @property
    def compilation(self) -> Compilation:
        """Only the Model keeps it alive, so that a result which outlives its problem holds no native code.

        If such a result asks for derivatives, the recording is compiled again.
        """
        found = self._compilation()
        if found is None:
            with outside_inference():
                found = Compilation(self.recording, run_passes(self.recording), self.plain, self._on_branch)
            self._compilation = lambda: found
        return found

    @property
    def liftings(self) -> Liftings:
        """Only for a capture that has a `survey`."""
        assert self.survey is not None
        kept: dict[Hashable, Any] = self.compilation.kept_alive
        return kept.get(Liftings) or kept.setdefault(Liftings, Liftings(self.recording, self.survey))

    def derived(self, functions: tuple[str, ...], key: Hashable, make: Callable[[], Derived]) -> Derived:
        """What `make` builds from the functions with these names, such as a further model. It is built only once.

        The first call must find Python state as the capture did.
        """
        with self._lock:
            if (functions, key) not in self._derived:
                self._derived[functions, key] = make()
            return self._derived[functions, key]

    def after_changes_in(self, eager: set[str], probe: Probe) -> Capture:
        """The capture once these eager functions have changed. They need no new code, but it is another problem."""
        later = copy.copy(self)
        later.probe = replace(probe, unsteady=self.probe.unsteady)
        later.watch = Watch(self.plain, self.recording.not_compiled)
        later._derived = {key: kept for key, kept in self._derived.copy().items() if eager.isdisjoint(key[0])}
        return later

    @property
    def engines(self) -> dict[str, str]:
        eager = self.recording.not_compiled
        return {name: "eager" if name in eager else "compiled" for name in self.shapes}

    def evaluator(self, params: Sequence[Tensor]) -> Evaluator:
        """The flat protocol for these params. If they break an assumption, the model's capture for them serves."""
        if self.assumptions.hold_for(params):
            return evaluator_of(self.compilation, params)
        model = self.model()
        other = None if model is None else model.variant(params)
        if other is None or other.shapes != self.shapes:
            raise ModelError(
                f"These params change a Python value, such as that at {self.assumptions.first_place}, "
                "so they make another problem. Call refresh() first."
            )
        return evaluator_of(other.compilation, params)

    def disagreement(self, x: Vector, params: Sequence[Tensor], called_back: bool = True) -> str | None:
        """In words, where the capture differs from the functions themselves, after a solve that ended at `x`.

        `called_back` says whether the solve ran a callback. If no code of the user's has run, nothing can have changed
        since the digests were compared. If nothing has, a capture whose values have agreed once needs no further run.
        """
        compiled = self.recording.captured
        if not compiled or (
            self._has_agreed and not (called_back or self.needs_autograd or self._has_custom_functions())
        ):
            return None
        if not self.assumptions.hold_for(params):
            return "the functions were captured for other values of the params"
        if self._has_agreed and self.watch.is_quiet():
            return None
        now = self.plain.run(x, params, compiled)
        for words in self.differences(x, params, now.values).values():
            return words
        # A digest may differ just because the point does, so run the suspects again at the probe's point.
        suspects = [name for name, digest in now.digests.items() if digest != self.probe.digests[name]]
        for name in sorted(self.plain.changed_since(self.probe, suspects)) if suspects else ():
            return f"{faults.function_label(name)} has changed since the solve began"
        self._has_agreed = True
        return None

    def differences(self, x: Vector, params: Sequence[Tensor], plain: Values) -> dict[str, str]:
        """For each function in `plain` whose evaluator gives other values at `x`, how they differ."""
        if not plain:
            return {}
        evaluator, found, end = self.evaluator(params), {}, 0
        flat = np.append(evaluator.objective(x), evaluator.constraints(x))
        for name, node in self.recording.results.items():
            start, end = end, end + node.size
            if name in plain and (words := self.difference(name, flat[start:end], plain[name], x, params)):
                found[name] = words
        return found

    def difference(self, name: str, ours: Vector, theirs: Vector, x: Vector, params: Sequence[Tensor]) -> str | None:
        return self.plain.difference(name, ours, theirs, x, params, self.probe.size(name))

    def _has_custom_functions(self) -> bool:
        return any(user.needs.custom_functions for user in self.plain.users)

    def _live(self) -> set[str]:
        """The functions whose evaluation calls the user's code, and so follows its changes."""
        return {*self.recording.not_compiled, *(user.name for user in self.plain.users if user.needs.custom_functions)}

    def is_intact(self) -> bool:
        """Whether the evaluator still computes what it did."""
        self.compilation.forget()
        live = self._live()
        return not live or self.watch.is_quiet() or not self.plain.changed_since(self.probe, live)

    def is_current(self) -> bool:
        """Whether the user's functions still are what was captured."""
        if self.watch.is_quiet():
            return True
        note = self.watch.before_run()
        if self.plain.changed_since(self.probe):
            return False
        self.confirm(note)
        return True

    def confirm(self, note: Note | None) -> None:
        """The functions have just run as they did at the probe, from the state in this note."""
        self.watch.confirm(note, not self.probe.unsteady, bool(self._live()))

    def run_with_autograd(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> dict[str, Tensor]:
        """Every function, as it is now, on these leaves and with its graph."""
        variables, params = for_sharing(variables), for_sharing(params)
        with outside_inference():
            return {user.name: user.with_autograd(variables, params) for user in self.plain.users}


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
        self._lock = process.new_lock()
        self._announced: set[object] = set()
        self._branches: dict[str, str] = {}  # functions that were found to branch only during a solve, with the reason
        self._seconds = self._reported_seconds = 0.0
        # The captures of the present Python state, the latest last. They differ in their assumptions about params.
        self._kept: list[tuple[Capture, Compilation]] = []
        self._is_following = False
        self.capture: Capture
        self.recapture(params)

    @property
    def engine(self) -> Engine:
        return self.capture.compilation.engine

    @property
    def setup_seconds(self) -> float:
        """All time spent so far on capturing and compiling."""
        return self._seconds + sum([compilation.engine.build_seconds for _, compilation in self._kept])

    def claim_setup_seconds(self) -> float:
        """The part of `setup_seconds` that no result has reported yet."""
        with self._lock:
            reported, self._reported_seconds = self._reported_seconds, self.setup_seconds
            return self._reported_seconds - reported

    def variant(self, params: Sequence[Tensor]) -> Capture:
        """The capture whose assumptions hold for these params. The functions are run only if there is none yet."""
        with self._lock:
            for capture, _ in reversed(self._kept):
                if capture.assumptions.hold_for(params):
                    return capture
            if len(self._kept) == MOST_CAPTURES:
                self._announce(
                    "params",
                    f"The functions take Python values from params, as at {self.capture.assumptions.first_place}, "
                    "and are compiled again for each new value. Keep it a tensor if it changes often.",
                )
            older = [pair for pair in self._kept if pair[0] is not self.capture][2 - MOST_CAPTURES :]
            return self._add(params, older + [pair for pair in self._kept if pair[0] is self.capture])

    def for_params(self, params: Sequence[Tensor]) -> Capture:
        """Like `refresh`, but it trusts that no Python state has changed, and so costs next to nothing."""
        capture = self.capture
        if capture.assumptions.hold_for(params):
            return capture
        with self._lock:
            self.capture = self.variant(params)
            return self.capture

    def refresh(self, params: Sequence[Tensor]) -> Capture:
        """The capture for these params, made anew if the functions no longer run the programs that they ran."""
        with self._lock:
            capture = self.for_params(params)
            recording, probe = capture.recording, capture.probe
            if self._branches and not self._branches.keys() <= recording.not_compiled.keys():
                return self.recapture(params)
            if capture.watch.is_quiet():
                capture.compilation.forget()
                for user in capture.plain.users:  # an unchecked solve may have widened weights that were put back since
                    user.needs.wide_weights.clear()
                return capture
            note = capture.watch.before_run(self._is_following)
            try:
                now = capture.plain.run(probe.x, probe.params)
            except Exception:  # capturing either copes with what changed, or raises this again
                return self.recapture(params)
            changed = probe.changes(now)
            if not (changed | probe.unsteady).isdisjoint(recording.captured):
                return self.recapture(params)
            capture.compilation.forget()
            if changed:
                self.capture = capture.after_changes_in(changed, now)
                self._kept = [(self.capture if other is capture else other, own) for other, own in self._kept]
            self.capture.confirm(note)
            return self.capture

    def follow(self, params: Sequence[Tensor]) -> Capture:
        """Like `refresh`, but loose notes serve too, and are taken. Its watch's notes hold, if it has any."""
        with self._lock:
            capture = self.variant(params)
            if capture.watch.notes and all(note.holds() for note in capture.watch.notes):
                return capture
            capture.watch.drop_notes()
            self._is_following = True
            try:
                return self.refresh(params)
            finally:
                self._is_following = False

    def drop_notes(self) -> None:
        """Let go of what the functions reach. The next `refresh` runs them."""
        for capture, _ in self._kept:
            capture.watch.drop_notes()

    def recapture(self, params: Sequence[Tensor]) -> Capture:
        with self._lock:
            self.capture = self._add(params, [])
            return self.capture

    def _add(self, params: Sequence[Tensor], keeping: list[tuple[Capture, Compilation]]) -> Capture:
        started, earlier = time.perf_counter(), self.setup_seconds
        with outside_inference():
            capture, compilation = process.holding([process.NO_COLLECTIONS], self._capture, params)
        compilation.forget()
        self._kept, self._seconds = [*keeping, (capture, compilation)], 0.0
        self._seconds = earlier + time.perf_counter() - started - self.setup_seconds
        return capture

    def _capture(self, params: Sequence[Tensor]) -> tuple[Capture, Compilation]:
        users = [UserFunction(name, function) for name, function in self._functions.items()]
        plain, point = PlainFunctions(users, self._leaves), self._leaves(self._start)
        eager = dict.fromkeys(self._functions, "") if self._route == "eager" else {}
        recording, engine = build(users, for_sharing(point), for_sharing(params), eager, self._branches)
        watch = Watch(plain, recording.not_compiled)
        note = watch.before_run(self._is_following)
        known: Known = {}
        any_params = not recording.not_compiled and not any(found.assumptions for found in recording.captured.values())
        generic = plain.generic_probe(self._start, self._bounds, params, known, any_params)
        # A digest must be of the path that was recorded, and only the start is sure to take that.
        is_guarded = any(found.has_guards for found in recording.captured.values())
        probe = plain.probe(self._start, params, known) if generic is None or is_guarded else generic
        generic = generic or probe
        # A second run shows randomness. If this is the first capture and all is compiled, it can be saved: the
        # comparison below and the next refresh show the same.
        is_repeated = bool(self._kept or recording.not_compiled)
        if is_repeated:
            probe = plain.repeated(probe, known)
        near = partial(_near, self._leaves, self._bounds, generic)
        on_branch = partial(_note_branch, self._branches, near)
        compilation = Compilation(recording, engine, plain, on_branch)
        capture = Capture(self, compilation, self._start, params, probe)
        wrong: dict[str, str] = {}
        for run in [generic] if generic.x is probe.x else [generic, probe]:
            wrong |= capture.differences(run.x, run.params, _only(run.values, recording.captured))
        if wrong:
            probe = probe if is_repeated else plain.repeated(probe, known)
            reason = "its recording gives other values than it does, so some value must leave PyTorch unseen"
            eager = recording.eager | dict.fromkeys(wrong, reason)
            recording, engine = build(users, for_sharing(point), for_sharing(params), eager, self._branches)
            compilation = Compilation(recording, engine, plain, on_branch)
            capture = Capture(self, compilation, self._start, params, probe)
        self._check(capture, near)
        capture.watch = watch
        capture.confirm(note)
        return capture, compilation

    def _check(self, capture: Capture, near: Near) -> None:
        """Test the derivatives that autograd supplies, announce or refuse the eager engine, and give other warnings."""
        eager, captured = capture.recording.not_compiled, capture.recording.captured
        for user in capture.plain.users:
            name, reason = user.name, eager.get(user.name, "")
            if reason and self._route == "compiled":
                raise ModelError(f'{faults.subject(name)} cannot be compiled: {reason}. Or pass engine="auto".')
            if name in eager or user.needs.gradcheck:
                user.gradcheck_near(*near())
            elif user.needs.custom_functions:
                user.locate(*near())
            if reason:
                self._announce(name, slower_route(name, reason, is_recorded=name in captured))
            for words in user.needs.held.warnings if name in captured else ():
                self._announce(words, f"{faults.subject(name)} {words}")
            if name in captured and name in capture.probe.unsteady:
                self._announce((name, "unsteady"), unsteady(name))
            for message, category in notices(name, captured[name].value) if name in captured else ():
                self._announce(message, message, category)

    def _announce(self, topic: object, message: str, category: type[Warning] = PerformanceWarning) -> None:
        if topic not in self._announced:
            self._announced.add(topic)
            warn(message, category)


def _near(
    leaves: Callable[[Vector], list[Tensor]], bounds: tuple[Vector, Vector], probe: Probe
) -> tuple[Sequence[Tensor], ...]:
    return leaves(probe.x), probe.params, leaves(np.minimum(probe.x - bounds[0], bounds[1] - probe.x))


def _note_branch(branches: dict[str, str], near: Near, user: UserFunction) -> None:
    user.gradcheck_near(*near())
    branches[user.name] = "it gives numbers at a point where one of its conditions fails; use torch.where"


def _only(values: Values, names: Container[str]) -> Values:
    return {name: vector for name, vector in values.items() if name in names}
