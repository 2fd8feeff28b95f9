"""An installation with only `.pyc` files, as tools that freeze an application make."""

import compileall
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nlpbridge as nb

SCRIPT = """
import warnings, torch, nlpbridge as nb
assert nb.__file__.endswith(".pyc")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    x0 = torch.linspace(0, 1, 60)
    row = nb.Constraint(lambda x, p: x.exp().sum().log(), upper=9)
    problem = nb.Problem(lambda x, p: (x - p["to"]).cosh().sum(), x0, constraints=row, params={"to": 1.0})
    result = problem.solve()
assert result.success and torch.allclose(result.x, torch.ones(60).double(), atol=1e-4), result
assert sum("without its .py files" in str(warning.message) for warning in caught) == 1
assert abs(result.covariance()[7, 7] - 1) < 1e-6
"""


def test_it_solves_without_source_and_says_that_it_is_slower(tmp_path):
    shutil.copytree(Path(nb.__file__).parent, tmp_path / "nlpbridge", ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(tmp_path, legacy=True, quiet=1)
    for source in list(tmp_path.rglob("*.py")):
        source.unlink()
    subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True
    )


def test_the_version_is_the_installed_one():
    assert nb.__version__ == importlib.metadata.version("nlpbridge")
