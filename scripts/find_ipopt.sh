#!/usr/bin/env bash
# Usage: find_ipopt.sh PYTHON
# Builds cyipopt against the system's IPOPT if it is needed and there is one. Only in CI is it an error to go without.
set -euo pipefail
python=$1

if "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("cyipopt"))'; then
    exit 0
fi

if pkg-config --exists ipopt 2>/dev/null; then
    echo "Building cyipopt against the system's IPOPT $(pkg-config --modversion ipopt)."
    if "$python" -m pip install --quiet --disable-pip-version-check "cyipopt>=1.7"; then
        exit 0
    fi
    echo "cyipopt did not build: it needs a C compiler and the headers of Python, BLAS and LAPACK."
fi

echo "No IPOPT, so SciPy alone. To get it: 'apt install coinor-libipopt-dev liblapack-dev pkg-config' or" \
    "'brew install ipopt pkg-config' and run make again; or install micromamba and run 'make clean' first."
if [ -n "${CI:-}" ]; then
    echo "CI must test against the real IPOPT." >&2
    exit 1
fi
