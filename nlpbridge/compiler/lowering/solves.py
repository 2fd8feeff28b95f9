"""Partitions a graph that has linear stages (ir/matrices/systems.py) or held functions (ir/held.py).

Each of those is one node in a region of its own.
The other nodes are partitioned in layers, by how many such nodes come before them. So no dense stage can wait for a
solve that waits for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from nlpbridge.compiler.ir.graph import Node, toposort
from nlpbridge.compiler.ir.held import Held
from nlpbridge.compiler.ir.matrices.systems import Factorised
from nlpbridge.compiler.lowering.partition import Region, partition, region_of


def partition_around_solves(
    results: Sequence[Node], given: Sequence[Region]
) -> tuple[list[Node | Region], list[Region]]:
    """The steps, as from `partition`, and the regions among them that are linear stages."""
    provided = {node for region in given for node in region.outputs}
    nodes = [
        node for node in toposort(results, lambda node: node not in provided) if node.args and node not in provided
    ]
    regions = {node: region_of([node], [node]) for node in nodes if isinstance(node.data, Factorised | Held)}
    if not regions:
        return partition(results, given), []
    depth: dict[Node, int] = {}  # odd for the regions' nodes, and even for the layers between them
    layers = defaultdict(list)
    for node in nodes:
        deepest = max(depth.get(arg, 0) for arg in node.args)
        depth[node] = (deepest + 1) | 1 if node in regions else deepest + deepest % 2
        layers[depth[node]].append(node)
    handed_on = {arg for node in nodes for arg in node.args if depth.get(arg) != depth[node]}.union(results)
    steps: list[Node | Region] = list(given)
    for number, layer in sorted(layers.items()):
        if number % 2:
            steps += [regions[node] for node in layer]
            continue
        earlier = Region([], [], [arg for node in layer for arg in node.args if arg.args and depth.get(arg) != number])
        found = partition([node for node in layer if node in handed_on], [earlier])
        steps += [step for step in found if step is not earlier]
    return steps, [region for region in regions.values() if not region.is_held]
