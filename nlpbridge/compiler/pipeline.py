"""From the user's functions to an engine. `run_passes` lists the passes; docs/internals.md follows one problem.

Derivatives are later passes, which the engine runs when each is first asked for. The logger "nlpbridge" reports every
pass at DEBUG.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nlpbridge.compiler.capture.decisions import Assumption, all_of
from nlpbridge.compiler.capture.function import Captured, capture
from nlpbridge.compiler.capture.holding import holds_a_function
from nlpbridge.compiler.ir.graph import Graph, Kind, Node, Opaque, toposort
from nlpbridge.compiler.ir.held import Body
from nlpbridge.compiler.ir.reporting import PassLog
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.compiler.kinks.rewrite import LiftedGraph
from nlpbridge.compiler.lowering.batching import batched
from nlpbridge.compiler.lowering.cuts import choose_cuts
from nlpbridge.compiler.lowering.elements import find_elements
from nlpbridge.compiler.lowering.partition import LEAVES, Region, region_of
from nlpbridge.compiler.lowering.program import Program, make_program
from nlpbridge.compiler.lowering.scalarize import scalarize
from nlpbridge.compiler.lowering.simplify import simplify
from nlpbridge.compiler.lowering.slots import allocate_slots
from nlpbridge.compiler.lowering.solves import partition_around_solves
from nlpbridge.compiler.lowering.splitting import split_costly_types
from nlpbridge.compiler.lowering.term_sums import sum_terms
from nlpbridge.compiler.runtime.engine import CONSTRAINTS, OBJECTIVE, Engine
from nlpbridge.compiler.runtime.inner import Bodies, CompiledBody, Loose
from nlpbridge.compiler.stages import transfer
from nlpbridge.compiler.stages.eager import EagerStage
from nlpbridge.compiler.stages.stage import ParamLeaves, Stage
from nlpbridge.errors import ModelError, counted
from nlpbridge.functions.user import UserFunction
from nlpbridge.pytorch import faults

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")


class Recording(NamedTuple):
    """The functions as nodes of one graph. A function on the eager engine is a single opaque node."""

    functions: Sequence[UserFunction]
    leaves: list[Node]
    device: torch.device
    captured: dict[str, Captured]
    eager: dict[str, str]  # why each of the other functions is on the eager engine
    results: dict[str, Node]
    lifted: int = 0  # the variables that stand for kinks; they follow those of the leaves

    @property
    def not_compiled(self) -> dict[str, str]:
        """The functions with a dense pattern, and why: the eager ones, and those compiled along one branch only."""
        return self.eager | {name: found.branch for name, found in self.captured.items() if found.branch}

    @property
    def assumptions(self) -> list[Assumption]:
        return [assumption for found in self.captured.values() for assumption in found.assumptions]

    def summary(self) -> str:
        return f"{counted(len(toposort(self.results.values())), 'node')} for {counted(len(self.results), 'function')}"


def _offsets(leaves: Sequence[Tensor]) -> list[int]:
    return list(accumulate(map(Tensor.numel, leaves), initial=0))[:-1]


def params_by_node(params: Sequence[Tensor]) -> ParamLeaves:
    """The params' leaves, by the offset and shape that identify their nodes."""
    return {(offset, leaf.shape): leaf for offset, leaf in zip(_offsets(params), params, strict=True)}


def build(
    functions: Sequence[UserFunction],
    variables: Sequence[Tensor],
    params: Sequence[Tensor],
    eager: Mapping[str, str],
    branches: Mapping[str, str] | None = None,
) -> tuple[Recording, Engine]:
    """Capture the functions and compile them.

    `eager` names those that are not to be captured, and `branches` those known to branch, each with the reason.
    """
    log, graph = PassLog(logger), Graph()
    recording = _record(graph, functions, variables, params, eager, branches or {})
    log.done("capture", recording.summary)
    return recording, run_passes(recording, graph)


def with_eager(recording: Recording, names: Container[str]) -> Engine:
    """The same recording, with these of its captured functions on the eager engine."""
    results = dict(recording.results)
    moved = [function for function in recording.functions if function.name in names]
    for function in moved:
        results[function.name] = _eager_node(function, recording.leaves, results[function.name].shape)
    captured = {name: found for name, found in recording.captured.items() if name not in names}
    eager = recording.eager | {function.name: "a guard failed" for function in moved}
    return run_passes(recording._replace(captured=captured, eager=eager, results=results))


def device_of_recording(recording: Recording) -> torch.device:
    """Where a further function of the same nodes has to run."""
    return next((found.device for found in recording.captured.values() if transfer.is_remote(found.device)), CPU)


def with_lifted(recording: Recording, lifted: LiftedGraph) -> Recording:
    """The lifted problem. Its new rows are one more function."""
    name, captured = max(recording.results, key=len) + " and kinks", recording.captured  # so no function has it
    captured = {own: replace(found, guarded=lifted.results[own]) for own, found in captured.items()}
    captured |= {name: Captured(lifted.rows, lifted.rows, device_of_recording(recording))}
    return recording._replace(
        captured=captured, results=lifted.results | {name: lifted.rows}, lifted=lifted.floors.size
    )


