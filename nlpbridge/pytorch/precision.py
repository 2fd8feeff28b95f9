"""Double precision for one run of a function, without a trace of it in the user's objects.

A float32 tensor is replaced by a float64 copy wherever it is used. So a model that fills a cache on its first call,
`self.gram = w @ w.T`, would be left with a float64 cache beside its float32 weights, and raise when it is next used.
Each result that plain PyTorch would have made narrow is therefore noted, and narrowed if it outlives the run.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nlpbridge.pytorch import torch_internals

WIDER = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
}
_WIDE = (torch.float64, torch.complex128)
ATOMS = frozenset({int, float, bool, str, slice, type(None), type(...)})
LARGE_CONSTANT = 10_000  # entries; copying more takes longer than an operation's fixed cost

# Wide copies that serve many runs. By a tensor's `id`: a weak reference to it, the `_state` when copied, and the copy.
Lasting = dict[int, tuple[weakref.ref[Tensor], tuple[Any, ...], Tensor]]


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if type(value) in ATOMS:  # asking whether something is a Tensor is slow if it is not
            continue
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def holds_tensors(data: Any) -> bool:
    return any(True for _ in tensors_in([data]))


def is_wide(values: Any) -> bool:
    """Whether none of these values needs widening, or copying out of inference mode."""
    for value in values:
        kind = type(value)
        if kind in ATOMS:
            continue
        if isinstance(value, Tensor):
            if value.dtype in WIDER or value.is_inference():
                return False
        elif kind is tuple or kind is list:
            if not is_wide(value):
                return False
        elif kind is torch.dtype and value in WIDER:
            return False
    return True


def _is_worth_keeping(tensor: Tensor) -> bool:
    """Whether it is a weight or a large constant. One that shares NumPy's memory could change unnoticed, so is not."""
    if type(tensor) is nn.Parameter:
        return True
    is_constant = type(tensor) is Tensor and not tensor.requires_grad and not tensor.is_inference()
    if not is_constant or tensor.layout is not torch.strided or torch_internals.under_func_transform():
        return False
    return tensor.numel() >= LARGE_CONSTANT and tensor.untyped_storage().resizable()


def _state(weight: Tensor, copy: Tensor) -> tuple[Any, ...]:
    return torch_internals.version(weight), torch_internals.version(copy), weight.data_ptr(), copy.requires_grad


