"""Runge-Kutta coefficients: Radau IIA of any degree, and Dormand and Prince's pair of orders 5 and 4."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Legendre

from nlpbridge.jit.subset import Floats

# Of order 9. At the default tolerance, it needs under half as many evaluations as the customary degree of 3.
RADAU_DEGREE = 5


class Tableau(NamedTuple):
    """A method on a step of length h from y, whose stages Y lie at the fractions `nodes`. The last is the result.

    With f for the rates at the stages, an explicit method has `Y = y + h matrix f`, and its error is `h error · f`.
    An implicit one has `matrix (Y - y) = h f`, and `error · (Y - y)` is h times its slope at the step's start.
    """

    stages: int
    is_implicit: int
    error_order: float  # the error estimate shrinks with this power of h
    nodes: Floats
    matrix: Floats  # by rows
    error: Floats


def radau_nodes(degree: int) -> Floats:
    """The collocation points in (0, 1]."""
    polynomial = Legendre.basis(degree, [0, 1]) - Legendre.basis(degree - 1, [0, 1])
    nodes = np.sort(polynomial.roots().real)
    nodes -= polynomial(nodes) / polynomial.deriv()(nodes)  # the eigenvalue solver leaves a few digits to gain
    nodes[-1] = 1.0
    return nodes


@cache
def radau(degree: int = RADAU_DEGREE) -> Tableau:
    """Collocation at Radau's points, of order 2 degree - 1."""
    points = np.append(0.0, radau_nodes(degree))
    gaps = points[:, None] - points + np.eye(degree + 1)
    products = gaps.prod(1)
    slopes = products[:, None] / products / gaps  # at each point, of each of Lagrange's polynomials
    np.fill_diagonal(slopes, 0.0)
    np.fill_diagonal(slopes, -slopes.sum(1))
    return Tableau(degree, 1, degree + 1.0, points[1:], slopes[1:, 1:].ravel(), slopes[0, 1:])


@cache
def dopri5() -> Tableau:
    rows = [
        [],
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    ]
    fourth_order = np.array([5179 / 57600, 0, 7571 / 16695, 393 / 640, -92097 / 339200, 187 / 2100, 1 / 40])
    matrix = np.array([row + [0.0] * (7 - len(row)) for row in rows])
    return Tableau(
        7, 0, 5.0, np.array([0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1]), matrix.ravel(), matrix[-1] - fourth_order
    )


METHODS = {"radau": radau, "dopri5": dopri5}
