"""Markers for tests that need IPOPT or a GPU, and settings shared by the whole suite."""

import importlib.util
import os

import pytest
import torch

# The problems here are small: more threads only add noise and time.
torch.set_num_threads(1)


def pytest_configure(config):
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache")  # leave the user's cache folder alone
    config.addinivalue_line("markers", "ipopt: needs cyipopt; skipped without it, except in CI, where that fails")
    config.addinivalue_line("markers", "cuda: needs a CUDA device; skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("ipopt") and importlib.util.find_spec("cyipopt") is None:
        if os.environ.get("CI"):
            pytest.fail("cyipopt is missing, and CI must test against the real IPOPT", pytrace=False)
        pytest.skip("cyipopt is not installed")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
