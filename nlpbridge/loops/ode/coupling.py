"""The rate's Jacobian by the state, from autograd, in few backward passes for a batch or a banded system.

Plain PyTorch has no recording to prove a pattern from. So the pattern is a guess, and one more pass, with irregular
weights, tests it wherever it is used. Where that fails, the whole Jacobian there widens the pattern.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from nlpbridge.loops.jacobians import Jacobian
from nlpbridge.loops.ode.integrator.workspace import band_order
from nlpbridge.nlp import Indices, Structure
from nlpbridge.pytorch.autograd_products import Linearization, irregular_like

SMALL = 8  # a state of this size is taken to be fully coupled
FEW_PASSES = 4  # up to this many are faster one by one than as a batch
ROUNDING = 1000  # units in the last place


class PatternGrew(Exception):
    """What was built on the old pattern must be built again."""


class Coupling:
    """The pattern has each pair of states that lie in one block, and within a band of each other.

    That is more than has been seen, so that a coupling which a zero has hidden seldom makes it grow.
    """

    def __init__(self, n: int) -> None:
        self._n, self._seen = n, sp.csr_array((n, n), dtype=bool)
        self._cover(np.zeros(n, np.int64), np.arange(n), n - 1 if n <= SMALL else 0)

    def entries(self, rates: Linearization) -> Tensor:
        """The pattern's entries, as a row for each instant. The rates and states are flat, and may be of several."""
        like, n = rates.output, self._n
        rows, cols, colours = (torch.from_numpy(part).to(like.device) for part in (*self.structure, self._colours))
        seeds = (colours == torch.arange(int(self._colours.max()) + 1, device=like.device)[:, None]).to(like.dtype)
        if len(rows) == n * n:
            return self._products(rates, seeds)[colours[rows], :, cols].T
        weights = irregular_like(seeds[0])
        products = self._products(rates, torch.cat([seeds, weights[None]]))
        found = products[colours[rows], :, cols].T
        terms, zeros = found * weights[rows], torch.zeros_like(products[-1])
        missing = (products[-1] - zeros.index_add(1, cols, terms)).abs()
        if (missing > ROUNDING * torch.finfo(like.dtype).eps * zeros.index_add(1, cols, terms.abs())).any():
            self._widen(rates)
        return found

    def _products(self, rates: Linearization, seeds: Tensor) -> Tensor:
        """Each seed times each instant's Jacobian, shaped (seeds, instants, n)."""
        weights = seeds.repeat(1, len(rates.output) // self._n)
        is_few = len(seeds) <= FEW_PASSES
        found = torch.stack([rates.vjp(weight)[0] for weight in weights]) if is_few else rates.batched_vjp(weights)
        return found.reshape(len(seeds), -1, self._n)

    def _widen(self, rates: Linearization) -> None:
        """Raises PatternGrew, unless the test failed by mere rounding."""
        from scipy.sparse.csgraph import connected_components  # slow to load

        n, found = self._n, Jacobian().at(rates).tocoo()
        rows, cols = (part[np.abs(found.data) > 0].astype(np.int64) % n for part in found.coords)
        if np.isin(rows * n + cols, self.structure[0] * n + self.structure[1]).all():
            return
        self._seen = self._seen + sp.csr_array((np.ones(len(rows), bool), (rows, cols)), (n, n))
        self._cover(connected_components(self._seen, directed=False)[1], *band_order(n, *self._seen.nonzero()))
        raise PatternGrew

    def _cover(self, blocks: Indices, places: Indices, reach: int) -> None:
        order, here = np.lexsort((places, blocks)), np.arange(self._n)[:, None]
        here, there = np.broadcast_arrays(here, here + np.arange(-reach, reach + 1))
        is_inside = (there >= 0) & (there < self._n)
        rows, cols = order[here[is_inside]], order[there[is_inside]]
        self.structure: Structure = rows[blocks[rows] == blocks[cols]], cols[blocks[rows] == blocks[cols]]
        # Rows of one colour share no column, so one backward pass gives them all.
        self._colours = (np.argsort(order) - np.searchsorted(blocks[order], blocks)) % (2 * reach + 1)
