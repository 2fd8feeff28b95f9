"""The operations' cases with every tensor on a GPU, and the operations that PyTorch runs differently there."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import nlpbridge as nb
from nlpbridge.pytorch.torch_internals import GRID_SAMPLE_HAS_HESSIAN
from tests.compiler.capture import test_linear_algebra, test_lookups, test_operations
from tests.compiler.capture.checks import ELSEWHERE, START, seeded
from tests.compiler.checks import assert_close, random, taking, tensor
from tests.pytorch import test_corners

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:index_reduce")]


class Moving(TorchFunctionMode):
    """Moves the tensors of a case that was written for the CPU. Those that nlpbridge makes stay where it put them."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def moved(self, value):
        if type(value) in (list, tuple):
            return type(value)(map(self.moved, value))
        with torch._C.DisableTorchFunction():  # only to be quick
            must_move = isinstance(value, torch.Tensor) and value.is_cpu
        return value.to(self.device) if must_move else value

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.moved(func(*self.moved(args), **{key: self.moved(value) for key, value in (kwargs or {}).items()}))


def moved(rows):
    def on_the_device(x):
        with Moving(x.device):
            return rows(x)

    return on_the_device


def constrained(rows, x0, engine="compiled"):
    return nb.Problem(None, x0, constraints=nb.Constraint(rows, upper=np.inf), engine=engine)


def callbacks_at(problem, x):
    weights = np.random.default_rng(0).normal(size=problem.m)
    return problem.constraints(x), problem.jacobian_matrix(x).toarray(), problem.hessian_matrix(x, weights).toarray()


def assert_as_on_the_cpu(rows, device, x0=START, x=ELSEWHERE, on_device=None, eager=True):
    """The cases' own tests compare the CPU with autograd or finite differences. Gives the compiled problem."""
    with taking("device"):  # which saves generating code
        expected = callbacks_at(constrained(rows, x0), x)
    for engine in ("eager", "compiled") if eager else ("compiled",):
        problem = constrained(on_device or moved(rows), tensor(x0).to(device), engine)
        for ours, theirs in zip(callbacks_at(problem, x), expected, strict=True):
            assert np.isfinite(ours).all(), engine
            assert_close(ours, theirs)
    return problem


# The eager engine is slow here, and mostly plain PyTorch. These reach its rewrites and its handling of autograd.
ALSO_EAGER = {"filled_in", "complex_power", "distances", "lower factor", "norms", "attention", "own gradient", "vmap"}


# The fake GPU has no sparse tensors, and a checkpoint runs again where `Moving` does not reach.
@pytest.mark.parametrize("name", [name for name in test_operations.CASES if name not in ("sparse", "checkpoint")])
def test_ways_of_writing_pytorch(name, device):
    assert_as_on_the_cpu(test_operations.CASES[name], device, eager=name in ALSO_EAGER)


def test_a_checkpoint(device):
    def rows(x):
        return checkpoint(lambda x: x.sin() * x.sum(), x, use_reentrant=False)

    assert_as_on_the_cpu(rows, device, on_device=rows)


@pytest.mark.parametrize("name", test_lookups.CASES)
def test_lookups_by_a_varying_index(name, device):
    assert_as_on_the_cpu(test_lookups.joined(name), device, eager=name.endswith("table"))


@pytest.mark.parametrize(("name", "size"), [*((name, 3) for name in test_linear_algebra.CASES), ("solve", 6)])
def test_solves_and_factors(name, size, device):
    assert_as_on_the_cpu(
        lambda x: test_linear_algebra.CASES[name](x, size), device, START[:2], ELSEWHERE[:2], eager=False
    )


