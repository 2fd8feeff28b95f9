"""A state dict, or a part of one, as the flat vectors that a solve starts from."""

from __future__ import annotations

from collections.abc import Mapping
from types import NoneType
from typing import Any

import numpy as np

from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import as_array, unknown_name
from nlpbridge.modeling.layout import Layout
from nlpbridge.modeling.variables import Variables
from nlpbridge.nlp import Vector, all_finite

KEYS = ("x", "multipliers", "bound_multipliers")


def require_state(state: Any) -> None:
    if not isinstance(state, (dict, Mapping)):
        raise ModelError(
            f"warm_start must be a Result, or a dict like its state_dict(); got a {type(state).__name__}. "
            "For a point, use x0."
        )
    for key in state:
        if key not in KEYS:
            raise unknown_name("warm_start", key, KEYS, "state key")
    if not isinstance(of_rows := state.get("multipliers"), (dict, NoneType, Mapping)):
        raise ModelError(f"warm_start['multipliers'] must be a dict by constraint; got a {type(of_rows).__name__}.")


def read_multipliers(
    state: Mapping[str, Any], variables: Variables, rows: Layout
) -> tuple[Vector, Vector] | tuple[None, None]:
    """The rows' and the bounds' multipliers, zero where left out or not finite; None if the state has neither."""
    of_rows, of_bounds = state.get("multipliers"), state.get("bound_multipliers")
    if of_rows is None and of_bounds is None:
        return None, None
    multipliers, bound_multipliers = rows.packed(of_rows), np.zeros(variables.layout.size)
    if of_bounds is not None:
        bound_multipliers = variables.pack(of_bounds, "warm_start['bound_multipliers']", base=bound_multipliers)
    return _finite(_by_name(of_rows or {}, rows) if multipliers is None else multipliers), _finite(bound_multipliers)


def _by_name(of_rows: Mapping[str, Any], rows: Layout) -> Vector:
    multipliers = np.zeros(rows.size)
    for name, value in of_rows.items():
        block, what = rows.block(name, "warm_start['multipliers']"), f"warm_start['multipliers'][{name!r}]"
        array = as_array(value, what)
        if array.shape != block.shape:
            raise ModelError(f"{what} has shape {array.shape}, but must have {block.shape}.")
        block.view(multipliers)[...] = array
    return multipliers


def _finite(values: Vector) -> Vector:
    return values if all_finite(values) else np.where(np.isfinite(values), values, 0.0)
