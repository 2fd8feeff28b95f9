"""A note spares every rerun while nothing has changed, and misses no change. Plain PyTorch is the reference."""

import collections
import dataclasses
import enum
import functools
import math
import os
import random
import sys
import time
import types

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from torch import nn

import nlpbridge as nb
from nlpbridge.functions.user import UserFunction
from tests.api.problems import f64, squares

FAR = np.array([9.0, 7.0])
Pair = collections.namedtuple("Pair", "first second")


class Mode(enum.Enum):
    SLOW, FAST = 1.0, 2.0


@pytest.fixture
def runs(monkeypatch):
    """Gains an entry for each run of a function under the digest."""
    found, digested = [], UserFunction.digested
    monkeypatch.setattr(UserFunction, "digested", lambda *arguments: found.append(1) or digested(*arguments))
    return found


def module_of(source, **attributes):
    module = types.ModuleType("settings_of_a_test")
    vars(module).update(attributes)
    exec(source, vars(module))
    return module


def world(monkeypatch):
    """A function that reaches state in many ways, and a change for each way. All act only far from the start."""

    class Base:
        inherited = 1.0

        def method(self):
            return 1.0

    class Plant(Base):
        def __init__(self):
            self.own, self._hidden = 1.0, 1.0

        @property
        def shown(self):
            return self._hidden

        def __getitem__(self, key):
            return self.own * key

    class Slotted:
        __slots__ = ("slot",)

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        field: list

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.gain = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double(), 1.0

        def forward(self, x):
            return self.gain * self.layers(x / 9)

    def with_defaults(positional=1.0, *, keyword=1.0):
        return positional * keyword * with_defaults.attribute

    def rebind(value):
        nonlocal cell
        cell = value

    library = module_of("gain = 1.0\nother = 1.0\ndef read(): return other + abs(-1)")
    imported, passed = module_of("level = 1.0"), [module_of("height = 1.0")]
    monkeypatch.setitem(sys.modules, "settings_of_a_test", imported)
    cell, plant, slotted, frozen, network = 1.0, Plant(), Slotted(), Frozen([1.0]), Network()
    with_defaults.attribute = slotted.slot = 1.0
    memory, large, strided = np.ones(4), torch.ones(2000, dtype=torch.float64), np.ones((3, 4))[::2, 1:]
    shared, tensor, square = torch.from_numpy(memory)[1::2], f64([1, 2]), f64([[1, 2], [3, 4]])
    nested = {"list": [1.0, {"tuple": (2.0, [3.0])}], "set": {1.0}, "queue": collections.deque([1.0], 2)}
    ordered, pair = collections.OrderedDict(a=1.0, b=2.0), Pair([1.0], 2.0)
    space, bound = types.SimpleNamespace(mode=Mode.SLOW, call=torch.sin), functools.partial(with_defaults, keyword=2.0)
    matrix, lookup = scipy.sparse.csr_array(np.eye(2)), {"key": 1.0}
    get = lookup.get

    def cost(x):
        import settings_of_a_test

        far = (x - 5).relu()
        numbers = [cell, plant.own, plant.inherited, plant.shown, plant.method(), plant[2], slotted.slot]
        numbers += [frozen.field[0], with_defaults(), bound(), library.gain, library.read(), settings_of_a_test.level]
        numbers += [passed[0].height, nested["list"][0], sum(nested["list"][1]["tuple"][1]), sum(nested["set"])]
        numbers += [nested["queue"][0], next(iter(ordered.values())), pair.first[0], space.mode.value, get("key", 0.5)]
        numbers += [float(strided.sum()), large.sum()]
        vector = shared + tensor + square[0] + network(x) + space.call(x) + matrix @ x
        return squares(x) + (far * vector).sum() + sum(math.sqrt(k + 1) * far[0] * n for k, n in enumerate(numbers))

    changes = [
        rebind,
        lambda v: setattr(plant, "own", v),
        lambda v: setattr(plant, "_hidden", v),
        lambda v: setattr(plant, "inherited", v),
        lambda v: vars(plant).pop("inherited", None),
        lambda v: setattr(Base, "inherited", v),
        lambda v: setattr(Plant, "method", lambda self: v),
        lambda v: setattr(Plant, "__getitem__", lambda self, key: v),
        lambda v: setattr(plant, "__class__", type("Other", (Plant,), {"shown": v})),
        lambda v: setattr(slotted, "slot", v),
        lambda v: frozen.field.insert(0, v),
        lambda v: setattr(with_defaults, "__defaults__", (v,)),
        lambda v: with_defaults.__kwdefaults__.update(keyword=v),
        lambda v: setattr(with_defaults, "attribute", v),
        lambda v: bound.keywords.update(keyword=v),
        lambda v: setattr(library, "gain", v),
        lambda v: setattr(library, "other", v),
        lambda v: setattr(library, "abs", lambda _: v),
        lambda v: setattr(library.read, "__code__", module_of(f"def read(): return other * {v}").read.__code__),
        lambda v: setattr(sys.modules["settings_of_a_test"], "level", v),
        lambda v: sys.modules.update(settings_of_a_test=module_of("", level=v)),
        lambda v: setattr(passed[0], "height", v),
        lambda v: nested["list"].__setitem__(0, v),
        lambda v: nested["list"][1]["tuple"][1].append(v),
        lambda v: nested["set"].add(v),
        lambda v: nested["queue"].appendleft(v),
        lambda v: ordered.move_to_end(next(iter(ordered))),
        lambda v: pair.first.__setitem__(0, v),
        lambda v: setattr(space, "mode", Mode.FAST if space.mode is Mode.SLOW else Mode.SLOW),
        lambda v: setattr(space, "call", torch.cos if space.call is torch.sin else torch.sin),
        lambda v: lookup.pop("key") if lookup else lookup.update(key=v),
        lambda v: memory[2:].fill(v),
        lambda v: strided.base.__setitem__((2, 3), v),
        lambda v: large.numpy().__setitem__(-1, v),
        lambda v: tensor.data.mul_(v),
        lambda v: setattr(tensor, "data", f64([v, 1])),
        lambda v: square.t_(),
        lambda v: matrix.data.fill(v),
        lambda v: network.layers[0].weight.data.add_(v / 9),
        lambda v: network.layers.__setitem__(1, nn.LeakyReLU(v) if v < 2 else nn.Softplus(v)),
        lambda v: network.layers[0].register_forward_hook(lambda layer, inputs, output: output * v / 2),
        lambda v: setattr(network, "gain", v),
    ]

    def expected():
        nonlocal matrix
        sparse, matrix = matrix, torch.from_numpy(matrix.toarray())
        value, matrix = cost(f64(FAR)).item(), sparse
        return value

    return cost, changes, expected


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_are_all_noticed_and_nothing_else_reruns(seed, monkeypatch, runs):
    generator = random.Random(seed)
    cost, changes, expected = world(monkeypatch)
    problem = nb.Problem(cost, [0.0, 0.0])
    generator.shuffle(changes)
    while changes:
        for _ in range(generator.choice([1, 1, 2]) if seed and len(changes) > 1 else 1):
            changes.pop()(generator.uniform(1.1, 3))
        if generator.random() < 0.5:
            problem.refresh()
        assert problem.objective(FAR) == pytest.approx(expected(), rel=1e-12)
        runs.clear()
        problem.refresh()
        assert problem._model.capture.is_current() and not runs, problem._model.capture.watch.obstacle


