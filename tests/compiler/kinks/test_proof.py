"""Which kinks are lifted; and for random programs, that lifting is exact."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linprog

import nlpbridge as nb
from nlpbridge.compiler.kinks import proof

N = 4
RANDOM = np.random.default_rng(0)
A, B = torch.tensor(RANDOM.normal(size=(6, N))), torch.tensor(RANDOM.normal(size=6))
GRID = np.linspace(-2, 2, 5)
BOWL, WAVE = (nb.Interpolant([GRID], values, "linear") for values in (GRID**2, np.sin(2 * GRID)))


def lifting_of(problem):
    instance = problem._instance
    capture = instance.model.capture
    return instance.definition.lift(capture, instance.definition.bounds(capture), instance.read_params())


def assert_exact(problem, lifting, random, points=5):
    """With each kink at its value, the functions are as written. With some above, no point is better than it is."""
    evaluator, (n, m), bounds = lifting.evaluator, (problem.n, problem.m), problem._instance.task().bounds
    for _ in range(points):
        x = bounds.clip(2 * random.normal(size=n))
        point, true = lifting.point(x), np.append(problem.objective(x), problem.constraints(x))
        is_limited = np.append(True, np.isfinite(bounds.cl) | np.isfinite(bounds.cu))
        found = np.append(evaluator.objective(point), evaluator.constraints(point)[:m])
        np.testing.assert_allclose(found[is_limited], true[is_limited], rtol=1e-11, atol=1e-11)
        point[n:] += random.exponential(size=point.size - n) * (random.random(point.size - n) < 0.5)
        for _ in range(lifting.depth):
            np.maximum.at(
                point[n:], owners := lifting.layout.owners, evaluator.constraints(point)[m:] + point[n + owners]
            )
        rises = np.append(evaluator.objective(point), evaluator.constraints(point)[:m]) - true
        noise = 1e-11 * (1 + np.abs(true))
        assert not np.any((rises < -noise) & np.append(True, np.isfinite(bounds.cu)))
        assert not np.any((rises > noise) & np.append(False, bounds.cl > 0))


def by_hand(x):
    grid = torch.tensor(GRID)
    cell = torch.searchsorted(grid, x).clamp(1, 4)
    return torch.lerp(grid[cell - 1] ** 2, grid[cell] ** 2, (x - grid[cell - 1]) / (grid[cell] - grid[cell - 1]))


# Each with the numbers of new variables and rows.
LIFTED = {
    "l1_loss": (lambda x: F.l1_loss(A @ x, B), 6, 12),
    "infinity norm": (lambda x: torch.linalg.norm(A @ x - B, torch.inf), 1, 12),
    "max with dim": (lambda x: (A @ x).view(2, 3).max(1).values.sum() - x.min(), 3, 10),
    "clamp": (lambda x: x.clamp(min=1).sum() - x.clamp(max=2).sum() + (2 * x).clamp(0, torch.inf).sum(), 12, 12),
    "leaky_relu": (lambda x: F.leaky_relu(x).sum() - F.leaky_relu(A @ x, 2.0).sum(), 10, 20),
    "pinball": (lambda x: torch.where(A @ x >= B, 0.3 * (A @ x - B), -0.7 * (A @ x - B)).sum(), 6, 12),
    "nested": (lambda x: F.relu((A @ x).abs() - 0.3).cumsum(0).sum(), 12, 18),
    "masked": (lambda x: (A @ x).masked_fill(B > 0, -torch.inf).max(), 1, int((B <= 0).sum())),
    "some entries": (lambda x: torch.tensor([1.0, -1, 0, 2]).double() @ x.abs(), 2, 4),
    "positive matrix": (lambda x: (A.abs() @ x.abs()).sum(), 4, 8),
    "rising functions": (lambda x: x.abs().sum().square() + x.abs().logsumexp(0) + x.abs().log1p().sum(), 4, 8),
    "positive factor": (lambda x: (x[1:].abs() * x[0].exp()).sum(), 3, 6),
    "with its square": (lambda x: x.relu().sum() + x.relu().square().sum(), 4, 4),
    "table": (lambda x: BOWL(x).sum(), 4, 16),
    "table by hand": (lambda x: by_hand(x).sum(), 4, 16),
}
STAYING = {
    "concave": (lambda x: -x.abs().sum(), "bends the other way"),
    "both ways": (lambda x: x.abs().sum().exp() - 2 * x.abs().sum(), "gains from it in one place"),
    "under a sine": (lambda x: x.abs().sin().sum(), "through sin"),
    "square of either sign": (lambda x: (x.abs() - 1).square().sum(), "through square"),
    "square of a least": (lambda x: -x.exp().min().square(), "through square"),
    "factor of either sign": (lambda x: (x * x.abs()).sum(), "through mul"),
    "capped": (lambda x: x.abs().clamp(max=1).sum(), "through clamp"),
    "network": (lambda x: (A.T @ (A @ x).relu()).sum(), "through matmul"),
    "cancelling": (lambda x: (x.relu() + (-x.abs()).exp().log1p()).sum(), "at the same place"),
    "cone": (lambda x: x.norm(), "not the largest or the least"),
    "wavy table": (lambda x: WAVE(x).sum(), "not the largest or the least"),
    "jump": (lambda x: torch.where(x > 1, x, 0.0).sum(), "not the largest or the least"),
    "squared hinge": (lambda x: x.relu().square().sum(), "relu"),
    "safeguard": (lambda x: x.square().clamp(min=1e-30).sqrt().sum(), "through sqrt"),
}


@pytest.mark.parametrize("name", LIFTED)
def test_a_spelling_is_lifted(name):
    objective, variables, rows = LIFTED[name]
    problem = nb.Problem(objective, np.ones(N))
    lifting = lifting_of(problem)
    assert (lifting.layout.floors.size, lifting.layout.owners.size) == (variables, rows)
    assert lifting.is_rough == (name == "some entries")
    assert_exact(problem, lifting, np.random.default_rng(0))


@pytest.mark.parametrize("name", STAYING)
def test_a_kink_that_is_not_proven_stays_and_check_says_why(name):
    objective, reason = STAYING[name]
    problem = nb.Problem(objective, np.linspace(0.3, 1.4, N))
    assert lifting_of(problem) is None
    (finding,) = [each for each in problem.check().findings if each.kind == "non-smooth"]
    assert reason in finding.message


@pytest.mark.parametrize(
    ("limits", "is_lifted"),
    [({"upper": 1}, True), ({"lower": 0, "upper": 1}, True), ({"lower": 0.1, "upper": 1}, False)]
    + [({"lower": 1}, False), ({"equals": 1}, False)],
)
def test_a_row_allows_it_only_on_one_side(limits, is_lifted):
    problem = nb.Problem(torch.sum, np.ones(N), constraints=nb.Constraint(lambda x: x.abs().sum(), **limits))
    assert (lifting_of(problem) is not None) == is_lifted


def test_pieces_that_would_be_too_dense_stay(monkeypatch):
    monkeypatch.setattr(proof, "MOST_ENTRIES", 50)
    report = nb.Problem(lambda x: (A @ x).abs().sum() + x.relu().sum(), np.ones(N)).check()
    assert "too large and dense" in report.findings[0].message and report.lifted[0].startswith("relu")


def test_a_smooth_problem_has_nothing_to_prove():
    problem = nb.Problem(lambda x: torch.where(B[:N] > 0, x.sqrt(), x).logsumexp(0), np.ones(N))
    assert problem._instance.model.capture.survey is None


class Program:
    """A random piecewise-linear function of x, built beside the linear program for its epigraph.

    An expression is a function, with a row for each of its entries over the constant 1, x, and the program's own
    variables. It is convex; a concave one is the negative of such. `flaws` is the chance of a wrong sign.
    """

    WIDTH = 400

    def __init__(self, random, flaws=0.0):
        self.random, self.flaws, self.rows, self.used = random, flaws, [], 1 + N

    def affine(self):
        rows = np.zeros((3, self.WIDTH))
        rows[:, : 1 + N] = self.random.normal(size=(3, 1 + N))
        own = torch.tensor(rows[:, : 1 + N])
        return lambda x: own[:, 1:] @ x + own[:, 0], rows

    def above(self, *pieces):
        rows = np.eye(self.WIDTH)[self.used : self.used + 3]
        self.used += 3
        self.rows += [piece - rows for piece in pieces]
        return rows

    def convex(self, depth):
        choice = self.random.integers(8) if depth else 8 + self.random.integers(2)
        f, a = self.convex(depth - 1) if choice < 8 else self.affine()
        if choice == 0:
            return lambda x: F.relu(f(x) - 1), self.above(a - np.eye(self.WIDTH)[0], 0 * a)
        if choice == 1:
            return lambda x: F.leaky_relu(f(x), 0.2), self.above(a, 0.2 * a)
        if choice == 2:
            return lambda x: -(-f(x)).amin(0, keepdim=True).expand(3), self.above(*a)
        if choice == 3:
            weights = self.random.random((3, 3)) * np.where(self.random.random((3, 3)) < self.flaws, -1, 1)
            return lambda x: (torch.tensor(weights) * f(x)).sum(1), weights @ a
        if choice == 4:
            picked = self.random.integers(3, size=3)
            return lambda x: f(x)[picked].cumsum(0), a[picked].cumsum(0)
        if choice == 8:
            return lambda x: f(x).abs(), self.above(a, -a)
        if choice == 9:
            return lambda x: -(-f(x)).clamp(max=0), self.above(a, 0 * a)
        (g, b), sign = self.convex(depth - 1), -1 if self.random.random() < self.flaws else 1
        if choice == 5:
            return lambda x: f(x) + sign * g(x), a + sign * b
        return lambda x: torch.maximum(f(x), sign * g(x)), self.above(a, sign * b)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_convex_problem_agrees_with_linprog(seed):
    program = Program(np.random.default_rng(seed))
    (f, cost), (g, rows), sign = program.convex(3), program.convex(2), (-1) ** seed
    limits = g(torch.zeros(N, dtype=torch.float64)).numpy() + 0.3
    constraint = nb.Constraint(lambda x: sign * g(x), **{"upper" if sign > 0 else "lower": sign * limits})
    problem = nb.Problem(
        lambda x: sign * f(x).sum(), np.ones(N), lower=-3, upper=3, constraints=constraint, maximize=sign < 0
    )
    matrix, own = np.vstack([rows, *program.rows]), slice(1, program.used)
    right = np.append(limits, np.zeros(len(matrix) - 3)) - matrix[:, 0]
    bounds = [(-3, 3)] * N + [(None, None)] * (program.used - 1 - N)
    best = linprog(cost.sum(0)[own], matrix[:, own], right, bounds=bounds).fun + cost[:, 0].sum()
    result = problem.solve()
    assert result.success and result.nit < 60 and not lifting_of(problem).is_rough
    assert sign * result.fun == pytest.approx(best, abs=1e-7) and result.violation < 1e-8


@pytest.mark.parametrize("seed", range(25))
def test_no_kink_of_a_random_nonconvex_problem_is_lifted_wrongly(seed):
    random = np.random.default_rng(seed)
    f, _ = Program(random, flaws=0.3).convex(3)
    problem = nb.Problem(lambda x: f(x).sum(), np.ones(N))
    lifting = lifting_of(problem)
    if lifting is not None:
        assert_exact(problem, lifting, random, points=20)
    ends = 3 * random.normal(size=(200, 2, N))
    is_convex = all(
        2 * problem.objective((a + b) / 2) <= problem.objective(a) + problem.objective(b) + 1e-9 for a, b in ends
    )
    assert is_convex or lifting is None or lifting.is_rough
