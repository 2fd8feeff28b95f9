#!/usr/bin/env bash
# Usage: find_ipopt.sh PYTHON
# Says whether nlpbridge finds an IPOPT. Where it does not, installs Uno if there is a wheel of it.
# CI must have IPOPT, and cyipopt too, which is built against the system's IPOPT if need be.
set -euo pipefail
python=$1

has_module() { "$python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }
install() { "$python" -m pip install --quiet --disable-pip-version-check "$@"; }

if [ -n "${CI:-}" ] && ! has_module cyipopt; then
    echo "Building cyipopt against the system's IPOPT."
    install "cyipopt>=1.7"
fi

if "$python" -c 'import sys; from nlpbridge.solvers import SOLVERS; sys.exit(SOLVERS["ipopt"].why_missing())'; then
    exit 0
fi
if [ -n "${CI:-}" ]; then
    echo "CI must test against the real IPOPT." >&2
    exit 1
fi
if has_module unopy || install --only-binary unopy "unopy>=0.4.16"; then
    echo "Uno stands in for IPOPT."
else
    echo "There is no wheel of Uno for this platform either, so SciPy alone."
fi