def test_solves_with_other_params_and_a_callback_run_nothing(runs):
    weights = f64([1, 2])
    problem = nb.Problem(lambda x, p: squares(weights * (x - p["goal"])), [0.0, 0.0], params={"goal": [1.0, 1.0]})
    problem.solve("BFGS")
    runs.clear()
    result = problem.solve("BFGS", params={"goal": [3.0, 4.0]}, callback=lambda state: None)
    assert_allclose(result.x, [3, 4], atol=1e-6)
    assert not runs and "run again" not in str(result.explain())


def test_a_module_among_the_params_may_be_trained_but_not_altered(runs):
    network = nn.Sequential(nn.Linear(1, 1), nn.LeakyReLU(0.5)).double()
    problem = nb.Problem(lambda x, p: p["net"](x).sum(), [0.0], params={"net": network})
    runs.clear()
    network[0].weight.data.fill_(2.0)
    network[0].bias.data.fill_(0.0)
    assert problem.objective([-1.0]) == -1 and not runs
    network[1].negative_slope = 0.25
    assert problem.objective([-1.0]) == -0.5


def test_weights_that_are_params_and_constants_too_are_watched():
    layer = nn.Linear(1, 1, bias=False).double()
    problem = nb.Problem(lambda x, p: (p["net"](x) * layer.weight).sum(), [0.0], params={"net": layer})
    layer.weight.data.fill_(3.0)
    assert problem.objective([1.0]) == 9


