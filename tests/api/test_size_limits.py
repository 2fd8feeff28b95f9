"""What is too large is refused quickly, within 4 GB of address space; what is merely long works."""

import os
import subprocess
import sys
import textwrap

import pytest

CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
import numpy as np, torch, nlpbridge as nb
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces an address-space cap")


def run_capped(code):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", CAPPED + textwrap.dedent(code)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_a_dense_hessian_of_200_000_variables_is_refused_with_the_way_out():
    output = run_capped("""
        problem = nb.Problem(lambda x: x.logsumexp(0) + x.square().sum(), torch.zeros(200_000))
        try:
            problem.solve("trust-constr", hessian="exact")
        except nb.ModelError as error:
            print(error)
        assert problem.solve("L-BFGS-B").success
    """)
    assert "limited-memory" in output and any(character.isdigit() for character in output)


def test_an_endless_loop_is_refused_with_its_line():
    output = run_capped("""
        def endless(x):
            while True:
                x = x * 0.5
        try:
            nb.Problem(endless, [1.0, 2.0])
        except nb.ModelError as error:
            print(error)
    """)
    assert "operations" in output and "<string>:8" in output


def test_a_recurrence_of_100_000_steps_does_not_overflow_the_stack():
    output = run_capped("""
        def iterated(x):
            for _ in range(100_000):
                x = x.sin()
            return x
        problem = nb.Problem(iterated, 1.0)
        value, slope = 1.0, 1.0
        for _ in range(100_000):
            value, slope = np.sin(value), slope * np.cos(value)
        print(problem.objective(problem.x0) / value, problem.gradient(problem.x0)[0] / slope)
    """)
    assert [float(ratio) for ratio in output.split()] == pytest.approx([1, 1])
