"""One call of a PyTorch operation, and the table of rules that turn such calls into nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from nlpbridge.compiler.capture.aliasing import Memory
from nlpbridge.compiler.ir.graph import Node

# A rule takes the operation's own arguments. It returns a node, or one per result; NotImplemented,
# for the whole or for one result, leaves that to PyTorch's decomposition or to autograd.
Rule = Callable[..., Any]
RuleType = TypeVar("RuleType", bound=Rule)

RULES: dict[str, Rule] = {}


class Site:
    """A call that has just run, with its arguments and result. A rule may add to `guards`."""

    __slots__ = ("args", "func", "guards", "kwargs", "memory", "name", "result")

    def __init__(
        self,
        memory: Memory,
        guards: list[Node],
        name: str,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
    ) -> None:
        self.memory, self.guards, self.name, self.func = memory, guards, name, func
        self.args, self.kwargs, self.result = args, kwargs, result

    def read(self, value: Any) -> Any:
        """The node of a tensor; anything else as it is."""
        return self.memory.read(value) if isinstance(value, Tensor) else value

    def node(self, value: Tensor | float) -> Node:
        return self.memory.graph.wrap(self.read(value))

    def varies(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self.memory.varies(value)


def site_rule(*names: str) -> Callable[[RuleType], RuleType]:
    """Register a rule that gets the site, and then the real tensors."""

    def register(function: RuleType) -> RuleType:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def rule(*names: str) -> Callable[[RuleType], RuleType]:
    """Register a rule that gets nodes in place of tensors."""

    def register(function: RuleType) -> RuleType:
        def on_nodes(site: Site, *args: Any, **kwargs: Any) -> Any:
            return function(*map(site.read, args), **{key: site.read(value) for key, value in kwargs.items()})

        site_rule(*names)(on_nodes)
        return function

    return register


def axes_of(node: Node, dim: int | Sequence[int] | None) -> list[int]:
    """The axes that a `dim` argument names; none means all."""
    dims = [dim] if isinstance(dim, int) else dim
    return sorted(d % node.ndim for d in dims) if dims and node.ndim else list(range(node.ndim))


_PLACE = object()


class CallTemplate:
    """A call's arguments without their tensors, so that it can be made again on others."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = _without_tensors(args), {k: _without_tensors(v) for k, v in kwargs.items()}

    def filled(self, tensors: Iterable[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """With these tensors, in the order of `tensors_in`."""
        given = iter(tensors)
        return _filled(self._args, given), {k: _filled(v, given) for k, v in self._kwargs.items()}


def _without_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_tensors(item) for item in value]
    return _PLACE if isinstance(value, Tensor) else value


def _filled(value: Any, tensors: Iterator[Tensor]) -> Any:
    if type(value) is list:
        return [_filled(item, tensors) for item in value]
    return next(tensors) if value is _PLACE else value
