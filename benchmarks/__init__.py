"""Benchmarks. Run one with `python -m benchmarks.NAME` from the top of the checkout; each uses one thread."""

import os

# The libraries read these as they load, so this must come before any of them is imported.
for _name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_name] = "1"
