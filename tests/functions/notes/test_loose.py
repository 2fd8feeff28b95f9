"""The flat callbacks follow functions that leave no proof, and do not run them while nothing changes."""

import array
import functools
import itertools
import logging
import os
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import scipy.interpolate
import scipy.optimize
import torch
from numpy.testing import assert_allclose
from torch import nn

import nlpbridge as nb
from nlpbridge.api import flat_view
from nlpbridge.functions.notes import note
from tests.api.problems import f64, squares
from tests.functions.notes.test_reach import module_of, runs  # noqa: F401

X = np.array([2.0])
CASES = {}


def case(make):
    """`make` gives a function that returns 1, and one that makes it return another number."""
    CASES[make.__name__] = make
    return make


def beside(noise):
    weights = {"gain": 1.0}
    return lambda: (noise(weights), weights["gain"])[1], lambda value: weights.update(gain=value)


def attribute_of(owner, read):
    owner.gain = 1.0
    return lambda: read(owner), lambda value: setattr(owner, "gain", value)


class Plain:
    pass


class Tagged(torch.Tensor):
    pass


@case
def prints():
    return beside(lambda weights: print("{:.1f}".format(weights["gain"]), file=sys.stderr))


@case
def logs():
    return beside(lambda _: logging.getLogger("plant").warning("called"))


@case
def holds_a_lock():
    lock = threading.Lock()
    return beside(lambda _: lock.acquire() and lock.release())


@case
def appends():
    calls = []
    return beside(lambda _: calls.append(None))


@case
def counts_beside_its_weight():
    return beside(lambda weights: weights.update(calls=weights.get("calls", 0) + 1))


@case
def fills_the_dict_of_its_weight():
    return beside(lambda weights: weights.update({len(weights): None}))


@case
def counts_in_c():
    counter = itertools.count()
    return beside(lambda _: next(counter))


@case
def counts_in_a_tensor():
    calls = torch.zeros((), dtype=torch.int64)
    return beside(lambda _: calls.add_(1))


@case
def replaces_its_weight_by_a_copy():
    state = types.SimpleNamespace(gain=f64(1.0))

    def read():
        state.gain = state.gain.clone()
        return state.gain

    return read, lambda value: state.gain.data.fill_(value)


@case
def computes_a_name():
    return attribute_of(Plain(), lambda owner: getattr(owner, "ga" + "in"))


@case
def computes_a_name_in_a_module():
    return attribute_of(module_of(""), lambda owner: vars(owner)["gain"])


@case
def computes_a_name_in_a_class():
    return attribute_of(type("Settings", (), {}), lambda owner: owner.__dict__["gain"])


@case
def formats_an_attribute():
    return attribute_of(Plain(), lambda owner: float("{0.gain}".format(owner)))  # noqa: UP030, UP032


@case
def has_a_class_statement():
    module = module_of("def read():\n    class Local:\n        value = GAIN\n    return Local.value", GAIN=1.0)
    return module.read, lambda value: setattr(module, "GAIN", value)


@case
def was_made_by_exec():
    exec("read = lambda: print(end='') or GAIN", table := {"GAIN": 1.0})
    return table["read"], lambda value: table.update(GAIN=value)


@case
def evaluates_a_formula():
    module = module_of("def read():\n    return eval('plant.motor.spec.gain')", plant=Plain())
    module.plant.motor = types.SimpleNamespace(spec=types.SimpleNamespace(gain=1.0))
    return module.read, lambda value: setattr(module.plant.motor.spec, "gain", value)


@case
def is_local_to_a_thread():
    return attribute_of(threading.local(), lambda owner: owner.gain)


@case
def caches_a_tensor():
    gain = functools.cache(lambda: f64(1.0))
    return gain, lambda value: gain().fill_(value)


@case
def clears_a_cache():
    weights = [1.0]
    gain = functools.lru_cache(4)(lambda: weights[0])
    return gain, lambda value: (weights.insert(0, value), gain.cache_clear())


