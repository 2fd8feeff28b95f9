"""A copy of an engine's buffers, with jobs that run the engine's machine code on it. One thread has it at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.stages.stage import ParamLeaves
from nlpbridge.jit.plans import Calls, Job
from nlpbridge.jit.relocation import Relocation
from nlpbridge.jit.trampoline import runtime
from nlpbridge.nlp import NativeFunctions, Vector


class Recipe(NamedTuple):
    """The arguments of a Job on the engine's own buffers."""

    point: Vector
    size: int
    shared: Sequence[Calls]
    own: Sequence[Calls]
    conditions: Vector


class NativeWorkspace:
    """`taking_params` is None if the assumptions cannot be tested natively, and `weights` if there is no Hessian."""

    def __init__(
        self, recipes: Sequence[Recipe], params: Vector, taking_params: Recipe | None, weights: Vector | None
    ) -> None:
        self._relocation, self._progress = Relocation(), np.zeros(1, np.int64)
        self._params = self._relocation.buffer(params)
        self._jobs = [self._job(recipe) for recipe in recipes]
        self._params_job = None if taking_params is None else self._job(taking_params)
        self.functions = NativeFunctions(
            runtime().run_unchecked_job,
            [job.words.ctypes.data for job in self._jobs],
            0 if weights is None else self._relocation.buffer(weights).ctypes.data,
            params_job=0 if self._params_job is None else self._params_job.words.ctypes.data,
            param_count=len(params),
        )

    def _job(self, recipe: Recipe) -> Job:
        buffer, calls = self._relocation.buffer, self._relocation.calls
        shared, own = list(map(calls, recipe.shared)), list(map(calls, recipe.own))
        return Job(buffer(recipe.point), self._progress, recipe.size, shared, own, buffer(recipe.conditions))

    def reset(self, params: ParamLeaves) -> None:
        """Take these params, and leave nothing of the last borrower's work."""
        self._progress[0] = 0
        for (first, _), leaf in params.items():
            self._params[first : first + leaf.numel()] = leaf.numpy(force=True).reshape(-1)
