"""A function's *digest*: a hash of the program that it runs, to tell exactly whether Python state has changed it.

    (radius - x.norm()).relu()      norm(#0), __rsub__(#1, 0.5), relu(#2)

Each call goes into the hash with its Python numbers, the contents of its constant tensors, and for any other tensor the
number of the call that made it. Comparing values would not do: for a distant x, they do not depend on this radius.
"""

from __future__ import annotations

import hashlib
import marshal
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from nlpbridge.functions.function_mode import (
    ABOUT_THE_OBJECT,
    EXPORTS,
    FunctionMode,
    describe,
    is_permanent,
    writes,
)
from nlpbridge.functions.needs import Needs
from nlpbridge.loops.held import HeldCall
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.arguments import Copies, new_positions
from nlpbridge.pytorch.masked_arrays import require_unmasked_operand
from nlpbridge.pytorch.precision import WIDER, is_wide, tensors_in

_ATOMS = frozenset({int, float, bool, complex, str, type(None), type(...)})
_UNNOTED = (ABOUT_THE_OBJECT | {"__format__", "__repr__", "dtype", torch_internals.SETS_GRAD_MODE}) - {"__set__"}
_LARGE = 4096  # entries; of a constant this large, only the part that is used is hashed
_CALLS_PER_BLOCK = 10_000
_WORDS_PER_FOLD = 1024

_LABELS: dict[Any, str] = {}  # by function, for the calls that need no special treatment

# By a tensor's `id`, a tuple of:
#   [0] a weak reference to it, since an `id` may be reused
#   [1] its token: what goes into the hash when a call reads it
#   [2] whether it depends on the variables or params
#   [3] the run that made it; or _OUTSIDE; or None for a constant that is large or must be widened
Known = dict[int, tuple[Any, Any, bool, "_Maker | None"]]


class _Maker:
    """The run that made a tensor. `name` is that of its function."""

    def __init__(self, name: str) -> None:
        self.name = name


# For the tensors that no run made and that any may read as they are: shared arguments, and small wide constants.
_OUTSIDE = _Maker("")


