"""Gives the states of a path their derivatives in autograd, for the steps that it took.

An explicit method's steps are simply taken again. Radau's stages, of all steps at once, are a root of the defects of
collocation. So they get the two Newton updates of loops/implicit.py, each with one call of the rate on all instants. The
defects' Jacobian is block triangular, and a native sweep over the steps solves with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.jit.subset import Floats
from nlpbridge.loops.implicit import Remainder
from nlpbridge.loops.ode.collocation import between, defects, stage_rates
from nlpbridge.loops.ode.coupling import PatternGrew
from nlpbridge.loops.ode.equation import Equation, Operands
from nlpbridge.loops.ode.path import Path, on_host, run_natively
from nlpbridge.loops.ode.sweeps import solve_defects
from nlpbridge.loops.ode.workspace import Rate, Settings, Workspace, new_workspace
from nlpbridge.pytorch.autograd_products import Linearization


def replay(equation: Equation, settings: Settings, operands: Operands, args: Sequence[Any], path: Path) -> Tensor:
    """The states at all times, with a graph."""
    start, times, tableau = operands.start, operands.times, settings.tableau
    intervals = torch.from_numpy(path.intervals).to(start.device)
    first, last, inputs = times[intervals], times[intervals + 1], operands.inputs.to(start.dtype)[intervals]
    fractions = path.positions[:, None] + path.lengths[:, None] * tableau.nodes
    instants = between(first[:, None], last[:, None], torch.from_numpy(fractions).to(times)).to(start.dtype)
    lengths = (torch.from_numpy(path.lengths).to(times) * (last - first)).to(start.dtype)
    last_steps = np.flatnonzero(np.diff(path.intervals, append=-1)).tolist()
    if not tableau.is_implicit:
        ends = _explicit_steps(equation, settings, start, instants, lengths, inputs, args)
        return torch.stack([start, *(ends[step] for step in last_steps)])
    stages = torch.from_numpy(path.stages).to(start).reshape(len(lengths), tableau.stages, -1)
    leaf = stages.detach().requires_grad_()
    rates = stage_rates(equation, instants.detach(), leaf, inputs.detach(), args)
    system = _linearised(settings, path, Linearization(rates, [leaf]), on_host(last - first))
    first_order = stages + Update.apply(
        defects(equation, start, stages, lengths, stage_rates(equation, instants, stages, inputs, args)), system
    )
    rates = stage_rates(equation, instants, first_order, inputs, args)
    update = Update.apply(defects(equation, start, first_order, lengths, rates), system)
    ends = (first_order + update + Remainder.apply(first_order, 3))[:, -1]
    return torch.cat([ends[:1] if equation.algebraic.any() else start[None], ends[last_steps]])


def _explicit_steps(
    equation: Equation,
    settings: Settings,
    y: Tensor,
    instants: Tensor,
    lengths: Tensor,
    inputs: Tensor,
    args: Sequence[Any],
) -> list[Tensor]:
    rows, ends = settings.tableau.matrix.reshape(settings.tableau.stages, -1)[1:].tolist(), []
    for times, h, u in zip(instants, lengths, inputs, strict=True):
        stage, rates = y, []
        for t, row in zip(times, rows, strict=False):
            rates.append(equation(t.clone(), stage.clone(), u.clone(), args).to(y.dtype))
            slope = row[0] * rates[0]
            for factor, rate in zip(row[1:], rates[1:], strict=False):
                slope = slope.add(rate, alpha=factor)
            stage = y.addcmul(h, slope)
        ends.append(y := stage)
    return ends


class System(NamedTuple):
    """The Jacobian of all steps' defects by their stages."""

    workspace: Workspace
    lengths: Floats
    jacobians: Floats  # of the rate, at each stage

    def solve(self, side: Tensor, transposed: bool) -> Tensor:
        vector = on_host(side).copy()
        run_natively(
            solve_defects, self.workspace, len(self.lengths), self.lengths, self.jacobians, vector, int(transposed)
        )
        return torch.from_numpy(vector).to(side)


def _linearised(settings: Settings, path: Path, rates: Linearization, spans: Floats) -> System:
    assert path.coupling is not None
    while True:
        try:
            entries = path.coupling.entries(rates)
            break
        except PatternGrew:
            pass
    workspace = new_workspace(settings, Rate(0, 0, 0), path.coupling.structure, 0, torch.finfo(entries.dtype).eps)
    for name in ("peaks", "guesses"):  # the units that pivots are judged in
        getattr(workspace.accuracy, name)[:] = getattr(path.workspace.accuracy, name)
    return System(workspace, path.lengths * spans, np.ascontiguousarray(on_host(entries)))


class Update(torch.autograd.Function):
    """Newton's step for defects that are zero to rounding already."""

    @staticmethod
    def forward(ctx: Any, found: Tensor, system: System) -> Tensor:
        ctx.system = system
        return torch.zeros_like(found)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, None]:
        return -Solve.apply(weight, ctx.system, True), None


class Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, side: Tensor, system: System, transposed: bool) -> Tensor:
        ctx.system, ctx.transposed = system, transposed
        return system.solve(side, transposed)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, None, None]:
        return Solve.apply(weight, ctx.system, not ctx.transposed), None, None
