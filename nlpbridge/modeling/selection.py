"""Some of the variables, picked by name."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import unknown_name
from nlpbridge.modeling.layout import Layout
from nlpbridge.modeling.pytree import Tree, entries, unflatten
from nlpbridge.nlp import Vector


class Selection:
    """The variables with these dotted names, or under them; all if there is no name. `owner` was given the names.

    `positions` are their places in the flat vector, in the order of the names.
    """

    def __init__(self, layout: Layout, names: Sequence[str], owner: str) -> None:
        self._layout = layout
        known = {name or "x": leaf for name, leaf in entries(layout.tree)}
        leaves: list[int] = [] if names else list(range(len(layout.blocks)))
        for name in names:
            if not isinstance(name, str):
                raise ModelError(f"{owner} takes the names of variables, each as an argument; got {name!r}.")
            found = dict.fromkeys(leaf for path, leaf in known.items() if f"{path}.".startswith(f"{name}."))
            if not found:
                raise unknown_name(owner, name, known, "variable")
            if repeated := found.keys() & leaves:
                raise ModelError(f"{owner} names {layout.blocks[min(repeated)].name!r} twice.")
            leaves += found
        self._tree = _pruned(layout.tree, set(leaves)) if names else layout.tree
        self.positions = np.concatenate([np.arange(layout.blocks[k].start, layout.blocks[k].stop) for k in leaves])

    def unpack(self, values: Vector) -> Any:
        """A value for each position, in the user's structure less what was not picked."""
        flat = np.zeros(self._layout.size)
        flat[self.positions] = values
        return unflatten(self._tree, self._layout.tensors(flat))


def _pruned(tree: Tree, leaves: Container[int]) -> Tree:
    if isinstance(tree, int):
        return tree if tree in leaves else {}
    return {key: kept for key, branch in tree.items() if (kept := _pruned(branch, leaves)) != {}}