class _PassThrough(torch_internals.DispatchMode):
    """TorchScript's operations bypass the function mode. This makes each from Python instead, where it is seen."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class DigestMode(FunctionMode):
    """Hashes one run. A problem's functions share `known`, which shows when one reads a tensor that another made."""

    def __init__(self, needs: Needs, known: Known) -> None:
        super().__init__(needs)
        self._known, self._run = known, _Maker(self.name)
        self._hash, self._calls, self._count = hashlib.sha256(), [], 0  # type: ignore[var-annotated]
        self._varies = False  # whether any argument of the present call varies
        self._exported: list[Tensor] = []
        if needs.hidden_operations:
            self.dispatch_mode = _PassThrough()

    def run(self, function: Any, *arguments: Any, first_run: bool = False) -> Any:
        for number, leaves in enumerate(arguments):
            maker = _OUTSIDE if isinstance(leaves, Copies) else self._run
            for position in new_positions(leaves, "digest"):
                self._known[id(leaves[position])] = ref(leaves[position]), (-1 - number, position), True, maker
        result = super().run(function, *arguments, first_run=first_run)
        torch_internals.keeping_modes_on(self._note_the_end, result)
        return result

    def _note_the_end(self, result: Any) -> None:
        # NumPy may have written to a tensor whose memory it was given.
        self._calls.append([self._tokens([result]), [_contents(tensor, self.summary) for tensor in self._exported]])

    def digest(self) -> bytes:
        self._hash.update(marshal.dumps(self._calls, 2))  # the bytes of newer formats depend on reference counts
        self._calls.clear()
        return self._hash.digest()

    def summary(self, array: np.ndarray) -> bytes:
        """What stands for a contiguous array's entries in the hash."""
        return _hash_bytes(array)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """`_any_call`, inlined for the usual kind of call, since every solve pays for this once per operation."""
        label = _LABELS.get(func)
        if label is None or kwargs or self.precision.narrow or self.operations >= self.most_operations:
            return self._any_call(func, args, kwargs)
        known, run, varies = self._known, self._run, False
        call: list[Any] = [label]
        for value in args:
            if type(value) in _ATOMS:
                call.append(value)
            elif (entry := known.get(id(value))) and (entry[3] is run or entry[3] is _OUTSIDE) and entry[0]() is value:
                call.append(entry[1])
                varies = varies or entry[2]
            elif type(value) is slice and type(value.start) in _ATOMS and type(value.stop) in _ATOMS and not value.step:
                call.append(("slice", [value.start, value.stop, value.step]))
            else:
                return self._any_call(func, args, kwargs)
        self.operations += 1
        result = func(*args)
        if type(result) is not Tensor or result.dtype in WIDER:
            name = describe(func)[0]
            return self._note(call, varies, name, args, self.widened_result(name, func, args, {}, result))
        self._calls.append(call)
        self._count = count = self._count + 1
        known[id(result)] = ref(result), (count,), varies, run
        if not count % _CALLS_PER_BLOCK:
            self.digest()
        return result

    def hold(self, held: HeldCall) -> Tensor | None:
        """The operation, its operands and one call of its function stand for all the calls."""
        result = super().hold(held)
        if result is not None:
            self._note_held(repr(held.operation), held.operands, result, varies=False)
            varies = self._varies
            value = held.inner(*(part.clone() for part in held.operation.arguments(held.operands, result)))
            self._note_held("held", [value], result, varies)
        return result

    def _note_held(self, label: str, arguments: Sequence[Tensor], result: Tensor, varies: bool) -> None:
        self._varies = varies
        with torch_internals.no_function_modes():
            call = [label, *self._tokens(arguments)]
            self._note(call, self._varies, "", (), result)

    def _any_call(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name, label, is_ordinary = describe(func)
        if name in _UNNOTED or (name == "__getitem__" and self._is_part_of_a_constant(*args)):
            return self.handle(name, is_ordinary, func, args, kwargs)
        if is_ordinary and (is_permanent(func)):
            _LABELS[func] = label
        self._varies = False
        call = [label, *self._tokens(args)]
        if kwargs:
            call.append(dict(zip(kwargs, self._tokens(kwargs.values()), strict=True)))
        varies, draws = self._varies, self.draws
        result = self.handle(name, is_ordinary, func, args, kwargs)
        if draws == self.draws:
            return self._note(call, varies, name, args, result)
        self._known.pop(id(result), None)  # drawn numbers are constants, like any that come from outside
        return result

    def _note(self, call: list[Any], varies: bool, name: str, args: Sequence[Any], result: Any) -> Any:
        self._calls.append(call)
        made = args[0] if result is None and args and writes(name) else result
        for tensor in (made,) if type(made) is Tensor else tensors_in([made]):
            self._count += 1
            if is_wide((tensor,)):
                self._known[id(tensor)] = ref(tensor), (self._count,), varies, self._run
            else:  # it must be widened at each use, so treat it as a tensor from outside
                self._known.pop(id(tensor), None)
            if not self._count % _CALLS_PER_BLOCK:
                self.digest()
        if name in EXPORTS and name != "tolist" and not varies:
            self._exported.append(args[0])
        return result

    def _is_part_of_a_constant(self, tensor: Tensor, index: Any) -> bool:
        """Whether `tensor[index]` picks a fixed part of a large constant.

        Such a call is left out of the digest, and the part is hashed when it is used. That spares hashing the whole.
        """
        if tensor.numel() < _LARGE or torch_internals.under_func_transform():
            return False
        known = self._known.get(id(tensor))
        if known is not None and known[0]() is tensor and (known[3] is self._run or known[2]):
            return False
        self._varies = False
        self._tokens([index])
        return not self._varies

    def _tokens(self, values: Any) -> list[Any]:
        tokens = []
        for value in values:
            if type(value) in _ATOMS:
                tokens.append(value)
                continue
            known = self._known.get(id(value))
            if known is not None and known[3] is self._run and known[0]() is value:
                tokens.append(known[1])
                if known[2]:
                    self._varies = True
            else:
                tokens.append(self._token(value))
        return tokens

    def _token(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return isinstance(value, list), self._tokens(value)
        if type(value) is slice:
            return "slice", self._tokens((value.start, value.stop, value.step))
        if isinstance(value, Tensor):
            return self._outside_tensor(value)
        require_unmasked_operand(value, self.name)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
            return value.dtype.str, value.shape, self.summary(np.ascontiguousarray(value))
        if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format | range):
            return repr(value)
        for plain in (int, float, str):
            if isinstance(value, plain):
                return plain(value)
        if isinstance(value, Sequence | np.ndarray) or hasattr(value, "to_numpy"):
            return self._token(np.asarray(value).tolist())
        return type(value).__qualname__

    def _outside_tensor(self, tensor: Tensor) -> Any:
        """The token of a tensor that no call of this run has made."""
        known = self._known.get(id(tensor))
        if known is not None and known[0]() is tensor:
            if known[3] is None or known[3] is _OUTSIDE:
                self._varies |= known[2]
                return known[1]
            if known[2] and known[3].name != self.name:
                raise faults.reads_what_was_stored(self.name, known[3].name)
        if (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
            return tuple(tensor.shape), self._tokens([inner])
        token = _contents(tensor, self.summary)
        self._known[id(tensor)] = (
            ref(tensor),
            token,
            False,
            _OUTSIDE if tensor.numel() < _LARGE and is_wide((tensor,)) else None,
        )
        return token


def fingerprint(tensor: Tensor) -> Any:
    """What stands for a constant of any layout in a digest."""
    return _contents(tensor, _hash_bytes)


def _contents(tensor: Tensor, summary: Callable[[np.ndarray], bytes]) -> Any:
    with torch_internals.no_function_modes(), torch_internals.no_func_transforms():
        form = str(tensor.dtype), tuple(tensor.shape)
        tensor = torch.func.debug_unwrap(tensor).detach()
        if tensor.is_meta or torch_internals.is_lazy_zero(tensor):
            return form
        if tensor.layout is not torch.strided:
            entries = tensor.to_sparse_coo().coalesce()
            return form, _contents(entries.indices(), summary), _contents(entries.values(), summary)
        if tensor.dtype is torch.bfloat16 or tensor.is_quantized:  # NumPy has neither
            tensor = tensor.dequantize().to(WIDER[torch.bfloat16])
        # `numpy` would forbid the user's tensor to be resized from now on.
        is_small = tensor.numel() < _LARGE or not tensor.is_cpu
        array = tensor.clone().numpy(force=True) if is_small else np.from_dlpack(tensor.resolve_conj().resolve_neg())
    return (
        form,
        summary(np.ascontiguousarray(array.T if array.flags.f_contiguous else array)),
        array.flags.f_contiguous,
    )


def _hash_bytes(array: np.ndarray) -> bytes:
    """Large arrays are first folded by random odd multipliers, which is several times faster than SHA-256.

    A change in only the top bits of two words could cancel in that sum, so it is also taken half a word further on.
    """
    data = array.reshape(-1).view(np.uint8)
    if len(data) <= 32:
        return data.tobytes()
    folded = (len(data) - 4) // (8 * _WORDS_PER_FOLD) * 8 * _WORDS_PER_FOLD
    found = hashlib.sha256(data[folded:].data)
    for offset in (0, 4) if folded else ():
        words = data[offset : offset + folded].view(np.uint64).reshape(-1, _WORDS_PER_FOLD)
        found.update(np.einsum("ij,j->i", words, _multipliers()).data)
    return found.digest()


@cache
def _multipliers() -> np.ndarray:
    return np.frombuffer(hashlib.shake_128().digest(8 * _WORDS_PER_FOLD), np.uint64) | np.uint64(1)
