"""Routines do the same compiled as in Python."""

import importlib.util
import math
import random
import textwrap
from typing import NamedTuple

import numpy as np
import pytest

from nlpbridge.jit import routines
from nlpbridge.jit.subset import Floats, Ints
from nlpbridge.jit.translate import TranslationError, translate

LIMIT = 40


class Pair(NamedTuple):
    counts: Ints
    sizes: Floats


def steps_to_one(number: int) -> int:
    steps = 0
    while number != 1:
        number = 3 * number + 1 if number & 1 else number >> 1
        steps += 1
        if steps >= LIMIT:
            break
    return steps


def tabulate(pair: Pair, count: int) -> int:
    longest = 0
    for k in range(count - 1, -1, -1):
        if k in (3, 5) or not (k > 0 and k != 8):
            continue
        pair.counts[k] = -steps_to_one(k)
        pair.sizes[k] = abs(pair.sizes[k]) / 3.0
        longest = max(longest, -pair.counts[k])
    return longest


def test_a_routine_does_the_same_compiled_as_in_python():
    plain, compiled = (Pair(np.zeros(30, np.int32), np.linspace(-1, 1, 30)) for _ in range(2))
    assert routines.run(tabulate, compiled, 30, work=10**9) == tabulate(plain, 30) == LIMIT
    for ours, theirs in zip(compiled, plain, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def logarithms_and_powers(values: Floats, count: int) -> None:
    for k in range(count):
        values[k] = math.log(values[k]) + math.pow(values[k], 2.3)


def test_logarithms_and_powers():
    values = np.geomspace(1e-100, 1e100, 41)
    expected = np.log(values) + values**2.3
    routines.run(logarithms_and_powers, values, values.size, work=10**9)
    np.testing.assert_allclose(values, expected, rtol=1e-14)


HEADER = """
import math
from nlpbridge.jit.subset import *

def bump(ints: Longs, by: int) -> int:
    ints[7] += by & 3
    return ints[7] & 7

def halve(value: float) -> float:
    return value / 2.0

def nothing(a: int) -> None:
    pass
"""


def module_of(source, tmp_path):
    path = tmp_path / "written.py"
    path.write_text(HEADER + source)
    spec = importlib.util.spec_from_file_location("written", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class RandomRoutine:
    """Source text over ints a, b, c and floats x, y. No product meets a sum, so nothing is fused."""

    def __init__(self, seed):
        self.choice = random.Random(seed).choice

    def expand(self, forms, depth):
        text = self.choice(forms)
        for mark, part in (("#I", self.integer), ("#F", self.real), ("#T", self.truth)):
            while mark in text:
                text = text.replace(mark, part(depth - 1), 1)
        return text

    def integer(self, depth):
        forms = [
            "(#I + #I)",
            "(#I - #I)",
            "(#I * 3)",
            "(#I // (#I | 1))",
            "(#I % (#I | 1))",
            "(#I >> 1)",
            "(#I ^ ~(#I + 0))",
        ]
        forms += ["(#I or #I)", "(#I and #I or #I)", "(#I if #T else #I)", "(#T)", "min(#I, #I)", "max(#I, -#I)"]
        forms += ["abs(#I)", "ints[#I & 7]", "bump(ints, #I)"]
        return self.expand(forms if depth > 0 else ["a", "b", "c", "0", "-3", "9", "True"], depth)

    def real(self, depth):
        forms = ["(#F + #F)", "(#F - #F)", "(-#F)", "min(#F, #F)", "max(#F, #F)", "abs(#F)", "(#F or #F)", "float(#I)"]
        forms += ["floats[#I & 7]", "math.sqrt(abs(#F))", "halve(#F)", "quad_max(abs(load_quad(floats, #I & 3)))"]
        forms += ["quad_sum(larger(splat(#F), load_quad(floats, 2)) - splat(#F))"]
        return self.expand(forms if depth > 0 else ["x", "y", "0.0", "-0.0", "1.5", "math.inf"], depth)

    def truth(self, depth):
        forms = ["#I < #I", "#F >= #F", "#F != #F", "#I <= #I < #I", "#I in (0, 9, a)", "not #F", "(#T and not #I)"]
        return "(" + self.expand(forms, max(depth, 1)) + ")"

    def block(self, depth, in_loop=False):
        forms = ["a = #I % 1000", "b, c = c, #I % 1000", "x = y = #F", "y += #F", "ints[#I & 7] = #I % 1000"]
        forms += ["ints[bump(ints, #I)] ^= #I & 255", "floats[#I & 7] -= #F", "store_quad(floats, 4, splat(#F))"]
        forms += ["if #T:\n    return #I"] + ["if #T:\n    break", "if #T:\n    continue"] * in_loop
        if depth:
            forms += [
                "if #T:\n#B\nelse:\n#B",
                "for a in range(#I & 3, #I & 7):\n#L",
                "for c in range(b & 7, 0, -2):\n#L",
            ] * 2
            forms += [f"n{depth} = 0\nwhile n{depth} < 3 and #T:\n    n{depth} += 1\n#L"]
        text = "\n".join(self.expand(forms, 3) for _ in range(3))
        for mark in ("#B", "#L"):
            while mark in text:
                text = text.replace(mark, textwrap.indent(self.block(depth - 1, in_loop or mark == "#L"), "    "), 1)
        return text

    def source(self, name):
        body = f"{self.block(2)}\nints[0], ints[1], floats[0], floats[1] = a, b, x, y\nreturn c"
        head = f"def {name}(ints: Longs, floats: Floats, a: int, b: int, c: int, x: float, y: float) -> int:\n"
        return head + textwrap.indent(body, "    ") + "\n"


def test_random_routines_do_the_same_compiled_as_in_python(tmp_path):
    seeds = range(60)
    module = module_of("".join(RandomRoutine(seed).source(f"routine{seed}") for seed in seeds), tmp_path)
    for seed in seeds:
        routine, rng = getattr(module, f"routine{seed}"), np.random.default_rng(seed)
        for _ in range(5):
            reals = rng.choice([0.0, -0.0, 0.25, -2.0, 7.0, np.nan], 10, p=[0.19] * 5 + [0.05])
            plain = rng.integers(-9, 9, 8), reals[:8]
            numbers = *rng.integers(-9, 9, 3).tolist(), *reals[8:].tolist()
            compiled = [array.copy() for array in plain]
            with np.errstate(invalid="ignore"):
                expected = routine(*map(memoryview, plain), *numbers)
            assert routines.run(routine, *compiled, *numbers, work=10**9) == expected, seed
            for ours, theirs in zip(compiled, plain, strict=True):
                np.testing.assert_array_equal(ours, theirs, str(seed))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("while a:\n    a -= 1\nelse:\n    a = 5", "not in the subset"),
        ("for k in range(a):\n    pass\nelse:\n    a = 5", "not in the subset"),
        ("for k in range(a):\n    pass\na = k", "k may have no value"),
        ("if a:\n    b = 1\na = b", "b may have no value"),
        ("for k in range(0, 9, a):\n    pass", "step must be a constant"),
        ("for k in reversed(a):\n    pass", "over a range"),
        ("a = a + 0.5", "stands where"),
        ("a = a / 2", "operator is not in the subset"),
        ("a = a**2", "operator is not in the subset"),
        ("a = 0.5", "changes its type"),
        ("a = ints[-1]", "must not be negative"),
        ("ints[0] = 0.5", "stands where"),
        ("a = 2**3 if a else 0.5", "not in the subset"),
        ("a = bump(ints, by=1)", "only by position"),
        ("a = bump(ints)", "not of the types"),
        ("a = nothing(a)", "stands where"),
        ("a = max(a, 1, 2)", "call is not in the subset"),
        ("a = 18446744073709551616", "64-bit"),
        ("q = splat(1.0)\nq += q", "in place"),
        ("return", "stands where"),
    ],
)
def test_what_would_not_keep_pythons_meaning_is_refused(body, reason, tmp_path):
    source = f"def routine(ints: Longs, a: int) -> int:\n{textwrap.indent(body, '    ')}\n    return a\n"
    with pytest.raises(TranslationError, match=reason):
        translate(module_of(source, tmp_path).routine)