@pytest.mark.parametrize("name", ["solve", "logdet"])
def test_a_sparse_system_on_the_cpu_in_a_function_that_also_uses_the_device(name, device):
    def rows(x):
        return test_linear_algebra.BANDED[name](x.cpu(), 150).to(x.device)

    assert_as_on_the_cpu(rows, device, START[:2], ELSEWHERE[:2], on_device=rows, eager=False)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_keeps_the_samples_of_a_batch_apart(kind, bias, device):
    layer = seeded(lambda: kind(1, 2, bias=bias, batch_first=True).double())
    problem = assert_as_on_the_cpu(lambda x: layer(x.view(3, 2, 1))[0], device)
    rows, cols = problem.jacobianstructure()
    assert (rows // 4 == cols // 2).all()


def test_sampling_an_image_keeps_the_points_apart(device):
    image = random(1, 1, 4, 4)
    problem = assert_as_on_the_cpu(
        lambda x: F.grid_sample(image, x.view(1, 1, 3, 2) / 2, align_corners=True),
        device,
        eager=GRID_SAMPLE_HAS_HESSIAN,
    )
    rows, cols = problem.jacobianstructure()
    assert (rows == cols // 2).all()


LABEL, PHASES = torch.tensor(2), torch.complex(random(3), random(3, seed=1))


@pytest.mark.parametrize(
    "rows",
    [
        lambda x: F.cross_entropy(x, LABEL),
        lambda x: (torch.complex(x[:3], x[3:]) / PHASES.real).imag + (torch.complex(x[:3], x[3:]) / PHASES).real,
        lambda x: (1 / PHASES * x[0].expand(3) + PHASES.real / torch.complex(x[0], x[1])).abs(),
    ],
    ids=["unbatched cross entropy", "complex over constant", "constant over complex"],
)
def test_constants_fold_on_one_device(rows, device):
    assert_as_on_the_cpu(rows, device)


@pytest.mark.parametrize(
    "rows",
    [
        lambda x: torch.tensor([[1.0, 0.0], [x[0], x[1] ** 2]], dtype=x.dtype, device=x.device),
        lambda x: torch.tensor([x[0], x[1] ** 2], dtype=x.dtype) * TABLE[:2],
        lambda x: x.new_tensor([[[1, 2]], [[3.0, x[0] ** 2]]]),
        lambda x: torch.tensor([tensor(2.0), x[0] ** 2], dtype=x.dtype, device=x.device),
    ],
)
def test_a_tensor_made_from_numbers_and_variables(rows, device):
    assert_as_on_the_cpu(rows, device, on_device=rows)


TABLE = random(4)
INDEXED = {
    "index": lambda x, k: TABLE[k] * x,
    "gather": lambda x, k: x.gather(0, k),
    "large table": lambda x, k: x.repeat(500)[(500 * k).repeat(21)],
    "embedding": lambda x, k: F.embedding(k, TABLE[:, None]) * x,
    "assignment": lambda x, k: x.index_put((k,), x**2),
    "scatter": lambda x, k: x.scatter_add(0, k, x**2),
    "labels": lambda x, k: F.nll_loss(x.outer(x), k),
}


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_never_reaches_the_device(name, engine, device):
    """It gives NaN or an error, as on the CPU. The fixture fails the test if the fake GPU asserts."""

    def rows(x):
        return INDEXED[name](x, x.long())

    def outcome(problem, x):
        try:
            return np.isnan(problem.constraints(x))
        except (IndexError, RuntimeError):
            return None

    start = [0.5, 1.5]
    ours, theirs = constrained(moved(rows), tensor(start).to(device), engine), constrained(rows, start, engine)
    for x in ([math.nan, 0.5], [0.5, 7.5]):
        np.testing.assert_array_equal(outcome(ours, x), outcome(theirs, x))
    assert_close(ours.constraints(start), theirs.constraints(start))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("group", test_corners.GROUPS)
def test_corners_of_operations(group, device):
    x, cases = test_corners.GROUPS[group]

    def rows(x):
        return torch.cat([case(x).reshape(-1) for case in cases])

    is_corrected = group in ("smooth at zero", "singular", "repeated indices that vary", "unused branches")
    assert_as_on_the_cpu(rows, device, (tensor(x) + random(4) / 50).tolist(), x, eager=is_corrected)


def test_long_and_short_inputs_arrive_in_their_order(device):
    start = {
        "a": torch.ones(3, device=device),
        "b": torch.ones(60_000, device=device),
        "c": torch.ones(2, device=device),
    }
    problem = nb.Problem(lambda v: v["a"].sin().sum() * v["c"].prod() + v["b"].square().mean(), start)
    x = random(problem.n).numpy()
    assert_close(problem.objective(x), np.sin(x[:3]).sum() * x[-2:].prod() + np.square(x[3:-2]).mean())
