"""Run every benchmark that `headline` does not, each in a process of its own."""

import subprocess
import sys

NAMES = [
    "scaling",
    "grids",
    "solving",
    "bundle_adjustment",
    "lasso",
    "large_model",
    "repeated_hessians",
    "eager_engine",
    "first_solve",
    "hoarding",
    "unrolled_loops",
    "dynamics",
    "curvature_products",
]

missed = [name for name in NAMES if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode]
if missed:
    sys.exit(f"Not every target was met in: {', '.join(missed)}")
