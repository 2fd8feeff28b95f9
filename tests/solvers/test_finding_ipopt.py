"""Where IPOPT's library is looked for, and which builds are refused."""

import ctypes
import ctypes.util
import os
import shutil
import subprocess
import sys
import types

import pytest

from nlpbridge import solvers
from nlpbridge.errors import PerformanceWarning, SolverError
from nlpbridge.jit.routines import c_address
from nlpbridge.solvers.backends.ipopt import library
from tests.solvers.problems import HS071_FUN, hs071

pytestmark = [pytest.mark.ipopt, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]


@pytest.fixture
def real_path():
    """The file of the IPOPT that is loaded."""
    address = c_address(library.load().IpoptSolve)
    with open("/proc/self/maps") as maps:
        for fields in map(str.split, maps):
            low, high = (int(end, 16) for end in fields[0].split("-"))
            if low <= address < high:
                return fields[-1]
    raise AssertionError("IPOPT is not mapped")


@pytest.fixture
def bare_system(real_path, monkeypatch, tmp_path):
    """No IPOPT anywhere, and a new search at each call."""
    monkeypatch.setattr(library, "search", library.search.__wrapped__)
    monkeypatch.setattr(library, "HOMEBREW_PREFIXES", ())
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "environment"))
    for name in ("cyipopt", "casadi"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in (library.PATH_VARIABLE, "HOMEBREW_PREFIX"):
        monkeypatch.delenv(name, raising=False)


def install(real_path, prefix):
    (prefix / "lib").mkdir(parents=True)
    (prefix / "lib/libipopt.so").symlink_to(real_path)
    return str(prefix / "lib/libipopt.so")


def test_each_place_comes_before_the_next(real_path, bare_system, monkeypatch, tmp_path):
    assert library.load() is None and "apt install" in library.why_ipopt_is_missing()
    (tmp_path / "casadi").mkdir()
    (tmp_path / "casadi/__init__.py").write_text("raise AssertionError('CasADi is not to be imported')")
    (tmp_path / "casadi/libipopt.so.3").symlink_to(real_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "casadi")
    assert library.load()._name == str(tmp_path / "casadi/libipopt.so.3")
    monkeypatch.setenv("HOMEBREW_PREFIX", str(tmp_path / "brew"))
    assert install(real_path, tmp_path / "brew") == library.load()._name
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: real_path)
    assert library.load()._name == real_path
    assert install(real_path, tmp_path / "environment") == library.load()._name
    monkeypatch.setenv(library.PATH_VARIABLE, install(real_path, tmp_path / "own"))
    assert library.load()._name == os.environ[library.PATH_VARIABLE]
    assert solvers.solve(None, hs071(options={"tol": 1e-9})).fun == pytest.approx(HS071_FUN)


def test_something_else_that_is_called_casadi_is_passed_over(bare_system, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "casadi", types.ModuleType("casadi"))
    assert library.search() == library.Search()
    (tmp_path / "casadi.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "casadi")
    assert library.search() == library.Search()


def test_the_hook_for_our_factorisation_is_found_without_cyipopt(real_path):
    assert library.ma27_hook(library._open(real_path)) == library.ma27_hook(library.load())


@pytest.mark.parametrize("path", ["/no/such/libipopt.so", "libm.so.6"])
def test_a_wrong_path_is_reported_and_no_other_library_is_used(real_path, bare_system, monkeypatch, path):
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: real_path)
    monkeypatch.setenv(library.PATH_VARIABLE, path)
    with pytest.raises(SolverError, match=f"NLPBRIDGE_IPOPT names '{path}'"):
        solvers.solve("ipopt", hs071())


