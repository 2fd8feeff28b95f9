"""PyTorch's private names are kept in one file, and a release that lacks one gives no wrong number."""

import ast
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nlpbridge as nb
from nlpbridge.compiler.capture.rules.site import RULES
from nlpbridge.pytorch import torch_internals
from tests.compiler.capture.checks import assert_true_derivatives, constrained, seeded
from tests.compiler.checks import assert_close

INTERNALS = Path(torch_internals.__file__)
AT_IMPORT = re.findall(r'(?m)^(?! ).*_private\("(.+?)"\)', INTERNALS.read_text())
OF_DYNAMO = re.findall(r'_private\("(torch._dynamo.+?)"\)', INTERNALS.read_text())


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def remove(monkeypatch, name):
    """Gives the pattern of the error that is to follow."""
    module, attributes = name.split(":")
    *path, last = attributes.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(path)}")
    monkeypatch.delattr(owner, last)
    if path == ["ops", "aten"]:  # the namespace would fetch it again
        fetch = type(owner).__getattr__
        monkeypatch.setattr(type(owner), "__getattr__", lambda self, op: fetch(self, "gone" if op == last else op))
    return f"needs {re.escape(f'{module}.{attributes}')}, which PyTorch .* does not have. Upgrade nlpbridge"


def test_no_other_file_uses_a_private_name():
    trees = {path: list(ast.walk(ast.parse(path.read_text()))) for path in Path(nb.__file__).parent.rglob("*.py")}
    owners = (torch.empty(0), nn.RNN(1, 1), torch.ops.aten.add.Tensor, torch.autograd.Function)
    attributes = {name for owner in owners for name in dir(owner) if is_private(name)} | {"_forward_cls", "_orig_mod"}
    everything = [node for nodes in trees.values() for node in nodes]
    attributes -= {node.name for node in everything if isinstance(node, ast.FunctionDef)}
    attributes -= {node.attr for node in everything if isinstance(node, ast.Attribute) and is_on_self(node)}

    def names_in(node):
        if isinstance(node, ast.Import | ast.ImportFrom):
            return [".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) and is_private(node.attr) else []

    def is_torchs(name):
        parts = name.split(".")
        return parts[0] == "torch" and parts[1:3] != ["ops", "aten"] and any(map(is_private, parts))

    found = [
        (path.name, name)
        for path, nodes in trees.items()
        for node in nodes
        for name in names_in(node)
        if is_torchs(name) or (path != INTERNALS and name.split(".")[-1] in attributes)
    ]
    assert not found, "look these up with `_private`, in torch_internals.py"


def is_on_self(attribute):
    return getattr(attribute.value, "id", None) == "self"


@pytest.mark.parametrize("name", AT_IMPORT)
def test_a_missing_name_stops_the_import(monkeypatch, name):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=remove(patch, name)):
        runpy.run_path(str(INTERNALS))


def test_so_does_a_missing_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._decomp", None)
    with pytest.raises(ImportError, match="needs torch._decomp.decomposition_table, which PyTorch"):
        runpy.run_path(str(INTERNALS))


def test_so_does_an_attribute_that_modules_lack(monkeypatch):
    monkeypatch.delattr(nn.Module, "_compiled_call_impl")
    with pytest.raises(ImportError, match="needs Module._compiled_call_impl, which PyTorch"):
        runpy.run_path(str(INTERNALS))


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("name", OF_DYNAMO)
def test_a_name_that_torch_compile_lacks_stops_the_problem(monkeypatch, name, engine):
    message = remove(monkeypatch, name)
    torch_internals._dynamo.cache_clear()
    with pytest.raises(ImportError, match=message):
        nb.Problem(lambda x: x @ x, [1.0], engine=engine).solve("BFGS")


@pytest.mark.skipif(torch.__version__ >= "2.11", reason="only an older torch._dynamo minds where it is first imported")
def test_torch_func_works_after_a_decomposition_has_imported_dynamo():
    script = (
        "import torch, nlpbridge as nb\n"
        "nb.Problem(lambda x: torch.nn.functional.huber_loss(x, x.flip(0)), [1.0, 2.0])\n"
        "assert torch.func.grad(torch.sin)(torch.tensor(0.0)) == 1"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def sum_of_outputs(module):
    return module(torch.ones(1, 1, dtype=torch.float64))[0].sum()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_compiled_module_is_unwrapped_or_refused():
    wrapper = torch.compile(seeded(lambda: nn.Linear(1, 1)), backend="eager")
    assert_close(nb.Problem(sum_of_outputs, wrapper).gradient(np.zeros(2)), [1, 1])
    vars(wrapper)["_modules"] = {"renamed": wrapper._orig_mod}
    with pytest.raises(ImportError, match="needs OptimizedModule._orig_mod"):
        torch_internals.without_compile_wrapper(wrapper)


def test_a_recurrent_layer_with_other_insides_is_refused():
    layer = seeded(lambda: nn.RNN(1, 1))
    del layer._flat_weight_refs
    with pytest.raises(ImportError, match="needs RNN._flat_weight_refs"):
        nb.Problem(sum_of_outputs, layer).solve("BFGS")


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
def test_private_operations_are_right_without_their_rules(monkeypatch):
    for name in [name for name in RULES if is_private(name) and f"torch:ops.aten.{name}" not in AT_IMPORT]:
        monkeypatch.delitem(RULES, name)

    def rows(x):
        matrix = x[:4].view(2, 2) + 3 * torch.eye(2, dtype=torch.float64)
        parts = x.softmax(0), x.log_softmax(0), matrix.det(), matrix.slogdet()[1], torch.linalg.solve(matrix, x[4:])
        return torch.cat([part.reshape(-1) for part in (*parts, x * (x > 0).double())])

    assert_true_derivatives(constrained(rows), rows)
