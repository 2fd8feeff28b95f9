#!/usr/bin/env bash
# Usage: create_environment.sh FOLDER
# Makes a Python environment: from conda-forge, which has IPOPT and a CPU-only torch, or else a venv.
set -euo pipefail
folder=$1

# A conda that is only a shell function is not on the PATH, but says where it is.
for tool in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    if [ -n "$tool" ] && command -v "$tool" >/dev/null; then
        echo "Installing IPOPT and PyTorch from conda-forge with $tool; this takes a minute or two."
        exec "$tool" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
            python=3.12 pip "cyipopt>=1.7" "pytorch-cpu>=2.8" "numpy>=2" "scipy>=1.16" "llvmlite>=0.45"
    fi
done

exec bash "$(dirname "$0")/create_venv.sh" "$folder"