@case
def reads_the_environment():
    os.environ["GAIN_OF_A_TEST"] = "1"
    return lambda: float(os.environ["GAIN_OF_A_TEST"]), lambda value: os.environ.update(GAIN_OF_A_TEST=str(value))


@case
def has_a_sparse_tensor():
    matrix = f64([[1.0, 0.0]]).to_sparse()
    return lambda: matrix.to_dense().sum(), lambda value: matrix.values().data.fill_(value)


@case
def has_a_tensor_subclass():
    gain = f64(1.0).as_subclass(Tagged)
    return lambda: gain.item(), lambda value: gain.data.fill_(value)


@case
def has_a_buffer():
    gains = array.array("d", [1.0])
    return lambda: gains[0], lambda value: gains.__setitem__(0, value)


@case
def has_an_array_of_objects():
    gains = np.array([[1.0], None], dtype=object)
    return lambda: gains[0][0], lambda value: gains[0].insert(0, value)


@case
def has_records():
    table = np.ones(1, [("gain", float)])
    return lambda: float(table["gain"][0]), lambda value: table["gain"].fill(value)


@case
def has_a_librarys_object():
    curve = scipy.interpolate.PPoly(np.ones((1, 1)), [0.0, 1.0])
    return lambda: float(curve(0.5)), lambda value: curve.c.fill(value)


@case
def has_torchscript():
    layer = nn.Linear(1, 1, bias=False).double().requires_grad_(False)
    layer.weight.fill_(1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(nn.Sequential(layer))
    return lambda: scripted(f64([1.0])).sum(), lambda value: next(scripted.parameters()).data.fill_(value)


@case
def uses_an_earlier_result():
    earlier = nb.Problem(lambda x: squares(x - 1), [1.0]).solve("BFGS")
    return lambda: earlier.x.sum(), lambda value: earlier.x.fill_(value)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv("GAIN_OF_A_TEST", "0")


def assert_follows(problem, change):
    for gain in (3.0, 5.0):
        for _ in range(30):
            problem.objective(X), problem.gradient(X)
        problem.objective(X)
        change(gain)
        assert_allclose(problem.objective(X), 8 * gain)
        change(gain + 1)
        assert_allclose(problem.gradient(X), 12 * (gain + 1))


@pytest.mark.filterwarnings("ignore:The objective does other tensor operations")
@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("name", CASES)
def test_a_change_is_noticed_and_nothing_else_reruns(name, engine, runs):  # noqa: F811
    read, change = CASES[name]()
    problem = nb.Problem(lambda x: (read() * x**3).sum(), X, engine=engine)
    assert problem.objective(X) == 8 and problem._model.capture.watch.note is None
    if (name, engine) != ("replaces_its_weight_by_a_copy", "eager"):
        assert_follows(problem, change)
    runs.clear()
    for shift in range(3):
        problem.objective(X + shift), problem.gradient(X + shift), problem.hessian(X, [], 1.0)
    assert not runs


def test_a_change_before_the_first_callback_is_noticed():
    read, change = prints()
    problem = nb.Problem(lambda x: squares(x - read()), X)
    change(4.0)
    keywords = problem.to_scipy("BFGS")
    assert_allclose(scipy.optimize.minimize(**keywords).x, 4.0, atol=1e-5)
    change(-2.0)
    assert_allclose(scipy.optimize.minimize(**keywords).x, -2.0, atol=1e-5)


def test_resetting_a_tally_runs_nothing():
    calls, counts = [], {"calls": 0}
    problem = nb.Problem(lambda x: (calls.append(1), counts.update(calls=counts["calls"] + 1), squares(x))[2], X)
    calls.clear()
    counts["calls"] = 0
    assert problem.objective(X) == 4 and not calls


def test_data_past_the_limit_of_a_proof_is_followed(monkeypatch):
    monkeypatch.setattr(note, "MOST_BYTES", 10_000)
    data, gain = np.zeros(2_000), torch.ones(2_000, dtype=torch.float64)
    data[7] = 1.0
    problem = nb.Problem(lambda x, p: (float(data[7]) * p["gain"][7] * x**3).sum(), X, params={"gain": gain})
    assert_follows(problem, lambda value: data.__setitem__(7, value))
    data[7] = 1.0
    assert_follows(problem, lambda value: gain.data.__setitem__(7, value))


def test_the_settings_of_an_installed_package_are_followed(tmp_path, monkeypatch):
    (tmp_path / "plant_settings.py").write_text("GAIN = 1.0\nTABLE = {'in': {'gain': 1.0}}\nAPP = [[[0] * 10**6]]")
    gain = "getattr(s, 'x', s.APP and s.GAIN) * s.TABLE['in']['gain']"
    (tmp_path / "plant.py").write_text(f"import plant_settings as s\ndef gain():\n    return {gain}")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "plant-1.0.dist-info").mkdir()
    plant = __import__("plant")
    problem = nb.Problem(lambda x: (plant.gain() * x**3).sum(), X)
    assert_follows(problem, lambda value: setattr(plant.s, "GAIN", value))
    plant.s.GAIN = 1.0
    assert_follows(problem, lambda value: plant.s.TABLE["in"].update(gain=value))
    assert problem._model.capture.watch.notes
    del sys.modules["plant"], sys.modules["plant_settings"]


