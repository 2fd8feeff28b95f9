"""The state of a loop, which is a tensor or a tuple of tensors, as one flat vector."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.pytorch.masked_arrays import require_unmasked


def require_function(function: Any, name: str) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")


def read_limits(tol: Any, max_iter: Any) -> tuple[float, int]:
    if not isinstance(tol, Real) or not 0 <= float(tol) < math.inf:
        raise ValueError(f"tol must be a finite number that is not negative, not {tol!r}")
    if not isinstance(max_iter, Integral) or int(max_iter) < 1:
        raise ValueError(f"max_iter must be a positive integer, not {max_iter!r}")
    return float(tol), int(max_iter)


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor as it is. Other numbers keep their kind, in double precision."""
    if isinstance(value, Tensor):
        return value
    require_unmasked(value, name)
    try:
        array = np.array(value)
    except ValueError:  # ragged
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must be a tensor, a tuple of tensors, or numbers, not {value!r:.60}")
    kinds = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}
    return torch.tensor(array.astype(kinds[array.dtype.kind]))


def as_real(value: Any, name: str, operation: str) -> Tensor:
    """A floating-point tensor, for the argument of this name."""
    tensor = as_tensor(value, name)
    if tensor.is_complex():
        raise ModelError(f"{operation}'s {name} must be real; use torch.view_as_real for a complex state")
    return tensor if tensor.is_floating_point() else tensor.double()


def is_a_tuple_of_tensors(value: Any) -> bool:
    """As opposed to the numbers of one tensor."""
    kinds = Tensor | np.ndarray if isinstance(value, tuple) else Tensor
    return isinstance(value, tuple | list) and any(isinstance(part, kinds) for part in value)


def tuple_maker(value: Any) -> Callable[[Sequence[Tensor]], Any]:
    """What puts tensors in the form of `value`."""
    if not is_a_tuple_of_tensors(value):
        return _only
    return getattr(type(value), "_make", tuple)


def _only(parts: Sequence[Tensor]) -> Tensor:
    return parts[0]


def pack(parts: Sequence[Tensor]) -> Tensor:
    """One flat vector. It is always a copy, since a step may later overwrite a tensor that it returned."""
    return torch.cat([part.reshape(-1) for part in parts])


@dataclass(frozen=True)
class StateForm:
    """The form of a state, and the words for an operation's function that returns another."""

    shapes: list[torch.Size]
    form: Callable[[Sequence[Tensor]], Any]
    function: str  # such as "fixed_point's step"
    name: str  # such as "start"

    @classmethod
    def read(cls, value: Any, operation: str, function: str, name: str) -> tuple[StateForm, list[Tensor]]:
        parts = [as_real(part, name, operation) for part in (value if is_a_tuple_of_tensors(value) else [value])]
        return cls([part.shape for part in parts], tuple_maker(value), f"{operation}'s {function}", name), parts

    def unpack(self, point: Tensor) -> Any:
        """The user's form of `point`, copied so that writing to it does no harm. Earlier dimensions are kept."""
        pieces = point.split([shape.numel() for shape in self.shapes], -1)
        pairs = zip(pieces, self.shapes, strict=True)
        return self.form([piece.reshape((*point.shape[:-1], *shape)).clone() for piece, shape in pairs])

    def parts_of(self, result: Any) -> Sequence[Tensor]:
        """The tensors that the user's function has returned, checked."""
        parts = result if self.form is not _only and isinstance(result, tuple | list) else [result]
        found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        if found != self.shapes:
            wanted = [tuple(shape) for shape in self.shapes]
            raise ModelError(f"{self.function} must return tensors shaped like {self.name}, {wanted}, but gave {found}")
        if not all(part.is_floating_point() for part in parts):
            raise ModelError(f"{self.function} must return real floating-point tensors")
        return parts

    def on_vectors(self, function: Callable[..., Any]) -> Callable[..., Tensor]:
        """The user's function, as a map of flat vectors."""
        return lambda point, *args: pack(self.parts_of(function(self.unpack(point), *args)))
