#!/usr/bin/env bash
# Usage: try_install.sh WHEEL_OR_URL
# Installs nlpbridge with only its required dependencies into an empty venv, and solves HS071 away from the checkout.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

bash "$(dirname "$0")/create_venv.sh" "$folder/venv"
"$folder/venv/bin/python" -m pip install --quiet --disable-pip-version-check "$1"

cd "$folder"
venv/bin/python -I - <<'PYTHON'
import importlib.resources
import sys

import nlpbridge as nb

assert nb.__file__.startswith(sys.prefix), nb.__file__
assert importlib.resources.files(nb).joinpath("py.typed").is_file()

problem = nb.Problem(
    lambda x: x[0] * x[3] * x[:3].sum() + x[2],
    x0=[1, 5, 5, 1],
    lower=1,
    upper=5,
    constraints=[nb.Constraint(lambda x: x.prod(), lower=25), nb.Constraint(lambda x: x.square().sum(), equals=40)],
    engine="compiled",
)
for solver in (None, "nlpbridge", "SLSQP"):
    result = problem.solve(solver)
    assert result.success and abs(result.fun - 17.0140173) < 1e-6, result
    print(f"The installed package solves HS071 with {result.solver}.")
PYTHON
