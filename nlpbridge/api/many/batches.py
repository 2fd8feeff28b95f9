"""Solving cases here: in batches wherever the native loop can take them, and otherwise one by one."""

from __future__ import annotations

from collections.abc import Generator, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.batch import Batch, BatchResult, Start, suits_batch
from nlpbridge.api.instance import Instance
from nlpbridge.api.many.cases import Case, solve_case
from nlpbridge.api.result import Result
from nlpbridge.nlp import Vector
from nlpbridge.solvers.strategy.batch.items import PerItem, joined

# A batch's size is bounded, since any one of its results keeps all its arrays.
MOST_CASES, MOST_NUMBERS = 4096, 2**20
_OF_THE_START = frozenset({"x0", "warm_start", "lower", "upper", "limits"})

Finished = Generator[tuple[int, Result], None, None]


class _ReadCase(NamedTuple):
    position: int
    arguments: SolveArguments
    params: Sequence[Tensor]
    has_own_start: bool


def solve_cases(instance: Instance, cases: Sequence[Case], threads: int) -> Finished:
    """Each case's position and result, as it is finished."""
    definition = instance.definition
    numbers = definition.variables.layout.size + sum(shape.numel() for shape in definition.params.shapes)
    size = min(max(MOST_NUMBERS // numbers, 4 * threads), MOST_CASES)
    for first in range(0, len(cases), size):
        left = dict.fromkeys(range(first, min(first + size, len(cases))))
        for group in _alike(instance, cases, list(left)):
            for position, result in _in_batches(instance, group, threads):
                del left[position]
                yield position, result
        for position in left:
            yield position, solve_case(instance, cases[position])


def _alike(instance: Instance, cases: Sequence[Case], positions: Sequence[int]) -> list[list[_ReadCase]]:
    """The cases that suit a batch, grouped by their settings."""
    params, groups = instance.definition.params, dict[Hashable, list[_ReadCase]]()
    for position in positions:
        case = cases[position]
        try:
            arguments = SolveArguments.from_keywords(case, "A case")
            if not suits_batch(instance, arguments):
                continue
            values = params.read(params.updated(instance.sources, arguments.params))
        except Exception:  # its own solve reports that
            continue
        settings = arguments.settings
        limits = (
            None if each is None else float(each) for each in (settings.tol, settings.max_iter, settings.max_time)
        )
        read = _ReadCase(position, arguments, values, not _OF_THE_START.isdisjoint(case))
        groups.setdefault((bool(arguments.recheck), *limits), []).append(read)
    return list(groups.values())


def _in_batches(instance: Instance, group: Sequence[_ReadCase], threads: int) -> Iterator[tuple[int, Result]]:
    """Only the cases that the loop solves. Whatever raises here does so again in a case's own solve."""
    try:
        batch = Batch(instance, group[0].arguments, group[0].params)
        usual = Start(instance, batch.capture, SolveArguments())
        if not batch.is_native(usual):
            return
    except Exception:
        return
    kinds: dict[Hashable, list[tuple[_ReadCase, Start]]] = {}
    for case in group:
        try:
            start = Start(instance, batch.capture, case.arguments) if case.has_own_start else usual
        except Exception:
            continue
        kinds.setdefault(start.kind, []).append((case, start))
    for pairs in kinds.values():
        params, starts = [case.params for case, _ in pairs], [start for _, start in pairs]
        for solved in batch.solve(len(pairs), starts, _flat(params), params.__getitem__, threads):
            yield from ((pairs[item][0].position, BatchResult(batch.solved, item)) for item in solved)


def _flat(params: Sequence[Sequence[Tensor]]) -> PerItem:
    def rows(leaves: Sequence[Tensor]) -> Vector:
        return np.array([leaf.numpy(force=True) for leaf in leaves], np.float64).reshape(len(leaves), -1)

    return joined([rows(leaves) for leaves in zip(*params, strict=True)])
