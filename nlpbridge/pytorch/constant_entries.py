"""Finds the entries of a result that do not change with the variables, although autograd gives them a NaN slope.

    (dose / c) ** p             at a dose of zero: a zero datum fixes the quotient, and so the power
    1 / (1 + exp(z))            at z = 800: the quotient has levelled off, and exp has overflowed

compiler/capture/rules/saturation.py does the same in compiled code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlpbridge.pytorch.torch_internals import is_alias, names

NEAR_OVERFLOW = 1e290  # a derivative multiplies a value by others, so it overflows somewhat sooner
NEGLIGIBLE = 1e-30
# The size of operand beyond which each of these has a negligible slope, where its value is finite.
LEVELS_OFF_BEYOND = {"sigmoid": 70.0, "tanh": 35.0, "expm1": 70.0, "erf": 9.0, "erfc": 9.0, "atan": 1e15}

PRODUCTS = names("mul multiply __mul__ __rmul__")
QUOTIENTS = names("div divide true_divide __truediv__ __rtruediv__ __rdiv__")
POWERS = names("pow __pow__ __rpow__ float_power")
_GROWING = POWERS | names("exp exp2 expm1 cosh sinh")
_VANISHING = POWERS | QUOTIENTS | names("exp exp2 reciprocal rsqrt")
_SUMS = names("add sub subtract rsub __add__ __radd__ __sub__ __rsub__")
_REFLECTED = names("__rtruediv__ __rdiv__ __rpow__")


class _Marks(NamedTuple):
    tensor: Tensor  # kept, so that no other gets its `id`
    is_constant: Tensor
    is_far: Tensor  # made from something that has overflowed, or nearly


class ConstantEntries:
    """Follows the pointwise operations of one run."""

    def __init__(self) -> None:
        self._marks: dict[int, _Marks] = {}
        self._has_overflowed = False

    def held(self, name: str, args: Sequence[Any], result: Tensor) -> Tensor:
        """The call's result, with its constant entries out of the graph. Without any it is `result` itself."""
        values = result.detach()
        numbers = [arg for arg in args if isinstance(arg, Tensor | int | float)]
        operands = [self._marks_of(arg, values) for arg in (numbers[::-1] if name in _REFLECTED else numbers)]
        is_far = _any([each.is_far for each in operands], values)
        is_constant = _fixed_by_data(name, operands, values) | is_far & _is_flat(name, operands, values)
        if name in _GROWING:
            has_overflowed = (values.abs() > NEAR_OVERFLOW) & (operands[0].tensor != 0)  # 0 ** -p is a pole
            self._has_overflowed |= bool(has_overflowed.any())
            is_far = is_far | has_overflowed
        if is_constant.any():
            result = torch.where(is_constant, values, result)
        self._marks[id(result)] = _Marks(result, is_constant, is_far & ~is_constant)
        return result

    def _marks_of(self, operand: Tensor | float, like: Tensor) -> _Marks:
        if not isinstance(operand, Tensor):
            operand = like.new_tensor(operand)
        if (known := self._marks.get(id(operand))) is not None:
            return known
        # A view or a sum leaves no marks, so there the size has to tell.
        is_far = (operand.double().abs() > NEAR_OVERFLOW) & self._has_overflowed
        return _Marks(operand, torch.full_like(is_far, not operand.requires_grad), is_far)

    def forget(self, tensor: Tensor) -> None:
        """It has been written to, and so may any view of it."""
        self._marks = {key: marks for key, marks in self._marks.items() if not is_alias(marks.tensor, tensor)}


def _any(masks: Sequence[Tensor], like: Tensor) -> Tensor:
    found = torch.zeros_like(like, dtype=torch.bool)
    for mask in masks:
        found = found | mask
    return found


def _fixed_by_data(name: str, operands: Sequence[_Marks], values: Tensor) -> Tensor:
    """Where all operands are constant, or a constant zero or infinity decides the result alone."""
    found = ~_any([~each.is_constant for each in operands], values)
    if name in _SUMS:
        return found | _any([each.is_constant & each.tensor.isinf() for each in operands], values)
    deciding = operands[:1] if name in POWERS else operands if name in PRODUCTS or name in QUOTIENTS else []
    is_decided = _any([each.is_constant & _is_extreme(each.tensor) for each in deciding], values)
    return found | is_decided & _is_extreme(values)


def _is_extreme(values: Tensor) -> Tensor:
    return (values == 0) | values.isinf()


def _is_flat(name: str, operands: Sequence[_Marks], values: Tensor) -> Tensor:
    name = name.replace("arctan", "atan")
    if name in LEVELS_OFF_BEYOND:
        return (operands[0].tensor.abs() > LEVELS_OFF_BEYOND[name]) & (values.abs() < 3)
    is_flat = (values.abs() < NEGLIGIBLE) & (name in _VANISHING)
    return is_flat & operands[1].is_far if name in QUOTIENTS else is_flat
