"""Markers for tests that need a solver or a GPU, and settings shared by the whole suite."""

import importlib.util
import os

import pytest
import torch

from nlpbridge.solvers import SOLVERS

# The problems here are small: more threads only add noise and time.
torch.set_num_threads(1)

WHY_MISSING = {
    "ipopt": SOLVERS["ipopt"].why_missing,
    "cyipopt": lambda: None if importlib.util.find_spec("cyipopt") else "cyipopt is not installed.",
    "uno": SOLVERS["uno"].why_missing,
}


def pytest_addoption(parser):
    parser.addoption("--fake-gpu", action="store_true", help="run the tests marked cuda on tests/fake_gpu")


def pytest_configure(config):
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache")  # leave the user's cache folder alone
    for name in WHY_MISSING:
        config.addinivalue_line("markers", f"{name}: needs it; skipped without it, except in CI, where that fails")
    config.addinivalue_line("markers", "cuda: uses the `device` fixture; skipped with no CUDA device or --fake-gpu")
    if config.getoption("--fake-gpu"):
        importlib.import_module("tests.fake_gpu.device")


def pytest_runtest_setup(item):
    for name, why_missing in WHY_MISSING.items():
        if item.get_closest_marker(name) and (reason := why_missing()):
            if os.environ.get("CI"):
                pytest.fail(f"CI must test against the real {name}. {reason}", pytrace=False)
            pytest.skip(reason)
    if item.get_closest_marker("cuda") and not (item.config.getoption("--fake-gpu") or torch.cuda.is_available()):
        pytest.skip("there is no CUDA device")


@pytest.fixture
def device(request):
    """The type of the GPU. A test fails if it trips an assert of the fake one, even where the error is caught."""
    if not request.config.getoption("--fake-gpu"):
        yield "cuda"
        return
    from tests.fake_gpu.device import take_counts

    take_counts()
    yield "gpu"
    assert not take_counts().device_asserts, "an index was out of range on the device"
