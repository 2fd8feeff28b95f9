"""Telling one batch from a loader of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nlpbridge.errors import ModelError

CHANGED = (
    "the data or the model changed between products, so they would not be of one matrix. Look for random "
    "augmentation, or shuffling together with drop_last or with batch normalisation in training mode."
)


class Batches:
    """Batches that can be gone through many times, each as `(inputs, targets)`."""

    def __init__(self, source: Any, with_targets: bool) -> None:
        if is_pair(source) if with_targets else isinstance(source, Tensor | np.ndarray | Mapping | tuple):
            source = [source if with_targets else (source,)]
        if not isinstance(source, Iterable) or isinstance(source, Tensor | np.ndarray | Mapping):
            wanted = "data must be an (inputs, targets) pair" if with_targets else "inputs must be a tensor"
            raise TypeError(f"{wanted} or an iterable of them, such as a DataLoader, not {type(source).__name__}")
        # A generator could be gone through only once, and a list could be changed by its owner.
        self._source = list(source) if isinstance(source, Iterator | list | tuple) else source
        self._with_targets = with_targets
        self.is_single = isinstance(self._source, list) and len(self._source) == 1

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        is_empty = True
        for batch in self._source:
            is_empty = False
            if not self._with_targets:
                yield batch[0] if isinstance(batch, tuple | list) else batch, None
            elif is_pair(batch):
                yield batch[0], batch[1]
            else:
                raise TypeError("each batch of data must be an (inputs, targets) pair whose targets are one tensor")
        if is_empty:
            raise ModelError("there are no batches in the data")


def is_pair(data: Any) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[1], Tensor | np.ndarray)
