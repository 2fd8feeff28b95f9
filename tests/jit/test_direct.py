"""A direct call gives what Python gives, whatever form its arguments have."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from nlpbridge.jit.direct import direct
from nlpbridge.jit.subset import Flags, Floats, Ints


class Selection(NamedTuple):
    count: int
    positions: Ints


class Source(NamedTuple):
    selection: Selection
    values: Floats


def divide(source: Source, divisor: float, out: Floats, is_large: Flags) -> int:
    large = 0
    for k in range(source.selection.count):
        out[k] = source.values[source.selection.positions[k]] / divisor
        is_large[k] = out[k] > 1.0
        large += is_large[k]
    return large


VALUES, POSITIONS = np.array([1.0, -3.0, 5.0, 7.0]), np.array([3, 0, 1], np.int32)
UNALIGNED = np.frombuffer(b"x" + VALUES.tobytes(), offset=1)


@pytest.mark.parametrize(
    "values",
    [VALUES, np.repeat(VALUES, 2)[::2], VALUES.astype(">f8"), pickle.loads(pickle.dumps(VALUES)), UNALIGNED],
)
@pytest.mark.parametrize(
    ("count", "positions", "divisor"),
    [(3, POSITIONS, 2.0), (np.int64(3), POSITIONS.astype(int), 2), (True, POSITIONS, np.float64(0.0))],
)
def test_arguments_of_any_form(values, count, positions, divisor):
    out, is_large = np.zeros(3), np.zeros(3, bool)
    large = direct(divide)(Source(Selection(count, positions), values), divisor, out, is_large)
    with np.errstate(divide="ignore"):
        expected = VALUES[POSITIONS[:count]] / divisor
    assert out[:count].tolist() == expected.tolist() and is_large[:count].tolist() == (expected > 1).tolist()
    assert large == 1


def test_what_cannot_be_passed():
    source, out, is_large = Source(Selection(3, POSITIONS), VALUES), np.zeros(3), np.zeros(3, bool)
    with pytest.raises(TypeError, match="vectors"):
        direct(divide)(source, 1.0, np.zeros((3, 1)), is_large)
    with pytest.raises(ValueError, match="shorter"):
        direct(divide)(source, 1.0, out)
    assert not out.any()


def test_threads_do_not_share_their_arguments():
    call = direct(divide)

    def work(divisor):
        out, is_large = np.zeros(3), np.zeros(3, bool)
        for _ in range(5000):
            call(Source(Selection(3, POSITIONS), VALUES), divisor, out, is_large)
            assert (out == VALUES[POSITIONS] / divisor).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1.0, 2.0, 3.0, 4.0]))