def compile_assumptions(recording: Recording, further: Sequence[Assumption] = ()) -> Engine | None:
    """An engine whose objective is NaN for params that break an assumption. None if there is none."""
    listed = [*recording.assumptions, *further]
    if not listed:
        return None
    holds = all_of([call("eq", node, value) for node, value, _ in listed])
    results = {"assumptions": call("where", holds, 0.0, math.nan)}
    return run_passes(recording._replace(captured={}, eager={}, results=results))


def run_passes(recording: Recording, graph: Graph | None = None, bodies: Bodies | None = None) -> Engine:
    """Every pass from a recording to an engine. `graph` is given the first time only, when calls are batched in it.

    `bodies` is given for a held function, which shares what it holds in turn with the rest of its problem.
    """
    log, n, n_params = PassLog(logger), *(_numel(recording.leaves, kind) for kind in (Kind.VARIABLE, Kind.PARAM))
    n += recording.lifted

    # On tensors
    if graph is not None:
        _batch_repeated_calls(recording)
        graph.forget()  # no later pass adds a node
        log.done("batch", recording.summary)
    results = [node for node in recording.results.values() if node.size]
    eager_stages = _eager_stages(recording)
    remote = _remote_regions(recording.captured)
    steps, solves = partition_around_solves(results, [*eager_stages, *remote])
    log.done("partition", _partition_summary, steps)

    # On scalars
    scalars, stage_nodes = scalarize(steps, results, n, n_params)
    log.done("scalarize", scalars.summary)
    simplify(scalars)
    log.done("simplify", scalars.summary)
    cuts = choose_cuts(scalars)
    log.done("cut", cuts.summary, scalars)
    elements = find_elements(scalars, cuts)
    log.done("find elements", elements.summary)
    cuts, elements = split_costly_types(scalars, cuts, elements)
    log.done("split costly types", elements.summary)
    allocation = allocate_slots(scalars, cuts, elements, n + n_params)
    log.done("allocate slots", allocation.summary)
    del elements  # these arrays grow with the scalar graph, and would add to the later passes' peak memory
    program = make_program(scalars, cuts, allocation, stage_nodes, n)
    log.done("expand linear forms", program.summary)
    del scalars, stage_nodes, cuts, allocation
    program = sum_terms(program)
    log.done("sum terms", program.summary)

    # To code
    stages = eager_stages | _linear_stages(solves)
    stages |= _dense_stages(program, stages, remote)
    log.done("prepare stages", counted, len(stages), "stage")
    is_reused, outputs = bool(n_params) and bodies is None, list(recording.results.values())
    engine = _make_engine(program, stages, steps, outputs, bodies or Bodies(_compile_body), is_reused)
    log.done("compile values", counted, len(program.element_sets), "kernel")
    return engine


def _compile_body(body: Body, bodies: Bodies) -> CompiledBody:
    results = {"objective": body.result.graph.number(0.0), "body": body.result}
    engine = run_passes(Recording([], body.leaves, CPU, {}, {}, results), None, bodies)
    return CompiledBody(body, engine, lambda other: Bodies(_compile_body).compiled(other))


_LOOSE = Loose(_compile_body)


def _record(
    graph: Graph,
    functions: Sequence[UserFunction],
    variables: Sequence[Tensor],
    params: Sequence[Tensor],
    eager: Mapping[str, str],
    branches: Mapping[str, str],
) -> Recording:
    captured, eager = {}, dict(eager)
    leaves = [
        graph.node(kind, (), tuple(leaf.shape), offset)
        for kind, tensors in ((Kind.VARIABLE, variables), (Kind.PARAM, params))
        for offset, leaf in zip(_offsets(tensors), tensors, strict=True)
    ]
    results = {}
    for function in functions:
        name = function.name
        if name not in eager:
            try:
                found = capture(function, graph, variables, params, _LOOSE)
                if transfer.is_remote(found.device) and holds_a_function([found.guarded]):
                    function.needs.held.is_off = True  # drivers run on the CPU
                    found = capture(function, graph, variables, params, _LOOSE)
                if found.has_guards and not found.branch and name in branches:
                    found = replace(found, branch=branches[name])
                if found.branch and transfer.is_remote(found.device):  # there a recording is no faster than autograd
                    eager[name] = found.branch
                else:
                    captured[name], results[name] = found, found.guarded
            except faults.NotCapturable as reason:
                eager[name] = str(reason)
        if name in eager or captured[name].branch:
            why = (eager[name] or "it was asked for") if name in eager else captured[name].branch
            logger.debug("slower route: %s runs on the eager engine: %s", name, why)
            function.needs.expect_any_branch()
            if name in eager:
                function.needs.held = None
            function.fill_caches(variables, params)
            value = function.with_autograd([leaf.detach().requires_grad_() for leaf in variables], params)
            if name in eager:
                results[name] = _eager_node(function, leaves, tuple(value.shape))
    return Recording(functions, leaves, variables[0].device, captured, eager, results)


