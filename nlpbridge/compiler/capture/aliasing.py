"""Which node a tensor holds, through any views and in-place writes (functionalisation).

    y = x * 2       # y's storage holds the node x * 2
    v = y[1:]       # a view shares that storage, so nothing is recorded
    v[0] = z        # the storage now holds a gather from x * 2 and z
    y.sum()         # reads the gather

The content is kept on the tensor's storage, which all its views share, and goes when the storage does.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Graph, Kind, Node, Shape, Strides
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.faults import NotCapturable

StorageLayout = tuple[Shape, tuple[int, ...], int]  # shape, strides and offset


SHARED = ""  # the name of the Memory that holds arguments which several functions get


class Content:
    """A storage's entries, a complex number counting as two.

    It is one node in the layout that it was written with, until a partial write; from then on it
    is an array of addresses into `pieces`.
    """

    __slots__ = ("addresses", "layout", "memory", "pieces", "views", "width")

    def __init__(self, memory: Memory, node: Node, layout: StorageLayout, width: int) -> None:
        self.memory, self.pieces, self.layout, self.width = memory, [node], layout, width
        self.addresses: NDArray[np.int64] | None = None
        self.views: dict[StorageLayout, Node] = {}

    def read(self, layout: StorageLayout) -> Node:
        if self.addresses is not None:
            return views.gather(self.pieces, self._window(layout))
        if layout == self.layout:
            return self.pieces[0]
        found = self.views.get(layout)
        if found is None:
            found = self.views[layout] = views.view(self._in_storage_order(), *layout)
        return found

    def write(self, layout: StorageLayout, node: Node) -> None:
        if self.addresses is None:
            self.pieces = [self._in_storage_order()]
            self.addresses = views.addresses(0, (self.pieces[0].size,))
        self._window(layout)[...] = views.addresses(len(self.pieces), node.shape)
        self.pieces.append(node)

    def _window(self, layout: StorageLayout) -> NDArray[np.int64]:
        assert self.addresses is not None
        return views.strided(self.addresses, layout[0], Strides(*layout[1:]))

    def _in_storage_order(self) -> Node:
        node, strides = self.pieces[0], self.layout[1]
        return node if node.ndim < 2 else views.permute(node, sorted(range(node.ndim), key=lambda axis: -strides[axis]))


def _real_layout(tensor: Tensor) -> StorageLayout:
    shape, strides, offset = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    if tensor.is_complex():
        return (*shape, 2), (*(2 * stride for stride in strides), 1), 2 * offset
    return shape, strides, offset


def _width(tensor: Tensor) -> int:
    """The bytes of one real entry."""
    return tensor.element_size() // 2 if tensor.is_complex() else tensor.element_size()


def _fills(layout: StorageLayout, count: int) -> bool:
    """Whether the layout reaches each of `count` entries exactly once."""
    expected = 1
    for stride, length in sorted(zip(layout[1], layout[0], strict=True)):
        if length != 1:
            if stride != expected:
                return False
            expected *= length
    return expected == count


class Memory:
    """The tensors of one run of the function `name`. Complex ones are read and written with a last axis of length 2."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name
        self.arguments: dict[Node, tuple[Kind, int]] = {}  # each leaf's kind, and its position among those
        self.claimed: list[tuple[Kind, int]] = []  # the shared arguments that the function may have changed

    def content(self, tensor: Tensor) -> Content | None:
        if tensor.layout is not torch.strided:
            return None
        found = getattr(tensor.untyped_storage(), "nlpbridge_content", None)
        if type(found) is not Content:
            return None
        if found.memory is self:
            return found
        if found.memory.graph is self.graph and found.memory.name != self.name:
            if found.memory.name == SHARED:
                return found
            raise faults.reads_what_was_stored(self.name, found.memory.name)
        return None

    def claim(self, tensor: Tensor) -> None:
        """Take a shared argument for this run alone, since the function may be about to change it."""
        content = self.content(tensor)
        if content is not None and content.memory is not self:
            self.claimed.append(content.memory.arguments[content.pieces[0]])
            content.memory = self

    def varies(self, tensor: Tensor) -> bool:
        return self.content(tensor) is not None and not self.read(tensor).is_constant

    def adopt(self, tensor: Tensor) -> None:
        """Note that the function made this tensor, and so may write to it."""
        if tensor.layout is torch.strided and self.content(tensor) is None:
            _set_content(tensor, self)

    def owns(self, tensor: Tensor) -> bool:
        found = getattr(tensor.untyped_storage(), "nlpbridge_content", None)
        return found is self or self.content(tensor) is not None

    def read(self, tensor: Tensor) -> Node:
        content = self.content(tensor)
        if content is None:
            return self._constant(tensor)
        if tensor.dtype is torch.float64 and content.width == 8 and not tensor.is_neg():  # nearly every read
            return content.read((tuple(tensor.shape), tensor.stride(), tensor.storage_offset()))  # type: ignore[arg-type]
        if content.width != _width(tensor):
            raise NotCapturable("reinterprets a tensor's bytes as another dtype")
        return self._with_lazy_signs(tensor, content.read(_real_layout(tensor)))

    def write(self, tensor: Tensor, node: Node) -> None:
        """Say what a tensor now holds."""
        if tensor.dtype is torch.float64 and node.shape == tensor.shape and tensor.is_contiguous():
            storage = tensor.untyped_storage()
            if 0 < storage.nbytes() == tensor.nbytes and not tensor.is_neg():  # nearly every write
                whole = node.shape, tensor.stride(), 0
                storage.nlpbridge_content = self if node.is_constant else Content(self, node, whole, 8)  # type: ignore[attr-defined]
                return
        layout, width = _real_layout(tensor), _width(tensor)
        if not tensor.numel():
            return
        node = self._with_lazy_signs(tensor, views.expand(node, layout[0]))
        count = tensor.untyped_storage().nbytes() // width
        if _fills(layout, count):
            _set_content(tensor, self if node.is_constant else Content(self, node, layout, width))
            return
        content = self.content(tensor)
        if content is None:
            entries = torch.empty(0, dtype=tensor.real.dtype, device=tensor.device).set_(tensor.untyped_storage())
            content = Content(self, self.graph.constant(entries), ((count,), (1,), 0), width)
            _set_content(tensor, content)
        content.write(layout, node)

    def _constant(self, tensor: Tensor) -> Node:
        if torch_internals.is_lazy_zero(tensor):
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if tensor.layout is not torch.strided:
            tensor = tensor.to_dense()
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        return self.graph.constant(tensor.resolve_neg())

    def _with_lazy_signs(self, tensor: Tensor, node: Node) -> Node:
        """PyTorch may conjugate or negate a view by a flag, and leave its storage as it is."""
        if tensor.is_conj():
            node = node * self.graph.constant(torch.tensor([1.0, -1.0], device=tensor.device))
        return -node if tensor.is_neg() else node


def _set_content(tensor: Tensor, content: Content | Memory) -> None:
    """A `Memory` in place of a content marks a constant that the captured function made."""
    tensor.untyped_storage().nlpbridge_content = content  # type: ignore[attr-defined]
