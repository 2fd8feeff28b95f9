"""Derivatives from one autograd graph: single products, and sparse matrices in batches of backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from nlpbridge.nlp import Indices

# The numbers that one tensor of a batched backward pass may hold.
BATCH_ENTRIES = 4_000_000


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].reshape(-1) if len(tensors) == 1 else torch.cat([tensor.reshape(-1) for tensor in tensors])


class Tape:
    """The graph from some leaves to one output. `widest` is the size of its largest tensor."""

    def __init__(self, leaves: Sequence[Tensor], output: Tensor, widest: int = 0) -> None:
        self.leaves, self.output = leaves, output
        self._widest = max(widest, output.numel(), sum(leaf.numel() for leaf in leaves), 1)
        self._can_batch = True

    @property
    def batch(self) -> int:
        return max(1, min(512, BATCH_ENTRIES // self._widest))

    def vjp(self, seed: Tensor, differentiable: bool = False) -> list[Tensor]:
        if not self.output.requires_grad:
            return [torch.zeros_like(leaf) for leaf in self.leaves]
        found = torch.autograd.grad(
            self.output, self.leaves, seed, retain_graph=True, create_graph=differentiable, allow_unused=True
        )
        return [torch.zeros_like(leaf) if part is None else part for part, leaf in zip(found, self.leaves, strict=True)]

    def of_gradient(self, seed: Tensor) -> Tape:
        """The tape whose output is this one's flat `vjp(seed)`."""
        with torch.enable_grad():
            return Tape(self.leaves, flat(self.vjp(seed, differentiable=True)), self._widest)

    @cached_property
    def transposed(self) -> Tape:
        """A vjp is linear in its seed, so differentiating it by the seed gives a jvp."""
        seed = torch.zeros_like(self.output, requires_grad=True)
        return Tape([seed], self.of_gradient(seed).output, self._widest)

    def pull(self, seeds: Tensor) -> Tensor:
        """The flat vjp of each seed, as rows."""
        return torch.cat([self._pull_batch(part) for part in seeds.split(self.batch)])

    def _pull_batch(self, seeds: Tensor) -> Tensor:
        count = len(seeds)
        if self._can_batch and count > 1 and self.output.requires_grad:
            try:
                found = torch.autograd.grad(
                    self.output, self.leaves, seeds, retain_graph=True, allow_unused=True, is_grads_batched=True
                )
            except Exception:  # not every backward can be batched; a real fault is raised again below
                self._can_batch = False
            else:
                pairs = zip(found, self.leaves, strict=True)
                return torch.cat(
                    [
                        seeds.new_zeros(count, leaf.numel()) if part is None else part.reshape(count, -1)
                        for part, leaf in pairs
                    ],
                    1,
                )
        return torch.stack([flat(self.vjp(seed)) for seed in seeds])


class Colouring:
    """Reads a sparse matrix off a tape. Rows that share no column, even indirectly, share a backward pass."""

    def __init__(self, rows: Indices, cols: Indices, height: int, symmetric: bool, device: torch.device) -> None:
        """For a symmetric matrix, the entries are one triangle."""
        nodes = height if symmetric else height + int(cols.max(initial=0)) + 1
        links = sp.coo_array((np.ones(len(rows), bool), (rows, cols if symmetric else height + cols)), (nodes, nodes))
        filled = np.flatnonzero(np.bincount(rows, minlength=height))
        parts = connected_components(links, directed=False)[1][filled]
        order = np.argsort(parts, kind="stable")
        colours = np.full(height, -1)
        colours[filled[order]] = np.arange(len(order)) - np.searchsorted(parts[order], parts[order])
        self.passes = int(colours.max(initial=-1)) + 1
        by_colour = np.argsort(colours[rows], kind="stable")
        entry_colours = colours[rows][by_colour]
        self._starts = np.searchsorted(entry_colours, np.arange(self.passes + 1))
        arrays = colours, by_colour, entry_colours, cols[by_colour].astype(np.int64)
        self._colours, self._places, self._entry_colours, self._cols = (torch.from_numpy(a).to(device) for a in arrays)

    def values(self, tape: Tape) -> Tensor:
        found = tape.output.new_empty(len(self._places))
        for first in range(0, self.passes, tape.batch):
            stop = min(first + tape.batch, self.passes)
            seeds = self._colours == torch.arange(first, stop, device=found.device)[:, None]
            span = slice(self._starts[first], self._starts[stop])
            found[self._places[span]] = tape.pull(seeds.to(found.dtype))[
                self._entry_colours[span] - first, self._cols[span]
            ]
        return found