def _eager_node(function: UserFunction, leaves: Sequence[Node], shape: tuple[int, ...]) -> Node:
    return leaves[0].graph.node(Kind.OPAQUE, tuple(leaves), shape, Opaque(function.name, function.plainly, True))


def _batch_repeated_calls(recording: Recording) -> None:
    captured, results = recording.captured, recording.results
    for name, node in zip(captured, batched([results[name] for name in captured]), strict=True):
        captured[name], results[name] = replace(captured[name], guarded=node), node


def _eager_stages(recording: Recording) -> dict[Region, Stage]:
    functions, results, device = recording.functions, recording.results, recording.device
    served = [function for function in functions if function.name in recording.eager and results[function.name].size]
    stages: dict[Region, Stage] = {}
    # On a device, one stage for all keeps to one transfer each way; on the CPU, each runs only when it is needed.
    for together in [served] if served and transfer.is_remote(device) else [[function] for function in served]:
        region = Region([], recording.leaves, [results[function.name] for function in together])
        stages[region] = EagerStage(region, device, together)
    return stages


def _partition_summary(steps: Sequence[Node | Region]) -> str:
    stages = sum(isinstance(step, Region) for step in steps)
    return f"{counted(len(steps) - stages, 'native node')}, {counted(stages, 'stage')}"


def _linear_stages(regions: Sequence[Region]) -> dict[Region, Stage]:
    if not regions:
        return {}
    from nlpbridge.compiler.stages.linear.factors import Factorisation  # slow to load, and most problems have none
    from nlpbridge.compiler.stages.linear.stage import LinearStage

    factorisation_of = cache(Factorisation)
    return {region: LinearStage(region, factorisation_of(region.outputs[0].data.system)) for region in regions}


def _dense_stages(
    program: Program, others: Mapping[Region, Stage], remote: Mapping[Region, torch.device]
) -> dict[Region, Stage]:
    regions = [placed.region for placed in program.stages if placed.region not in others and not placed.region.is_held]
    if not regions:
        return {}
    from nlpbridge.compiler.stages.dense.stage import DenseStage  # slow to load, and many problems have none

    strong_zeros = program.has_strong_zeros()
    return {region: DenseStage(region, remote.get(region, CPU), strong_zeros) for region in regions}


def _make_engine(
    program: Program,
    stages: Mapping[Region, Stage],
    steps: Sequence[Node | Region],
    results: list[Node],
    bodies: Bodies,
    is_reused: bool,
) -> Engine:
    users = _users(list(stages), results)
    native = [node for step in steps if isinstance(step, Node) for node in step.args] + results
    native += [step.inputs[0] for step in steps if isinstance(step, Region) and step.is_held]
    native_params = list({node for node in native if node.kind is Kind.PARAM})
    placed = [(stages[each.region], users[each.region]) for each in program.stages if each.region in stages]
    return Engine(program, placed, native_params, bodies.driver, is_reused)


def _numel(leaves: Sequence[Node], kind: Kind) -> int:
    return sum(leaf.size for leaf in leaves if leaf.kind is kind)


def _remote_regions(captured: Mapping[str, Captured]) -> dict[Region, torch.device]:
    """The functions that touch a device, as one region that runs there."""
    remote = {name: found for name, found in captured.items() if transfer.is_remote(found.device)}
    devices = {found.device for found in remote.values()}
    if len(devices) > 1:
        where = ", ".join(f"{faults.function_label(name)} on {found.device}" for name, found in remote.items())
        raise ModelError(f"The functions use different devices: {where}. Move the models and data to one.")
    for name, found in remote.items():
        logger.debug("slower route: %s runs as a dense stage: it has tensors on %s", name, found.device)
    outputs = [found.guarded for found in remote.values() if found.guarded.kind not in LEAVES]
    nodes = [node for node in toposort(outputs) if node.kind not in LEAVES]
    return {region_of(nodes, outputs): devices.pop()} if outputs else {}


def _users(regions: Sequence[Region], results: Sequence[Node]) -> dict[Region, int]:
    """Per region, which of OBJECTIVE and CONSTRAINTS need it. The first result is the objective."""
    if not regions:
        return {}
    needs = {OBJECTIVE: set(toposort(results[:1])), CONSTRAINTS: set(toposort(results[1:]))}
    users = {region: sum(user for user in needs if not needs[user].isdisjoint(region.outputs)) for region in regions}
    # A stage computes all its results at once, so whoever uses one of them needs all of its inputs.
    changed = True
    while changed:
        changed = False
        for user, needed in needs.items():
            inputs = [
                node for region in regions if users[region] & user for node in region.inputs if node not in needed
            ]
            needed.update(toposort(inputs))
            for region in regions:
                if not users[region] & user and not needed.isdisjoint(region.outputs):
                    users[region] |= user
                    changed = True
    return users
