"""In plain PyTorch, a rate's marks: checksums of the discrete decisions in one call. See `workspace.RateMarks`."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nlpbridge.loops.ode.integrator.workspace import (
    COMPARED,
    CROSSED,
    MARKS,
    MOVING,
    ON_STATE,
    ON_TABLE,
    ON_TIME,
    ROUNDED,
    VARIES,
    is_moving,
)
from nlpbridge.pytorch.precision import tensors_in
from nlpbridge.pytorch.seamless import SEAMLESS
from nlpbridge.pytorch.torch_internals import names

_CONVERSIONS = names("to type_as expand_as view_as reshape_as")  # they read only the form of a second tensor
_SIGNS = names("sign sgn heaviside")
_ROUNDINGS = names("floor ceil round trunc fix floor_divide floordiv rfloordiv")
_REMAINDERS = names("fmod remainder mod frac")
_SEARCHES = names("searchsorted bucketize")
_SUMS = names("add sub rsub radd iadd isub subtract")
_QUOTIENTS = names("div divide truediv true_divide")
_MAGNITUDES = names("abs absolute norm vector_norm linalg_norm linalg_vector_norm sqrt hypot")
_BY_SIGN = names("atan2 arctan2 copysign")  # they jump where their result changes sign
_THRESHOLDS = names("threshold _threshold hardshrink")


class Marking(TorchFunctionMode):
    """For one call. `sources` are its arguments, each with ON_TIME, ON_STATE and VARIES as they apply."""

    def __init__(self, sources: Sequence[tuple[Tensor, int]]) -> None:
        super().__init__()
        self._sources = {id(tensor): (tensor, flags) for tensor, flags in sources}
        self._magnitudes: set[int] = set()
        self.decisions: list[list[Tensor]] = [[] for _ in range(MARKS)]

    def marks(self) -> list[float]:
        """Once the mode has been left."""
        parts = ([tensor.numpy(force=True).tobytes() for tensor in found] for found in self.decisions)
        return [float(zlib.crc32(b"".join(part))) for part in parts]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, flags = func(*args, **(kwargs or {})), 0
        written = args[:1] if result is None else ()
        if not (made := list(tensors_in([result, *written]))):
            return result
        name = getattr(func, "__name__", "").strip("_")
        read = args[:1] if name in _CONVERSIONS else args[1:] if name.endswith("_like") or name[:4] == "new_" else args
        for given in tensors_in([read, list((kwargs or {}).values())]):
            flags |= self._sources.get(id(given), (None, 0))[1] | VARIES * given.requires_grad
        flags |= ON_TABLE * (name in _SEARCHES)
        self._sources.update((id(tensor), (tensor, flags)) for tensor in made)
        if flags & (ON_TIME | ON_STATE) and not written:
            for tensor in made:
                self._note(name, flags, tensor, args, kwargs or {})
        return result

    def _note(self, name: str, flags: int, result: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if result.is_complex():
            return
        decision = self._decision(name, result, args, kwargs)
        if decision is not None and is_moving(flags) and kwargs.get("side") is not SEAMLESS:
            self.decisions[MOVING].append(decision)
        if decision is not None and not flags & ON_STATE:
            self.decisions[COMPARED if result.dtype is torch.bool or name in _SIGNS else ROUNDED].append(decision)
        elif name in _SUMS and not flags & (ON_STATE | ON_TABLE):
            self.decisions[CROSSED].append(result > 0)
        if name in _MAGNITUDES:
            self._magnitudes.add(id(result))

    def _decision(self, name: str, result: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """What is constant between the places at which this result may jump."""
        if not result.is_floating_point():  # what is made of integers alone decides nothing more
            return result if any(given.is_floating_point() for given in tensors_in(args)) else None
        if name in _SIGNS or name in _ROUNDINGS or kwargs.get("rounding_mode"):
            return result.detach().double() + 0.0
        if name in _REMAINDERS and args:
            return ((args[0] - result) / (args[1] if len(args) > 1 else 1)).detach().double().round() + 0.0
        if name in _BY_SIGN or (name in _QUOTIENTS and len(args) > 1 and id(args[1]) in self._magnitudes):
            return result > 0
        return result == args[0] if name in _THRESHOLDS and args else None
