"""Python's operators for symbolic values, so that rules and derivatives read as formulas."""

from __future__ import annotations

from typing import Any, Self


class Symbolic:
    """A value whose arithmetic builds a larger symbolic value."""

    __slots__ = ()

    def build(self, operator: str, operands: tuple[Any, ...]) -> Self:
        raise NotImplementedError

    def __add__(self, other: Self | float) -> Self:
        return self.build("add", (self, other))

    def __radd__(self, other: float) -> Self:
        return self.build("add", (other, self))

    def __sub__(self, other: Self | float) -> Self:
        return self.build("sub", (self, other))

    def __rsub__(self, other: float) -> Self:
        return self.build("sub", (other, self))

    def __mul__(self, other: Self | float) -> Self:
        return self.build("mul", (self, other))

    def __rmul__(self, other: float) -> Self:
        return self.build("mul", (other, self))

    def __truediv__(self, other: Self | float) -> Self:
        return self.build("div", (self, other))

    def __rtruediv__(self, other: float) -> Self:
        return self.build("div", (other, self))

    def __neg__(self) -> Self:
        return self.build("mul", (-1.0, self))

    def __lt__(self, other: Self | float) -> Self:
        return self.build("lt", (self, other))

    def __le__(self, other: Self | float) -> Self:
        return self.build("le", (self, other))

    def __gt__(self, other: Self | float) -> Self:
        return self.build("lt", (other, self))

    def __ge__(self, other: Self | float) -> Self:
        return self.build("le", (other, self))


def call(operator: str, *operands: Any) -> Any:
    """An operator of the table, applied to operands of which at least one is symbolic."""
    for operand in operands:
        if isinstance(operand, Symbolic):
            return operand.build(operator, operands)
    raise TypeError(f"{operator} needs a symbolic operand")
