"""Differential equations that several test files use. Each rate also runs on NumPy, for SciPy."""

import numpy as np
import torch


def t(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64)


def join(parts, like):
    return torch.stack(parts, -1) if isinstance(like, torch.Tensor) else np.array(parts)


def close(found, expected, tolerance):
    """Beside the largest entry."""
    found, expected = (np.asarray(each.detach() if torch.is_tensor(each) else each) for each in (found, expected))
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)


ROBERTSON = [0.04, 3e7, 1e4]


def robertson(time, y, k=ROBERTSON):
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return join([c - a, a - b - c, b], y)


def conserved_robertson(time, y, k=ROBERTSON):
    return torch.cat([robertson(time, y, k)[:2], y.sum(0, True) - 1])


def van_der_pol(time, y, mu):
    return join([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]], y)


def oregonator(time, y):
    first = 77.27 * (y[1] + y[0] * (1 - 8.375e-6 * y[0] - y[1]))
    return join([first, (y[2] - (1 + y[0]) * y[1]) / 77.27, 0.161 * (y[0] - y[2])], y)


def hires(time, y):
    binding = 280 * y[5] * y[7]
    rates = [
        -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
        1.71 * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
        -binding + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
        binding - 1.81 * y[6],
        1.81 * y[6] - binding,
    ]
    return join(rates, y)


def runge_kutta(rate, start, times, *args, inputs=None, steps=10):
    """The classical method on fixed steps, for autograd to differentiate."""
    states = [start]
    for k in range(len(times) - 1):
        y, h, held = states[-1], (times[k + 1] - times[k]) / steps, [] if inputs is None else [inputs[k]]
        for step in range(steps):
            now = times[k] + step * h
            a = rate(now, y, *held, *args)
            b = rate(now + h / 2, y + h / 2 * a, *held, *args)
            c = rate(now + h / 2, y + h / 2 * b, *held, *args)
            y = y + h / 6 * (a + 2 * b + 2 * c + rate(now + h, y + h * c, *held, *args))
        states.append(y)
    return torch.stack(states)