def test_an_equal_value_costs_one_rerun_and_no_capture(runs):
    state = {"goal": f64([1.0])}
    problem = nb.Problem(lambda x: squares(x - state["goal"]), [0.0])
    capture, state["goal"] = problem._model.capture, f64([1.0])
    runs.clear()
    problem.refresh()
    problem.refresh()
    assert problem._model.capture is capture and len(runs) == 1


def seeded():
    return torch.rand((), generator=torch.Generator().manual_seed(0))


def counted(calls=[]):  # noqa: B006
    return calls.append(1) or 1.0


OBSTACLES = {
    "time.time": lambda: float(time.time() > 0),
    "numpy.loadtxt": lambda: float(np.loadtxt(["1"])),
    "numpy.random": lambda: np.random.default_rng(0).random(),
    "Random": lambda: random.Random(0).random(),
    "random numbers": seeded,
    "get_num_threads": lambda: float(torch.get_num_threads() > 0),
    "getattr": lambda: getattr(math, "p" + "i"),
    "__dict__": lambda: math.__dict__["pi"],
    "<lambda>": functools.cache(lambda: 1.0),
    "counter": counted,
}


@pytest.mark.parametrize("words", OBSTACLES)
def test_what_is_not_proven_inert_is_rerun_and_named(words, runs):
    read = OBSTACLES[words]
    problem = nb.Problem(lambda x: squares(x - read()), [0.0])
    result = problem.solve("BFGS")
    runs.clear()
    problem.refresh()
    assert runs
    said = " ".join(str(result.explain()).split())
    assert "run again before each solve" in said and words in said


def test_files_and_the_environment_are_read_at_each_solve(tmp_path, monkeypatch):
    path = tmp_path / "goal"
    readers = [lambda: float(path.read_text()), lambda: float(os.environ["GOAL"]), lambda: float(os.getenv("GOAL"))]
    problems = []
    for goal in ("1", "2", "3"):
        path.write_text(goal)
        monkeypatch.setenv("GOAL", goal)
        problems = problems or [nb.Problem(lambda x, read=read: squares(x - read()), [0.0]) for read in readers]
        assert_allclose([problem.solve("BFGS").x.item() for problem in problems], float(goal), atol=1e-6)


def test_pytorchs_settings_and_global_hooks_are_watched():
    layer = nn.Identity()
    problem = nb.Problem(lambda x: layer(x).sum() * torch.finfo().bits, [0.0])
    assert problem.objective([1.0]) == torch.finfo().bits
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: 3 * output):
        assert problem.objective([1.0]) == 3 * torch.finfo().bits
    before = torch.get_default_dtype()
    problem.refresh()
    try:
        torch.set_default_dtype(torch.float16)
        assert problem.objective([1.0]) == 16
    finally:
        torch.set_default_dtype(before)


def test_the_users_patches_of_pytorch_are_watched(monkeypatch):
    gains, layer = [1.0, 1.0], nn.Identity()
    monkeypatch.setattr(torch.Tensor, "amplified", lambda self: gains[0] * self, raising=False)
    problem = nb.Problem(lambda x: layer(x).amplified().sum(), [0.0])
    gains[0] = 2.0
    assert problem.objective([1.0]) == 2
    monkeypatch.setattr(nn.Identity, "forward", lambda self, x: 3 * x)
    assert problem.objective([1.0]) == 6


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_each_flat_callback_notices_a_change_in_the_middle_of_a_round(engine):
    weight, x = f64([1.0]), np.array([2.0])
    row = nb.Constraint(lambda x, p: weight * p["gain"] * x**3, upper=1)
    gain = np.ones(1)
    problem = nb.Problem(lambda x, p: (weight * x**2).sum(), x, constraints=row, params={"gain": gain}, engine=engine)
    assert problem.objective(x) == 4
    weight.data += 1
    assert problem.gradient(x) == 8
    gain[0] = 2
    assert problem.constraints(x) == 32
    weight.data += 1
    assert problem.jacobian(x) == 72
    weight.data += 1
    assert problem.hessian(x, [1.0], 1.0) == 8 + 96


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
def test_to_scipy_follows_constraints_and_refuses_other_rows(method):
    state = {"weights": f64([1.0])}
    problem = nb.Problem(squares, [1.0], constraints=nb.Constraint(lambda x: state["weights"] * x, lower=0))
    (row,) = problem.to_scipy(method)["constraints"]
    values = row["fun"] if method == "SLSQP" else row.fun
    assert values(np.ones(1)) == 1
    state["weights"] = f64([3.0])
    assert values(np.ones(1)) == 3
    state["weights"] = f64([3.0, 4.0])
    with pytest.raises(nb.ModelError, match="to_scipy"):
        values(np.ones(1))
