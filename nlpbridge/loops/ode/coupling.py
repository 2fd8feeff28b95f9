"""The rate's Jacobian by the state, from autograd, in few backward passes for a batch or a banded system.

Plain PyTorch has no recording to prove a pattern from. So the pattern is a guess, and one more pass, with irregular
weights, tests it wherever it is used. Where that fails, the whole Jacobian there widens the pattern.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from nlpbridge.loops.ode.workspace import band_order
from nlpbridge.nlp import Indices, Structure
from nlpbridge.pytorch.autograd_products import Linearization, irregular_like

SMALL = 8  # a state of this size is taken to be fully coupled
FEW_PASSES = 4  # up to this many are faster one by one than as a batch
ROUNDING = 1000  # units in the last place


class PatternGrew(Exception):
    """What was built on the old pattern must be built again."""


class Coupling:
    """The pattern has each pair of states that lie in one block, and within a band of each other."""

    def __init__(self, shape: torch.Size) -> None:
        self._shape, self._n = shape, shape.numel()
        self._has_tried_axes = False
        self._seen: Structure = (np.zeros(0, np.int64),) * 2
        self._cover_blocks(np.zeros(self._n, np.int64) if self._n <= SMALL else np.arange(self._n))

    def entries(self, rates: Linearization) -> Tensor:
        """The pattern's entries, as a row for each instant. The rates, and the states, may be those of several."""
        like, n = rates.output, self._n
        rows, cols, colours = (torch.from_numpy(part).to(like.device) for part in (*self.structure, self._colours))
        seeds = (colours == torch.arange(self._passes, device=like.device)[:, None]).to(like.dtype)
        if len(rows) == n * n:
            return self._products(rates, seeds)[colours[rows], :, cols].T
        weights = irregular_like(seeds[0])
        products = self._products(rates, torch.cat([seeds, weights[None]]))
        found = products[colours[rows], :, cols].T
        terms, total = found * weights[rows], torch.zeros_like(products[-1])
        missing = (products[-1] - total.index_add(1, cols, terms)).abs()
        if (missing > ROUNDING * torch.finfo(like.dtype).eps * total.index_add(1, cols, terms.abs())).any():
            self._widen(rates)
        return found

    def _products(self, rates: Linearization, seeds: Tensor) -> Tensor:
        """Each seed times each instant's Jacobian, shaped (seeds, instants, n)."""
        weights = seeds.view(len(seeds), *[1] * (rates.output.ndim - 1), -1).expand(-1, *rates.output.shape)
        is_few = len(seeds) <= FEW_PASSES
        found = torch.stack([rates.vjp(weight)[0] for weight in weights]) if is_few else rates.batched_vjp(weights)
        return found.reshape(len(seeds), -1, self._n)

    def _widen(self, rates: Linearization) -> None:
        """Raises PatternGrew, unless the test failed by mere rounding."""
        if not self._has_tried_axes:
            self._has_tried_axes = True
            blocks = self._blocks_along_axes(rates)
            if 0 < blocks.max() < self._n - 1:
                self._cover_blocks(blocks)
                raise PatternGrew
        parts, numbers = [self._seen], torch.arange(self._n, device=rates.output.device)
        for chunk in numbers.split(rates.batch_size):
            seeds = (chunk[:, None] == numbers).to(rates.output.dtype)
            rows, cols = (self._products(rates, seeds).abs() > 0).any(1).nonzero().numpy(force=True).T
            parts.append((rows + int(chunk[0]), cols))
        rows, cols = self._seen = (
            np.concatenate([part[0] for part in parts]),
            np.concatenate([part[1] for part in parts]),
        )
        if not np.isin(rows * self._n + cols, self.structure[0] * self._n + self.structure[1]).all():
            graph = sp.coo_array((np.ones(len(rows), bool), (rows, cols)), (self._n, self._n))
            places = band_order(self._n, rows, cols)
            self._cover(
                connected_components(graph, directed=False)[1], places, np.abs(places[rows] - places[cols]).max()
            )
            raise PatternGrew

    def _blocks_along_axes(self, rates: Linearization) -> Indices:
        """An axis is a batch if its odd positions do not act on its even ones. That spares a pass for each state."""
        positions = np.indices(self._shape).reshape(len(self._shape), -1)
        is_even = torch.from_numpy(positions % 2 == 0).to(rates.output.device)
        acts = (self._products(rates, is_even.to(rates.output.dtype)).abs() > 0).any(1) & ~is_even
        batch = positions[~acts.any(1).numpy(force=True)]
        return np.unique(batch, axis=1, return_inverse=True)[1].ravel() if len(batch) else np.zeros(self._n, np.int64)

    def _cover_blocks(self, blocks: Indices) -> None:
        self._cover(blocks, np.arange(self._n), np.bincount(blocks).max() - 1)

    def _cover(self, blocks: Indices, places: Indices, reach: int) -> None:
        order = np.lexsort((places, blocks))
        here, there = np.broadcast_arrays(
            np.arange(self._n)[:, None], np.arange(self._n)[:, None] + np.arange(-reach, reach + 1)
        )
        is_inside = (there >= 0) & (there < self._n)
        rows, cols = order[here[is_inside]], order[there[is_inside]]
        self.structure: Structure = rows[blocks[rows] == blocks[cols]], cols[blocks[rows] == blocks[cols]]
        # Rows of one colour share no column, so one backward pass gives them all.
        self._colours = (np.argsort(order) - np.searchsorted(blocks[order], blocks)) % (2 * reach + 1)
        self._passes = int(self._colours.max()) + 1
