"""Copies of the variables and params that several functions get in turn.

A function may overwrite its arguments, so it gets copies. But a thousand constraints over a thousand named variables
would make a million. So where there are many leaves, one set of copies serves all functions, and only those that a
capture has seen a function change are made afresh. If a function later writes to others, its digest changes, and it is
captured again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from nlpbridge import process

FEW_LEAVES = 16  # up to this many are not shared: copying them takes less time than a short function does

Returned = TypeVar("Returned")
Changed = tuple[Sequence[int], Sequence[int]]  # the positions of the variables and params that a function changes


class Copies(list[Tensor]):
    """The shared copies. `make` gets a leaf's position and the leaf, and returns its copy."""

    def __init__(self, leaves: Sequence[Tensor], make: Callable[[int, Tensor], Tensor]) -> None:
        self._leaves, self._make, self.device = list(leaves), make, device_of(leaves)
        self._made = list(range(len(leaves)))
        super().__init__(map(make, self._made, leaves))
        self._told: dict[str, int] = {}
        self.arranged: Any = None  # modeling/pytree.py keeps here its work of putting them in the user's structure

    def renew(self, positions: Iterable[int]) -> None:
        for position in positions:
            self[position] = self._make(position, self._leaves[position])
            self._made.append(position)

    def news(self, reader: str) -> list[int]:
        """The positions of the copies that have been made since this reader last asked."""
        told, self._told[reader] = self._told.get(reader, 0), len(self._made)
        return self._made[told:]


class Leaves(list[Tensor]):
    """The originals, for one pass over the functions."""

    _copies: Copies | None = None

    def shared_copies(self, make: Callable[[int, Tensor], Tensor]) -> Copies:
        if self._copies is None:
            self._copies = Copies(self, make)
        return self._copies


def device_of(leaves: Sequence[Tensor]) -> torch.device | None:
    """The device of a leaf that is not on the CPU, if there is one."""
    if isinstance(leaves, Copies):
        return leaves.device
    return next((leaf.device for leaf in reversed(leaves) if not leaf.is_cpu), None)


def for_sharing(leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    return Leaves(leaves) if len(leaves) > FEW_LEAVES else leaves


def new_positions(leaves: Sequence[Tensor], reader: str) -> Iterable[int]:
    """The positions of the leaves that this reader may not have seen yet."""
    return leaves.news(reader) if isinstance(leaves, Copies) else range(len(leaves))


def plain_copy(leaf: Tensor) -> Tensor:
    return leaf.detach().clone()


def lent(
    arguments: tuple[Sequence[Tensor], Sequence[Tensor]],
    changed: Changed | None,
    copy: Callable[[Tensor], Tensor],
    call: Callable[[list[Tensor], list[Tensor]], Returned],
) -> Returned:
    """`call` on copies of the variables and params. If it is known which of them it changes, the rest are shared."""
    if changed is None or not any(type(leaves) is Leaves for leaves in arguments):
        return call(list(map(copy, arguments[0])), list(map(copy, arguments[1])))
    copies = [
        leaves.shared_copies(lambda _, leaf: copy(leaf)) if type(leaves) is Leaves else list(map(copy, leaves))
        for leaves in arguments
    ]

    def renew() -> None:
        for own, positions in zip(copies, changed, strict=True):
            if isinstance(own, Copies):
                own.renew(positions)

    renew()  # beforehand too, since an earlier function's result may be a view of a copy
    return process.followed_by(renew, call, *copies)
