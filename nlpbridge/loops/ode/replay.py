"""Gives the states of a path their derivatives in autograd, for the steps that it took.

An explicit method's steps are simply taken again. Radau's stages, of all steps at once, are a root of the defects of
collocation, and get its derivatives with a few calls of the rate on all instants. The defects' Jacobian is block
triangular, so a native sweep over the steps solves with it.
"""

from __future__ import annotations

from contextlib import suppress
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from nlpbridge.jit.procedures import run_once
from nlpbridge.loops.held import unrecorded
from nlpbridge.loops.implicit import SharedContext, attach
from nlpbridge.loops.ode.collocation import defects, stage_rates
from nlpbridge.loops.ode.coupling import PatternGrew
from nlpbridge.loops.ode.equation import Operands, between
from nlpbridge.loops.ode.integrator.linearised import solve_defects
from nlpbridge.loops.ode.integrator.tableaux import Tableau
from nlpbridge.loops.ode.integrator.workspace import OdeSettings, Rate, new_marks, new_watch, new_workspace, one_call
from nlpbridge.loops.ode.path import Path, RateFunction, on_host
from nlpbridge.pytorch.autograd_products import Linearization


def replay(rate: RateFunction, settings: OdeSettings, operands: Operands, path: Path) -> Tensor:
    """The states at all times, with a graph."""
    start, times, tableau = operands.start, operands.times, settings.tableau
    intervals = torch.from_numpy(path.intervals).to(start.device)
    first, last, inputs = times[intervals], times[intervals + 1], operands.inputs.to(start.dtype)[intervals]
    fractions = times.new_tensor(path.positions[:, None] + path.lengths[:, None] * tableau.nodes)
    instants = between(first[:, None], last[:, None], fractions).to(start.dtype)
    lengths = (times.new_tensor(path.lengths) * (last - first)).to(start.dtype)
    last_steps = np.flatnonzero(np.diff(path.intervals, append=-1)).tolist()
    if not tableau.is_implicit:
        ends = _explicit_steps(rate, tableau, start, instants, lengths, inputs)
        return torch.stack([start, *(ends[step] for step in last_steps)])
    shape, stages = (len(lengths), tableau.stages, settings.n), start.new_tensor(path.stages).reshape(-1)

    def rates_at(flat: Tensor) -> Tensor:
        return stage_rates(rate, instants, flat.reshape(shape), inputs)

    def defects_at(flat: Tensor) -> Tensor:
        # The two signs cancel, but for algebraic rows, which the integrator's matrix has with the opposite sign.
        return defects(settings.algebraic, start, flat.reshape(shape), -lengths, -rates_at(flat)).reshape(-1)

    def inverse() -> _DefectInverse:
        with torch.enable_grad():
            leaf = stages.detach().requires_grad_()
            return _DefectInverse(settings, path, Linearization(rates_at(leaf).reshape(-1), [leaf]), lengths)

    reached = attach(defects_at, stages, SharedContext("odeint", "rate", unrecorded(inverse))).reshape(shape)[:, -1]
    return torch.cat([reached[:1] if settings.algebraic.any() else start[None], reached[last_steps]])


def _explicit_steps(
    rate: RateFunction, tableau: Tableau, y: Tensor, instants: Tensor, lengths: Tensor, inputs: Tensor
) -> list[Tensor]:
    rows, ends = tableau.matrix.reshape(tableau.stages, -1)[1:].tolist(), []
    for times, h, u in zip(instants, lengths, inputs, strict=True):
        stage, rates = y, []
        for t, row in zip(times, rows, strict=False):
            rates.append(rate(t, stage, u).to(y.dtype))
            slope = row[0] * rates[0]
            for factor, later in zip(row[1:], rates[1:], strict=False):
                slope = slope.add(later, alpha=factor)
            stage = y.addcmul(h, slope)
        ends.append(y := stage)
    return ends


class _DefectInverse:
    """Of all steps' defects by their stages. `rates` linearises the rate at every stage."""

    def __init__(self, settings: OdeSettings, path: Path, rates: Linearization, lengths: Tensor) -> None:
        entries = None
        while entries is None:
            with suppress(PatternGrew):
                entries = path.coupling.entries(rates)
        self._jacobians, self._lengths = on_host(entries).flatten(), on_host(lengths).flatten()
        no_rate = Rate(0, 0, np.zeros(settings.n + 3 + settings.input_size), np.zeros(0), np.zeros(0))
        no_watch = new_watch(settings.n, no_rate, None, 0, 0.0)
        workspace = new_workspace(settings, no_rate, path.coupling.structure, 0.0, 0, no_watch, new_marks())
        self._workspace = workspace._replace(accuracy=path.accuracy)  # which has the units that pivots are judged in

    def solve(self, step: Linearization, vector: Tensor, transposed: bool, must_be_consistent: bool) -> Tensor:
        _inverses[id(self)] = self
        return torch.ops.nlpbridge.solve_defects(vector, id(self), transposed)

    def solve_one(self, vector: Tensor, transposed: bool) -> Tensor:
        found, lengths = on_host(vector).flatten(), self._lengths
        run_once(one_call(solve_defects, self._workspace, len(lengths), lengths, self._jacobians, found, transposed))
        return vector.new_tensor(found)


_inverses: WeakValueDictionary[int, _DefectInverse] = WeakValueDictionary()
# A batched backward pass cannot read its tensors' numbers, but it calls an operator once for each item.
_LIBRARY = torch.library.Library("nlpbridge", "FRAGMENT")
_LIBRARY.define("solve_defects(Tensor vector, int key, bool transposed) -> Tensor")
_LIBRARY.impl(
    "solve_defects", lambda vector, key, flag: _inverses[key].solve_one(vector, flag), "CompositeExplicitAutograd"
)
