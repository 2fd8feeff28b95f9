"""Turns each PyTorch operation on a varying tensor into nodes, as the operation runs.

A tensor *varies* if it depends on the variables or params. The recorder is a `TorchDispatchMode`, so it sees ATen
operations, below autograd and the Python interface. In `(x * torch.arange(3)).sin()`, `arange` just runs and gives a
constant, while `mul` and `sin` run and also add nodes. An operation's nodes come from the first of these that applies:

1. a rule in rules/;
2. PyTorch's own decomposition into simpler operations, which are recorded in turn;
3. an opaque node, which autograd differentiates (rules/opaque.py).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlpbridge.compiler.capture import rules
from nlpbridge.compiler.capture.aliasing import Memory
from nlpbridge.compiler.capture.decisions import Decisions, TookOtherBranch
from nlpbridge.compiler.capture.rules.site import Site
from nlpbridge.compiler.ir.graph import Graph, Kind, Node
from nlpbridge.compiler.ir.operators import TRUTH_VALUED
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.functions.autograd import writes_outside
from nlpbridge.functions.gradcheck import Gradcheck
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.faults import NotCapturable
from nlpbridge.pytorch.precision import tensors_in
from nlpbridge.pytorch.torch_internals import names

# Operations that read only the shape and dtype of their tensor argument.
_SHAPE_ONLY = names(
    "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full new_empty_strided "
    "is_same_size _new_zeros_with_same_feature_meta _has_same_storage_numel sym_size sym_numel sym_stride "
    "is_pinned"
)
_UNINITIALISED = names("empty empty_like new_empty empty_strided new_empty_strided")


class Traits(NamedTuple):
    name: str
    composite: bool  # defined by other operations; seen only inside a formula
    only_views: bool
    mutates: bool
    random: bool
    decides: bool  # gives a Python value


@cache
def _traits(func: Any) -> Traits:
    name, tags = func.overloadpacket.__name__, func.tags
    only_views = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in tags
    random, decides = torch.Tag.nondeterministic_seeded in tags, torch.Tag.data_dependent_output in tags
    return Traits(
        name, torch_internals.is_composite(func), only_views, torch_internals.is_mutating(func), random, decides
    )


class Recorder(torch_internals.DispatchMode):
    """Records one run. In a trial run, the decision whose number is `reverse` gets the opposite answer."""

    def __init__(self, name: str, graph: Graph, reverse: int | None = None) -> None:
        super().__init__()
        self.name, self.graph, self.memory = name, graph, Memory(graph, name)
        self.device = torch.device("cpu")
        self.decisions = Decisions(reverse)
        self.fault: BaseException | None = None
        self.operations = 0
        self.may_draw: Callable[[], bool] = lambda: False  # whether the function mode has allowed the present draw
        self.has_hidden_operations = False
        self._outer_function_modes = torch_internals.function_modes()
        self._unrecorded, self._sealed = False, ""
        self._decomposing: set[Any] = set()
        self._gradchecks: dict[Any, Gradcheck] = {}

    @contextmanager
    def unrecorded(self, sealed: str = "") -> Iterator[None]:
        """Run operations unrecorded. Given `sealed`, one on a recorded tensor ends the capture, for that reason."""
        before = self._unrecorded, self._sealed
        self._unrecorded, self._sealed = True, sealed
        try:
            yield
        finally:
            self._unrecorded, self._sealed = before

    @property
    def is_recording(self) -> bool:
        return not self._unrecorded

    def fail(self, fault: BaseException) -> BaseException:
        """Remember a fault, since the user's code or PyTorch may swallow the exception."""
        self.fault = self.fault or fault
        return fault

    def export(self, how: str, tensor: Tensor) -> None:
        """The function is taking a varying tensor's values out of PyTorch."""
        node = self.memory.read(tensor)
        if (tensor.is_floating_point() or tensor.is_complex()) and node.active:
            raise self.fail(faults.leaves_the_graph(self.name, how))
        if tensor.is_complex() or self.decisions.depends_on_variables(node):
            raise self.fail(NotCapturable("turns a tensor that varies into a Python value"))
        self.decisions.assume(node, self.graph.constant(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traits = _traits(func)
        if traits.composite:
            with torch_internals.no_function_modes(), self:
                return func.decompose(*args, **kwargs)
        if traits.mutates:
            for tensor in tensors_in([args[:1], [kwargs.get(name) for name in torch_internals.out_arguments(func)]]):
                self.memory.claim(tensor)
        if traits.only_views:
            if traits.name == "lift_fresh":
                self.memory.adopt(args[0])
            elif traits.name in ("set_", "resize_") and self._any_tracked(args, kwargs):
                raise self.fail(NotCapturable(f"calls {traits.name} on a tensor that varies"))
            return func(*args, **kwargs)
        if self._unrecorded:
            if self._sealed and self._any_tracked(args, kwargs):
                raise self.fail(NotCapturable(self._sealed))
            return func(*args, **kwargs)
        self.operations += 1
        self.has_hidden_operations |= torch_internals.bypasses_function_mode(self._outer_function_modes)
        is_tracked = traits.name not in _SHAPE_ONLY and self._any_tracked(args, kwargs)
        if traits.random and torch_internals.draws_numbers(func, args, kwargs) and (is_tracked or not self.may_draw()):
            raise self.fail(faults.model_error(self.name, f"`{traits.name}` {faults.IS_RANDOM}", faults.FIX_THE_DRAW))
        if not is_tracked:
            return self._run_constant(traits, func, args, kwargs)
        if traits.random and traits.name.startswith("rrelu_with_noise"):  # in evaluation mode, where its slope is fixed
            return self._fixed_rrelu(traits, *args, **kwargs)
        self.graph.line = faults.user_line()
        if traits.decides:
            return self._decide(traits, func, args, kwargs)
        if traits.mutates:
            return self._mutate(traits, func, args, kwargs)
        result = func(*args, **kwargs)
        if type(result) is Tensor and result.is_meta:  # forward mode finds the shape of a product with zero that way
            return result
        site = Site(self.memory, [], traits.name, func, args, kwargs, result)
        self._record(site)
        if site.guards:
            self._check(site)
        return result

    def _any_tracked(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, Tensor):
                if self.memory.content(value) is not None:
                    return True
            elif isinstance(value, list | tuple) and self._any_tracked(value, {}):
                return True
        return False

    def _fixed_rrelu(
        self, traits: Traits, x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *_: Any, **__: Any
    ) -> Tensor:
        leaky_relu = torch.ops.aten.leaky_relu_ if traits.name.endswith("_") else torch.ops.aten.leaky_relu
        with torch_internals.no_function_modes(), self:
            return leaky_relu(x, (lower + upper) / 2)

    def _run_constant(self, traits: Traits, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if not traits.mutates:
            for tensor in tensors_in([result]):
                self.memory.adopt(tensor)
        if traits.name in _UNINITIALISED and result.is_floating_point():
            result.fill_(torch.nan)  # so that an entry which is never written cannot pass for a number
        return result

    def _record(self, site: Site) -> None:
        outputs = [site.result] if type(site.result) is Tensor else list(tensors_in([site.result]))
        nodes = rules.apply_rule(site)
        if nodes is NotImplemented:
            nodes = self._decompose(site)
        if isinstance(nodes, Node):
            nodes = (nodes,)
        for k, tensor in enumerate(outputs):
            if tensor.layout is not torch.strided:
                raise self.fail(NotCapturable("makes a sparse tensor that varies"))
            if not tensor.is_cpu:
                self.device = tensor.device
            node = NotImplemented if nodes is NotImplemented else nodes[k]
            if node is NotImplemented:
                node = rules.without_rule(site, k, self.name, self._gradchecks)
            if tensor.dtype is torch.bool and not (node.kind is Kind.ELEMENTWISE and node.data in TRUTH_VALUED):
                node = call("ne", node, 0.0)
            self.memory.write(tensor, node)

    def _decompose(self, site: Site) -> Any:
        """The nodes of PyTorch's own formula for the operation, where it has one."""
        formula = torch_internals.decomposition(site.func)
        if formula is None or site.func in self._decomposing or not rules.may_decompose(site):
            return NotImplemented
        self._decomposing.add(site.func)
        try:
            with torch_internals.no_function_modes(), self:
                result = formula(*site.args, **site.kwargs)
        except (RuntimeError, TypeError, AssertionError):
            return NotImplemented
        finally:
            self._decomposing.remove(site.func)
        ours, theirs = list(tensors_in([result])), list(tensors_in([site.result]))
        if len(ours) != len(theirs):
            return NotImplemented
        return [
            self.memory.read(a) if a.shape == b.shape else NotImplemented for a, b in zip(ours, theirs, strict=True)
        ]

    def _mutate(self, traits: Traits, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record an in-place operation as its out-of-place form (`add` for `add_`), and a write of that result."""
        outs = torch_internals.out_arguments(func)
        targets = [kwargs[name] for name in outs] or [args[0]]
        out_of_place = getattr(torch.ops.aten, traits.name if outs else traits.name.removesuffix("_"), None)
        if out_of_place is None or not (outs or traits.name.endswith("_")) or not isinstance(targets[0], Tensor):
            raise self.fail(NotCapturable(f"calls {traits.name}, which writes to its arguments"))
        if not all(map(self.memory.owns, targets)):
            raise self.fail(writes_outside(self.name))
        with torch_internals.no_function_modes(), self:
            if traits.name == "copy_":
                values = [args[1] if args[1].dtype == args[0].dtype else args[1].to(args[0].dtype)]
            else:
                values = list(tensors_in([out_of_place(*args, **{k: v for k, v in kwargs.items() if k not in outs})]))
                values = [value.to(target.dtype) for value, target in zip(values, targets, strict=True)]
        nodes = [self.memory.read(value) for value in values]
        result = func(*args, **kwargs)
        for target, node in zip(targets, nodes, strict=True):
            if not target.is_cpu:
                self.device = target.device
            self.memory.write(target, node)
        return result

    def _decide(self, traits: Traits, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call that turns tensors into a Python value."""
        answer = func(*args, **kwargs)
        if not any(map(self.memory.varies, tensors_in(args))):
            return answer
        if traits.name == "_local_scalar_dense":
            tensor = args[0]
        elif traits.name in ("equal", "allclose"):
            if traits.name == "equal" and args[0].shape != args[1].shape:
                return answer
            with torch_internals.no_function_modes(), self:
                tensor = (torch.eq if traits.name == "equal" else torch.ops.aten.isclose)(*args, **kwargs).all()
        else:
            raise self.fail(NotCapturable(f"branches on {traits.name}() of a tensor that varies; use torch.where"))
        if tensor.is_floating_point() and self.decisions.is_reversed:  # a number for the message, on the way to raising
            return answer
        if tensor.dtype is not torch.bool:
            self.export("`.item()`, `float()` or a `math` function", tensor)
            return answer
        return self._take(self.memory.read(tensor), answer)

    def _take(self, truth: Node, answer: bool) -> bool:
        try:
            return self.decisions.take(truth, answer, self.operations)
        except TookOtherBranch as ending:
            raise self.fail(ending) from None

    def _check(self, site: Site) -> None:
        """An operation that raises unless a condition holds. The function may catch that, so it is a decision too."""
        for truth in site.guards:
            if not truth.is_constant and not self._take(truth, True):
                is_factorisation = site.name == "_linalg_check_errors"
                raise (torch.linalg.LinAlgError if is_factorisation else RuntimeError)("The check failed.")  # type: ignore[attr-defined]
