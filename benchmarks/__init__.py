"""Benchmarks. Run one with `python -m benchmarks.NAME` from the top of the checkout; each uses one thread."""

import os

# The libraries read these as they load, so this must come before any of them is imported.
for _name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_name] = "1"

import casadi  # noqa: E402

# All builds of IPOPT have one library name, so the first to load serves the whole process.
# CasADi is slower on conda's build than on its own, so its own goes first.
casadi.load_nlpsol("ipopt")
