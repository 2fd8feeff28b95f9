"""LLVM instructions for the operators that read a constant table.

All of a program's tables are in one array, at the address `base`. Each lane has its own: `count` entries from `first`.
"""

from __future__ import annotations

import math

from nlpbridge.compiler.codegen.emitter import Emitter, fixed_pointer


def look_up(code: Emitter, base: int, index: str, first: str, count: str) -> str:
    """A lane whose index is outside its table loads nothing, and gets NaN."""
    inside = code.emit(f"and {code.mask} {code.compare('oge', index, 0.0)}, {code.compare('olt', index, count)}")
    position = code.select(inside, code.add(first, index), 0.0)
    positions = code.emit(f"fptosi {code.vector} {position} to <{code.width} x i32>")
    return code.gather_at(fixed_pointer(base), positions, inside, code.number(math.nan))


def searchsorted(code: Emitter, base: int, x: str, first: str, count: str) -> str:
    """PyTorch's bisection, until no lane has entries left."""
    name = f"@searchsorted.{code.width}.{base}"
    if name not in code.support:
        body, vector, bits = Emitter(code.width, code.support), code.vector, f"i{code.width}"
        half = body.intrinsic("floor", body.mul("%left", 0.5))
        entry = look_up(body, base, half, body.add("%first", "%below"), "%left")
        is_below = body.emit(f"and {code.mask} {body.compare('ult', entry, '%x')}, {body.compare('ogt', '%left', 0.0)}")
        passed = body.select(is_below, body.add(half, 1.0), 0.0)
        below, left = body.add("%below", passed), body.select(is_below, body.sub("%left", passed), half)
        lanes = body.emit(f"bitcast {code.mask} {body.compare('ogt', left, 0.0)} to {bits}")
        code.support[name] = "\n".join(
            [
                f"define internal {vector} {name}({vector} %x, {vector} %first, {vector} %count) nounwind "
                '"min-legal-vector-width"="512" {\nentry:\nbr label %loop\nloop:',
                f"%below = phi {vector} [zeroinitializer, %entry], [{below}, %loop]",
                f"%left = phi {vector} [%count, %entry], [{left}, %loop]",
                *body.lines,
                f"%more = icmp ne {bits} {lanes}, 0\nbr i1 %more, label %loop, label %done",
                f"done:\nret {vector} {below}\n}}",
            ]
        )
    return code.call(name, x, first, count)
