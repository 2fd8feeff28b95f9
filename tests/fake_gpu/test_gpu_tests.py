"""Runs every test marked `cuda` on the fake GPU, in a process of its own, since a device cannot be removed again."""

import os
import subprocess
import sys

import pytest

from tests.fake_gpu.build import BuildFailed, built_library


def test_they_pass_on_the_fake_gpu(pytestconfig):
    try:
        built_library()
    except BuildFailed as error:
        if os.environ.get("CI"):
            pytest.fail(f"CI must test on the fake GPU. {error}", pytrace=False)
        pytest.skip(str(error))
    root = pytestconfig.rootpath
    files = [path for path in sorted(root.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text("utf-8")]
    command = [sys.executable, "-m", "pytest", "--fake-gpu", "-m", "cuda", "-q", "-p", "no:cacheprovider", *files]
    run = subprocess.run(command, cwd=root, env=os.environ | {"PYTEST_ADDOPTS": ""}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout.splitlines()[-1], run.stdout