@pytest.mark.parametrize("way", ["path", "open", "numpy", "handle"])
def test_a_file_is_read_at_each_callback_and_that_is_announced(way, tmp_path, monkeypatch):
    monkeypatch.setattr("nlpbridge.api.flat_view.SECONDS_BEFORE_WARNING", 0.0)
    (path := tmp_path / "gain").write_text("1")

    def opening():
        with open(path) as file:
            return float(next(file))

    with open(path, "rb", buffering=0) as handle:
        read = {
            "path": lambda: float(path.read_text()),
            "open": opening,
            "numpy": lambda: float(np.loadtxt(path)),
            "handle": lambda: handle.seek(0) + float(handle.read()),
        }[way]
        problem = nb.Problem(lambda x: (read() * x**3).sum(), X)
        with pytest.warns(nb.PerformanceWarning, match="Each flat callback spends"):
            assert_follows(problem, lambda value: path.write_text(str(value)))


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_simulator_that_reads_a_file_runs_once_a_point_and_follows_it(engine, tmp_path):
    (path := tmp_path / "gain").write_text("1")
    calls = []

    class Simulator(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(1)
            ctx.gain = float(path.read_text())
            return ctx.gain * x

        @staticmethod
        def backward(ctx, weight):
            return ctx.gain * weight

    problem = nb.Problem(lambda x: squares(Simulator.apply(x)), X, engine=engine)
    problem.objective(X), problem.gradient(X), calls.clear()
    for shift in (1, 2, 3):
        problem.objective(X + shift), problem.gradient(X + shift)
    assert len(calls) == 3
    assert problem.objective(X) == 4
    path.write_text("3")
    assert problem.objective(X) == 36


@pytest.mark.cuda
def test_tensors_on_a_gpu_are_followed(device):
    gain, factor = torch.ones(2, dtype=torch.float64, device=device)
    start = f64([2.0]).to(device)
    problem = nb.Problem(lambda x, p: (gain * p["factor"] * x**3).sum(), start, params={"factor": factor})
    assert_follows(problem, gain.data.fill_)
    gain.fill_(1.0)
    assert_follows(problem, factor.data.fill_)


def test_bulky_data_is_compared_at_a_pace_and_at_once_on_request(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(flat_view, "MOST_BYTES", 10_000)
    monkeypatch.setattr(flat_view, "time", types.SimpleNamespace(perf_counter=lambda: float(next(clock))))
    data = np.ones(2_000)
    problem = nb.Problem(lambda x: float(data[7]) * x.sum(), X)
    for gain, notice in ((2.0, problem.refresh), (3.0, lambda: [problem.objective(X) for _ in range(40)])):
        for _ in range(100):
            problem.objective(X)
        data[7] = gain
        notice()
        assert problem.objective(X) == 2 * gain
