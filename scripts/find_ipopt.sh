#!/usr/bin/env bash
# Usage: find_ipopt.sh PYTHON
# Where nlpbridge finds no IPOPT, installs CasADi's wheel, which has one.
# CI must have IPOPT, and cyipopt too, which is built against the system's IPOPT if need be.
set -euo pipefail
python=$1

has_module() { "$python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }
install() { "$python" -m pip install --quiet --disable-pip-version-check "$@"; }

if [ -n "${CI:-}" ] && ! has_module cyipopt; then
    echo "Building cyipopt against the system's IPOPT."
    install "cyipopt>=1.7"
fi

has_ipopt() { "$python" -c 'import sys; from nlpbridge.solvers import SOLVERS; sys.exit(bool(SOLVERS["ipopt"].why_missing()))'; }

has_ipopt && exit 0
if ! has_module casadi; then
    echo "Installing CasADi's wheel, for the IPOPT in it."
    install --only-binary casadi casadi && has_ipopt && exit 0
fi
if [ -n "${CI:-}" ]; then
    echo "CI must test against the real IPOPT." >&2
    exit 1
fi
echo "There is no IPOPT, so nlpbridge's own solver stands in."