class Precision:
    """Widens the tensors of one run. `keeps_graph` says whether the copies need a graph."""

    def __init__(self, keeps_graph: bool) -> None:
        self._keeps_graph = keeps_graph
        self.why_widened = ""  # what the function did to need it, if anything has been widened
        self.lasting: Lasting | None = None  # if given, the copies of weights and large constants serve many runs
        self.dtype_read: torch.dtype | None = None  # the plain dtype of a tensor whose `dtype` was just asked for
        self._widened: dict[int, tuple[Tensor, int, Tensor]] = {}
        # By `id`, the wide results that plain PyTorch would have made narrow, each with that dtype.
        self.narrow: dict[int, tuple[weakref.ref[Tensor], torch.dtype]] = {}

    def copies(self) -> list[Tensor]:
        return [copy for _, _, copy in self._widened.values()]

    def widen_all(self, values: Sequence[Any]) -> list[Any]:
        """`widen` for each value, inlined for tensors, since a float32 layer pays for this at each call."""
        found = list(values)
        for k, value in enumerate(values):
            kind = type(value)
            if kind is not Tensor and kind is not nn.Parameter:
                found[k] = value if kind in ATOMS else self.widen(value)
            elif value.dtype in WIDER or value.is_inference():
                found[k] = self._wide_copy(value)
        return found

    def widen(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self.widen_all(value))
        if isinstance(value, Tensor):
            return self._wide_copy(value) if value.dtype in WIDER or value.is_inference() else value
        if type(value) is torch.dtype and value in WIDER:
            self.why_widened = "asks for a dtype of lower precision"
            return WIDER[value]
        return value

    def _wide_copy(self, tensor: Tensor) -> Tensor:
        """A copy in double precision that autograd may save.

        There is one per evaluation, so that writes to it and gradients with respect to it add up.
        """
        known, version = self._widened.get(id(tensor)), torch_internals.version(tensor)
        if known is None or known[1] != version:
            self.why_widened = "uses a tensor of lower precision, or one made in inference mode"
            is_lasting = self.lasting is not None and not self._keeps_graph and _is_worth_keeping(tensor)
            copy = self._lasting_copy(tensor) if is_lasting else self._new_copy(tensor)
            known = self._widened[id(tensor)] = (tensor, version, copy)
        return known[2]

    def _new_copy(self, tensor: Tensor) -> Tensor:
        with torch.set_grad_enabled(self._keeps_graph or torch.is_grad_enabled()):
            return tensor.to(WIDER.get(tensor.dtype, tensor.dtype), copy=True)

    def _lasting_copy(self, weight: Tensor) -> Tensor:
        """A copy that is kept between runs: widening a network takes longer than running it on one sample."""
        assert self.lasting is not None
        known = self.lasting.get(id(weight))
        if known is not None and known[0]() is weight and known[1] == _state(weight, known[2]):
            return known[2]
        if torch_internals.under_func_transform() or torch.is_inference_mode_enabled():
            return self._new_copy(weight)
        copy = self._new_copy(weight.detach())
        if type(weight) is not nn.Parameter:  # it may be made afresh in each run
            for key in [key for key, entry in self.lasting.items() if entry[0]() is None]:
                del self.lasting[key]
        self.lasting[id(weight)] = weakref.ref(weight), _state(weight, copy), copy
        return copy

    def plain_dtype(self, tensor: Tensor) -> torch.dtype:
        """The dtype that the tensor would have in plain PyTorch."""
        known = self.narrow.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else tensor.dtype

    def narrow_dtype(self, arguments: list[Any]) -> torch.dtype | None:
        """The narrow dtype that a call with these arguments would compute in, unless one of them is wide."""
        found, read, self.dtype_read = None, self.dtype_read, None
        asked = [value for value in arguments if type(value) is torch.dtype]
        if asked and asked[0] in _WIDE and read in WIDER:  # as in `dtype=w.dtype`, where `w` only seems wide
            return read
        for value in arguments:
            if isinstance(value, Tensor):
                dtype = self.plain_dtype(value)
                if dtype in _WIDE:
                    return None
                found = dtype if dtype in WIDER else found
            elif type(value) in (tuple, list):
                for dtype in map(self.plain_dtype, tensors_in(value)):
                    if dtype in _WIDE:
                        return None
                    found = dtype if dtype in WIDER else found
        return (asked[0] if asked[0] in WIDER else None) if asked else found

    def note_narrow(self, result: Any, dtype: torch.dtype) -> None:
        for tensor in tensors_in([result]):
            if tensor.dtype in _WIDE:
                plain = torch.complex64 if tensor.is_complex() else dtype.to_real()
                self.narrow[id(tensor)] = weakref.ref(tensor), plain

    def hand_back(self, result: Any, is_constant: Callable[[Tensor], bool] | None = None) -> bool:
        """After a run without autograd, narrow the tensors that the function has kept. Returns whether any changed.

        If it wrote to a wide copy and `is_constant` holds for that, the values are also written to the original.
        """
        changed = False
        for original, _, copy in self._widened.values():
            may_write = is_constant is not None and not original.is_inference() and is_constant(copy)
            if may_write and torch_internals.version(copy) and not torch.equal(original, copy.to(original.dtype)):
                original.data.copy_(copy)
                changed = True
        self._widened.clear()
        for _, _, copy in self.lasting.values() if self.lasting else ():
            self.narrow.pop(id(copy), None)
        for reference, dtype in self.narrow.values():
            tensor = reference()
            if tensor is not None and tensor is not result and tensor.layout is torch.strided:
                if torch.func.debug_unwrap(tensor) is not tensor:
                    continue  # it was made inside a torch.func transform, and cannot be written to
                tensor.data = tensor.data.to(dtype)
                changed = True
        self.narrow.clear()
        return changed
