"""A fixed direction for checks that would otherwise need random numbers, and so differ from run to run."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray


@functools.lru_cache(maxsize=8)
def irregular(size: int, variant: int = 0) -> NDArray[np.float64]:
    """A direction without symmetries: each entry lies between ½ and 1, with either sign. It must not be changed."""
    uniform = np.random.default_rng(variant).uniform(-0.5, 0.5, size)
    return uniform + np.copysign(0.5, uniform)
