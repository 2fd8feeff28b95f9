#!/usr/bin/env bash
# Usage: create_venv.sh FOLDER
# Makes a venv and, on Linux, puts a CPU-only torch in it if pip is offered one.
set -euo pipefail
folder=$1

find_python() {
    for python in python3 python3.14 python3.13 python3.12 python3.11 "${PYTHON_FALLBACK:-python}"; do
        if "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    echo "nlpbridge needs micromamba, mamba or conda, or else Python 3.11 or newer with venv (Debian: python3-venv)." >&2
    return 1
}

python=$(find_python)
echo "Creating a venv with $("$python" --version)."
"$python" -m venv "$folder"

# Only on Linux is the default torch a CUDA build.
[ "$(uname)" = Linux ] || exit 0
for version in 2.14.1 2.13.0; do
    if "$folder/bin/python" -m pip install --quiet "torch==$version+cpu" >/dev/null 2>&1; then
        exit 0
    fi
done
echo "pip offers no CPU-only PyTorch, so the CUDA build follows, which is several GB. For the small one, stop now,"
echo "run 'make clean', and set PIP_EXTRA_INDEX_URL to the CPU index named in PyTorch's installation guide."
