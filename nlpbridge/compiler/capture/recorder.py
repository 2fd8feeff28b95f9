"""Turns each PyTorch operation on a varying tensor into nodes, as the operation runs.

A tensor *varies* if it depends on the variables or params. The recorder is a `TorchDispatchMode`, so it sees ATen
operations, below autograd and the Python interface. In `(x * torch.arange(3)).sin()`, `arange` just runs and gives a
constant, while `mul` and `sin` run and also add nodes. An operation's nodes come from the first of these that applies:

1. a rule in rules/;
2. PyTorch's own decomposition into simpler operations, which are recorded in turn;
3. an opaque node, which autograd differentiates (rules/opaque.py).
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults, rules, torch_internals
from nlpbridge.compiler.capture.aliasing import Memory
from nlpbridge.compiler.capture.autograd import writes_outside
from nlpbridge.compiler.capture.faults import NotCapturable
from nlpbridge.compiler.capture.gradcheck import Gradcheck
from nlpbridge.compiler.capture.rules.site import Site
from nlpbridge.compiler.capture.torch_internals import names
from nlpbridge.compiler.ir.graph import Graph, Kind, Node
from nlpbridge.compiler.ir.operators import TRUTH_VALUED
from nlpbridge.compiler.ir.symbolic import call

# Operations that read only the shape and dtype of their tensor argument.
_SHAPE_ONLY = names(
    "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full new_empty_strided "
    "is_same_size _new_zeros_with_same_feature_meta _has_same_storage_numel sym_size sym_numel sym_stride "
    "is_pinned"
)
_UNINITIALISED = names("empty empty_like new_empty empty_strided new_empty_strided")

Stack = tuple[tuple[Any, int], ...]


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


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class TookOtherBranch(BaseException):
    """Ends a trial run once its reversed decision has proved to do more than raise."""


class Recorder(torch_internals.DispatchMode):
    """Records one run.

    A *decision* is a Python bool that the function takes from a varying tensor. In a trial run, the decision whose
    number is `reverse` gets the opposite answer, to show what the other side does.
    """

    def __init__(self, name: str, graph: Graph, reverse: int | None = None) -> None:
        super().__init__()
        self.name, self.graph, self.memory = name, graph, Memory(graph)
        self.device = torch.device("cpu")
        self.guards: list[Node] = []
        # Each place where the function asks for a Python bool, with the number of its first decision.
        self.decisions: dict[Stack, tuple[int, NotCapturable]] = {}
        self.fault: BaseException | None = None
        self._reverse, self._decided = reverse, 0
        self._reversed: Node | None = None
        self._unrecorded = self._sealed = False
        self._decomposing: set[Any] = set()
        self._gradchecks: dict[Any, Gradcheck] = {}

    @contextmanager
    def unrecorded(self, sealed: bool = False) -> Iterator[None]:
        """Run operations without recording them. If `sealed`, one on a recorded tensor ends the capture."""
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

    def escape(self, how: str, tensor: Tensor) -> BaseException:
        """The fault of taking a varying tensor's values out of PyTorch."""
        if (tensor.is_floating_point() or tensor.is_complex()) and self.memory.read(tensor).active:
            return self.fail(faults.model_error(self.name, f"{how} {faults.LEAVES_THE_GRAPH}", faults.STAY_IN_TORCH))
        return self.fail(NotCapturable("turns a tensor that varies into a Python value"))

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traits = _traits(func)
        if traits.composite:
            with torch_internals.no_function_modes(), self:
                return func.decompose(*args, **kwargs)
        if traits.only_views:
            if traits.name == "lift_fresh":
                self.memory.adopt(args[0])
            elif traits.name in ("set_", "resize_") and self._any_tracked(args, kwargs):
                raise self.fail(NotCapturable(f"calls {traits.name} on a tensor that varies"))
            return func(*args, **kwargs)
        if self._unrecorded:
            if self._sealed and self._any_tracked(args, kwargs):
                raise self.fail(NotCapturable("uses a varying tensor in an autograd.Function that was not given it"))
            return func(*args, **kwargs)
        if traits.random:
            raise self.fail(faults.model_error(self.name, f"`{traits.name}` {faults.IS_RANDOM}", faults.FIX_THE_DRAW))
        if traits.name in _SHAPE_ONLY or not self._any_tracked(args, kwargs):
            return self._run_constant(traits, func, args, kwargs)
        self.graph.line = faults.user_line()
        if traits.decides:
            return self._decide(traits, func, args, kwargs)
        if traits.mutates:
            return self._mutate(traits, func, args, kwargs)
        result = func(*args, **kwargs)
        self._record(Site(self.memory, self.guards, traits.name, func, args, kwargs, result))
        return result

    def _any_tracked(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        for tensor in tensors_in((*args, *kwargs.values()) if kwargs else args):
            if self.memory.content(tensor) is not None:
                return True
        return False

    def _run_constant(self, traits: Traits, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if not traits.mutates:
            for tensor in tensors_in([result]):
                self.memory.adopt(tensor)
        if traits.name in _UNINITIALISED and result.is_floating_point():
            result.fill_(torch.nan)  # so that an entry which is never written cannot pass for a number
        return result

    def _record(self, site: Site) -> None:
        outputs = list(tensors_in([site.result]))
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
        """A call that turns a tensor into a Python value. A bool is recorded as a guard that it stays the same."""
        answer = func(*args, **kwargs)
        if not any(map(self.memory.varies, tensors_in(args))):
            return answer
        if self._reversed is not None:
            return self._decide_after_reversal(traits, args[0], answer)
        if traits.name != "_local_scalar_dense":
            raise self.fail(NotCapturable(f"branches on {traits.name}() of a tensor that varies; use torch.where"))
        if args[0].dtype is not torch.bool:
            raise self.escape("`.item()`, `float()` or a `math` function", args[0])
        number, self._decided = self._decided, self._decided + 1
        truth = self.memory.read(args[0])
        if number == self._reverse:
            self._reversed = truth
            return not answer
        self.guards.append(truth if answer else call("not", truth))
        place = _stack()
        if place not in self.decisions:
            self.decisions[place] = number, NotCapturable("branches on a value that varies; use torch.where")
        return answer

    def _decide_after_reversal(self, traits: Traits, tensor: Tensor, answer: Any) -> Any:
        """Allow only what code does on its way to raising: asking the same again, or formatting a number."""
        if traits.name == "_local_scalar_dense":
            if tensor.is_floating_point():
                return answer
            if self.memory.read(tensor) is self._reversed:
                return not answer
        raise self.fail(TookOtherBranch())


def _stack() -> Stack:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(frames)