def test_a_cyipopt_that_fails_to_import_shows_its_own_error(real_path, bare_system, monkeypatch, tmp_path):
    (tmp_path / "cyipopt.py").write_text("raise ImportError('version GLIBCXX_9 not found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cyipopt")
    monkeypatch.setitem(sys.modules, "unopy", None)
    with pytest.raises(SolverError, match="cyipopt is installed.*GLIBCXX_9 not found"):
        solvers.solve("ipopt", hs071())
    with pytest.warns(PerformanceWarning, match="^IPOPT cannot run.*our own iteration.*GLIBCXX_9 not found"):
        assert solvers.solve(None, hs071()).solver == "nlpbridge"
    with pytest.warns(PerformanceWarning, match="^IPOPT cannot run.*SLSQP.*GLIBCXX_9 not found"):
        assert solvers.solve(None, hs071(hessian="limited-memory")).success
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: real_path)
    with pytest.warns(PerformanceWarning, match="GLIBCXX_9 not found.*loaded from"):
        assert library.load()._name == real_path


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
@pytest.mark.parametrize(
    ("index", "number", "reason"), [("long", "double", "64-bit indices"), ("int", "float", "single precision")]
)
def test_a_build_with_other_types_is_refused(real_path, bare_system, monkeypatch, tmp_path, index, number, reason):
    """The real library, behind one that has IpBlas.hpp's dot product in those types."""
    vector = f"const {number}*, {index}"
    source = f"namespace Ipopt {{ {number} IpBlasDot({index}, {vector}, {vector}) {{ return 0; }} }}"
    command = ["g++", "-shared", "-fPIC", "-o", tmp_path / "other.so", "-Wl,--no-as-needed", real_path, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv(library.PATH_VARIABLE, str(tmp_path / "other.so"))
    with pytest.raises(SolverError, match=f"built with {reason},"):
        solvers.solve("ipopt", hs071())


def test_a_recent_build_has_the_symbol_that_tells_its_types():
    ours = library._DOT_PRODUCT.format(index="i", number="d")
    assert hasattr(library.load(), ours) == hasattr(library.load(), "GetIpoptCurrentIterate")


WITHOUT_CYIPOPT = """
import sys
sys.modules["cyipopt"] = None
from nlpbridge import SolverError, solvers
from tests.solvers.problems import hs071

outcome = solvers.solve(None, hs071(options={"tol": 1e-9, "mu_strategy": "adaptive"}))
print(outcome.solver, outcome.status.name, round(outcome.fun, 5))
try:
    solvers.solve(None, hs071(options={"max_itr": 3}))
except SolverError as error:
    print(error)
"""


def test_debians_package_is_enough(pytestconfig):
    if not os.path.exists("/usr/lib/libipopt.so.1"):
        pytest.skip("Debian's coinor-libipopt1v5 is not installed")
    environment = os.environ | {library.PATH_VARIABLE: "/usr/lib/libipopt.so.1"}
    command = [sys.executable, "-c", WITHOUT_CYIPOPT]
    run = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, env=environment)
    expected = "ipopt SOLVED 17.01402\nThis IPOPT has no option 'max_itr'. Did you mean 'max_iter'?\n"
    assert (run.stdout, run.stderr) == (expected, "")


BESIDE_CASADI = """
import casadi
from nlpbridge import solvers
from tests.solvers.problems import hs071

x = casadi.SX.sym("x")
quiet = {"ipopt": {"print_level": 0, "sb": "yes"}, "print_time": False}
theirs = casadi.nlpsol("theirs", "ipopt", {"x": x, "f": (x - 3) ** 2}, quiet)
for options in (None, {"mumps_pivtol": 1e-6}):
    outcome = solvers.solve(None, hs071(options=options))
    print(outcome.raw["linear_solver"], outcome.status.name, round(outcome.fun, 5), round(float(theirs()["x"]), 5))
"""


@pytest.mark.skipif(not library.in_casadi(), reason="CasADi's wheel is not installed")
def test_casadis_wheel_is_enough_and_casadi_goes_on_using_it(pytestconfig):
    environment = os.environ | {library.PATH_VARIABLE: library.in_casadi()[0]}
    command = [sys.executable, "-c", BESIDE_CASADI]
    run = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, env=environment)
    assert (run.stdout, run.stderr) == ("nlpbridge SOLVED 17.01402 3.0\nmumps SOLVED 17.01402 3.0\n", "")
