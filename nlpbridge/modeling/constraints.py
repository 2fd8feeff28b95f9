"""Constraints: what the user declares, and the flat rows and limits that solvers see."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import Array, as_array, as_scale, fill, unknown_name
from nlpbridge.modeling.layout import Block, Layout
from nlpbridge.nlp import Vector

OBJECTIVE = "objective"


@dataclass(frozen=True, eq=False)
class Constraint:
    """`lower <= fun(x) <= upper`, or `fun(x) == equals`, entry by entry.

    `fun` returns a tensor of any shape, or a list or tuple of tensors, which is flattened. The
    limits broadcast to that result; None, or an infinity, leaves that side free. `scale`, the result's typical
    magnitude, broadcasts likewise; left out, it is inferred.
    """

    fun: Callable[..., Any]
    lower: Any = None
    upper: Any = None
    _: KW_ONLY
    equals: Any = None
    scale: Any = None

    def __post_init__(self) -> None:
        if not callable(self.fun):
            raise ModelError(
                f"A Constraint's fun must be a function of the variables; got a {type(self.fun).__name__}. "
                "Write Constraint(lambda x: ..., upper=0)."
            )
        one_sided = self.lower is not None or self.upper is not None
        if self.equals is None and not one_sided:
            raise ModelError("A Constraint needs a limit: give lower, upper or equals.")
        if self.equals is not None and one_sided:
            raise ModelError("A Constraint takes either equals, or lower and upper, but not both.")


def named_constraints(constraints: Any) -> dict[str, Constraint]:
    """The `constraints` argument of Problem, checked and by name."""
    if constraints is None:
        return {}
    if isinstance(constraints, Mapping) and not isinstance(constraints.get("type"), str):
        named = dict(constraints)
    else:
        listed = constraints if isinstance(constraints, list | tuple) else [constraints]
        named = {str(position): constraint for position, constraint in enumerate(listed)}
    for name, constraint in named.items():
        if not isinstance(name, str):
            raise ModelError(f"constraints must be named by strings; got {name!r}.")
        if name == OBJECTIVE:
            raise ModelError(f"constraints cannot use the name {OBJECTIVE!r}, which is reserved. Choose another.")
        if not isinstance(constraint, Constraint):
            raise ModelError(
                f"constraints[{name!r}] must be a Constraint(fun, lower, upper); got a {type(constraint).__name__}. "
                "For SciPy's forms of constraint, use nlpbridge.minimize."
            )
    return named


def read_limits(name: str, constraint: Constraint) -> tuple[Array, Array]:
    """A copy of a constraint's lower and upper limits, not yet broadcast."""
    if constraint.equals is None:
        return _read_pair(constraint.lower, constraint.upper, f"constraint {name!r}")
    value = as_array(constraint.equals, f"equals of constraint {name!r}").copy()
    if not np.isfinite(value).all():
        raise ModelError(f"equals of constraint {name!r} must be finite, but holds a NaN or an infinity.")
    return value, value


def read_scale(name: str, constraint: Constraint) -> Array | None:
    """A copy of a constraint's scale, not yet broadcast, and zero where it is left out."""
    return None if constraint.scale is None else as_scale(constraint.scale, f"scale of constraint {name!r}")


def _read_pair(lower: Any, upper: Any, owner: str) -> tuple[Array, Array]:
    return as_array(lower, f"lower of {owner}", -np.inf).copy(), as_array(upper, f"upper of {owner}", np.inf).copy()


class Rows:
    """The constraints' rows, once the shape of each one's result is known."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        limits: Mapping[str, tuple[Array, Array]],
        scales: Mapping[str, Array],
        device: torch.device,
    ) -> None:
        self.shapes = dict(shapes)
        self.layout = Layout(
            {name: shapes[name] for name in limits}, {name: k for k, name in enumerate(limits)}, device
        )
        self.set_limits(limits)
        self.scales: Vector | None = np.zeros(self.layout.size) if scales else None
        for name, scale in scales.items():
            fill(self.layout.by_name[name].view(self.scales), scale, f"scale of constraint {name!r}")  # type: ignore[arg-type]

    def set_limits(self, limits: Mapping[str, tuple[Array, Array]]) -> None:
        """The flat limits are new arrays, since earlier results keep the old ones."""
        cl, cu = np.empty(self.layout.size), np.empty(self.layout.size)
        for block in self.layout:
            _write(block, limits[block.name], cl, cu)
        self.layout.require_ordered(cl, cu, "the constraint")
        self.cl: Vector = cl
        self.cu: Vector = cu

    def limits(self, changes: Mapping[str, tuple[Any, Any]] | None) -> tuple[Vector, Vector]:
        """The flat limits, with those of the constraints that `changes` names replaced."""
        if changes is None:
            return self.cl, self.cu
        if not isinstance(changes, Mapping):
            raise ModelError(f"limits must be a dict of (lower, upper) by name; got a {type(changes).__name__}.")
        blocks = self.layout.by_name
        cl, cu = self.cl.copy(), self.cu.copy()
        for name, pair in changes.items():
            if name not in blocks:
                raise unknown_name("limits", name, blocks, "constraint")
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ModelError(f"limits[{name!r}] must be a pair (lower, upper); for an equality, give it twice.")
            _write(blocks[name], _read_pair(pair[0], pair[1], f"limits[{name!r}]"), cl, cu, "limits")
        self.layout.require_ordered(cl, cu, "the limits of")
        return cl, cu


def _write(block: Block, pair: tuple[Array, Array], cl: Vector, cu: Vector, argument: str | None = None) -> None:
    owner = f"{argument}[{block.name!r}]" if argument else f"constraint {block.name!r}"
    lower, upper = pair
    fill(block.view(cl), lower, f"{'equals' if lower is upper else 'lower'} of {owner}")
    fill(block.view(cu), upper, f"upper of {owner}")
