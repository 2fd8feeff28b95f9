"""Copies of the variables and params that several functions get in turn.

A function may overwrite its arguments, so it gets copies. But a thousand constraints over a thousand named variables
would make a million. So where there are many leaves, one set of copies serves all functions that a capture has seen to
leave them as they are. One that begins to write to them later has another digest, and is captured again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

FEW_LEAVES = 16  # these take less time to copy than a short function takes to run


class Copies(list[Tensor]):
    arranged: Any = None  # in the user's structure, kept by whoever first arranges them


class Leaves(list[Tensor]):
    """The originals, for one pass over the functions."""

    _copies: Copies | None = None

    @cached_property
    def device(self) -> torch.device | None:
        return device_of(self)

    def shared_copies(self, make: Callable[[Leaves], Sequence[Tensor]]) -> Copies:
        if self._copies is None:
            self._copies = Copies(make(self))
        return self._copies

    def drop_copies(self) -> None:
        self._copies = None


def device_of(leaves: Sequence[Tensor]) -> torch.device | None:
    """That of a leaf which is not on the CPU, if there is one."""
    return next((leaf.device for leaf in reversed(leaves) if not leaf.is_cpu), None)


def for_sharing(leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    return Leaves(leaves) if len(leaves) > FEW_LEAVES else leaves


def plain_copies(leaves: Sequence[Tensor], may_share: bool = False) -> list[Tensor]:
    if may_share and type(leaves) is Leaves:
        return leaves.shared_copies(plain_copies)
    return [leaf.detach().clone() for leaf in leaves]
