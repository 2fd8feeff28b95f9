"""From the user's functions to an engine: captures what it can, and gives the rest to autograd."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults
from nlpbridge.compiler.capture.function import Captured
from nlpbridge.compiler.capture.user import UserFunction
from nlpbridge.compiler.ir.graph import Graph, Kind, Node, Opaque, toposort
from nlpbridge.compiler.lowering.batching import batched
from nlpbridge.compiler.lowering.partition import LEAVES, Region, partition, region_of
from nlpbridge.compiler.lowering.program import build_program
from nlpbridge.compiler.runtime.engine import CONSTRAINTS, OBJECTIVE, Engine
from nlpbridge.compiler.stages import transfer
from nlpbridge.compiler.stages.eager import EagerStage
from nlpbridge.compiler.stages.stage import Params, Stage
from nlpbridge.errors import ModelError

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Build:
    engine: Engine
    captured: dict[str, Captured]
    eager: dict[str, str]  # why each of the other functions is on the eager engine
    results: dict[str, Node]
    stages: list[Stage]


def _offsets(leaves: Sequence[Tensor]) -> list[int]:
    return list(accumulate((leaf.numel() for leaf in leaves), initial=0))[:-1]


def by_node(params: Sequence[Tensor]) -> Params:
    return {(offset, leaf.shape): leaf for offset, leaf in zip(_offsets(params), params, strict=True)}


def build(
    functions: Sequence[UserFunction], variables: Sequence[Tensor], params: Sequence[Tensor], eager: Mapping[str, str]
) -> Build:
    """`eager` names functions that are not to be captured, with the reason."""
    graph, captured, eager = Graph(), {}, dict(eager)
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
                captured[name] = function.capture(graph, variables, params)
                results[name] = captured[name].guarded
                continue
            except faults.NotCapturable as reason:
                eager[name] = str(reason)
        value = function.with_autograd([leaf.detach().requires_grad_() for leaf in variables], params)
        results[name] = graph.node(Kind.OPAQUE, tuple(leaves), tuple(value.shape), Opaque(name, function.plainly, True))
    for name, node in zip(captured, batched([results[name] for name in captured]), strict=True):
        captured[name], results[name] = replace(captured[name], guarded=node), node
    graph.forget()

    stages: dict[Region, Stage] = {}
    served = [function for function in functions if function.name in eager and results[function.name].size]
    device = variables[0].device
    # On a device, one stage for all keeps to one transfer each way; on the CPU, each runs only when it is needed.
    for together in [served] if served and transfer.is_remote(device) else [[function] for function in served]:
        region = Region([], leaves, [results[function.name] for function in together])
        stages[region] = EagerStage(region, device, together)
    remote = _remote_regions(captured)
    steps = partition([node for node in results.values() if node.size], [*stages, *remote])
    program = build_program(steps, [node for node in results.values() if node.size], *map(_size, (variables, params)))

    strong_zeros = program.has_strong_zeros()
    for placed in program.stages:
        if placed.region not in stages:
            from nlpbridge.compiler.stages.dense.stage import DenseStage  # slow to load, and many problems have none

            stages[placed.region] = DenseStage(placed.region, remote.get(placed.region, CPU), strong_zeros)
    users = _users(list(stages), list(results.values()))
    native = [node for step in steps if isinstance(step, Node) for node in step.args] + list(results.values())
    native_params = list({node for node in native if node.kind is Kind.PARAM})
    engine = Engine(
        program, [(stages[placed.region], users[placed.region]) for placed in program.stages], native_params
    )
    return Build(engine, captured, eager, results, list(stages.values()))


def _size(leaves: Sequence[Tensor]) -> int:
    return sum(leaf.numel() for leaf in leaves)


def _remote_regions(captured: Mapping[str, Captured]) -> dict[Region, torch.device]:
    """The functions that touch a device, as one region that runs there."""
    remote = {name: found for name, found in captured.items() if transfer.is_remote(found.device)}
    devices = {found.device for found in remote.values()}
    if len(devices) > 1:
        where = ", ".join(f"{faults.label(name)} on {found.device}" for name, found in remote.items())
        raise ModelError(f"The functions use different devices: {where}. Move the models and data to one.")
    outputs = [found.guarded for found in remote.values() if found.guarded.kind not in LEAVES]
    nodes = [node for node in toposort(outputs) if node.kind not in LEAVES]
    return {region_of(nodes, outputs): devices.pop()} if outputs else {}


def _users(regions: Sequence[Region], results: Sequence[Node]) -> dict[Region, int]:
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
