"""Rules for convolutions, poolings and interpolation, where each result reads a window of its operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.indexing import padded
from nlpbridge.compiler.capture.rules.reductions import mean, sum_along
from nlpbridge.compiler.capture.rules.shortcuts import add_shortcuts
from nlpbridge.compiler.capture.rules.site import Site, site_rule
from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Node

_RESAMPLINGS = (
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _adaptive_avg_pool2d "
    "_adaptive_avg_pool3d"
)
# These get no shortcut, since `vmap` cannot batch their backward passes.
_NEAREST_EXACT = "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"
LONGEST_RESAMPLED = 2048  # an axis's weights are found as a full matrix

Axes = Sequence[int]  # a number for each axis of a window, or one for all


def _per_axis(values: Axes, count: int) -> list[int]:
    return list(values) * (count // len(values))


def _windows(
    x: Node, kernel: Axes, stride: Axes, padding: Axes, dilation: Axes, positions: Axes, fill: float = 0.0
) -> Node:
    """The sliding windows over the last axes, with shape (*leading, *kernel, *positions).

    `padding` goes before each axis, and after it as much as the last window needs.
    """
    count = len(positions)
    kernel, stride, padding, dilation = (_per_axis(values, count) for values in (kernel, stride, padding, dilation))
    sides = []
    for k in reversed(range(count)):
        needed = (positions[k] - 1) * stride[k] + (kernel[k] - 1) * dilation[k] + 1
        sides += [padding[k], max(needed - padding[k] - x.shape[k - count], 0)]
    x = padded(x, sides, fill)
    entry_strides = views.row_major(x.shape)
    within, between = ([a * b for a, b in zip(entry_strides[-count:], by, strict=True)] for by in (dilation, stride))
    return views.view(x, (*x.shape[:-count], *kernel, *positions), [*entry_strides[:-count], *within, *between], 0)


@site_rule("convolution")
def _convolution(site: Site, *arguments: Any) -> Node:
    """One matrix product per group, of the filters with all windows of all samples."""
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = map(site.read, arguments)
    (samples, filters, *positions), count = site.result.shape, weight.ndim - 2
    if transposed:  # an ordinary one of the operand with zeros between its entries, and with the filters reversed
        spans = zip(weight.shape[2:], _per_axis(dilation, count), _per_axis(padding, count), strict=True)
        padding = [gap * (size - 1) - amount for size, gap, amount in spans]
        x = _with_gaps(x, _per_axis(stride, count), _per_axis(extra, count))
        weight, stride = _reversed_filters(weight, groups), (1,)
    windows = _windows(x, weight.shape[2:], stride, padding, dilation, positions)
    columns = views.permute(windows, [*range(1, 2 + count), 0, *range(2 + count, windows.ndim)])
    columns = views.reshape(columns, (groups, weight.size // filters, samples * math.prod(positions)))
    result = algebra.matrix_product(views.reshape(weight, (groups, filters // groups, columns.shape[1])), columns)
    result = views.permute(views.reshape(result, (filters, samples, *positions)), [1, 0, *range(2, 2 + count)])
    return result if bias is None else result + views.reshape(bias, (filters, *[1] * count))


def _with_gaps(x: Node, stride: Axes, extra: Axes) -> Node:
    """With zeros between its entries, and `extra` ones after them."""
    picked = views.addresses(1, x.shape)
    for axis, hop, more in zip(range(2, x.ndim), stride, extra, strict=True):
        lines = np.moveaxis(picked, axis, -1)
        spread = np.zeros((*lines.shape[:-1], (end := (x.shape[axis] - 1) * hop + 1) + more), np.int64)
        spread[..., :end:hop] = lines
        picked = np.moveaxis(spread, -1, axis)
    return views.gather([x.graph.number(0.0), x], picked)


def _reversed_filters(weight: Node, groups: int) -> Node:
    """From (inputs, outputs of a group, *kernel) to (outputs, inputs of a group, *kernel), with each kernel flipped."""
    inputs, outputs, *kernel = weight.shape
    picked = views.addresses(0, (groups, inputs // groups, outputs, math.prod(kernel))).swapaxes(1, 2)[..., ::-1]
    return views.gather([weight], picked.reshape(groups * outputs, inputs // groups, *kernel))


@site_rule("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(
    site: Site, x: Tensor, kernel: Axes, stride: Axes = (), padding: Axes = (0,), dilation: Axes = (1,), *_: Any
) -> Any:
    count, shape = 2 if "2d" in site.name else 3, site.result[0].shape
    windows = _windows(site.read(x), kernel, stride or kernel, padding, dilation, shape[-count:], -math.inf)
    return views.reshape(algebra.fold("maximum", windows, range(x.ndim - count, x.ndim)), shape), NotImplemented


@site_rule("avg_pool2d", "avg_pool3d")
def _average_pool(site: Site, x: Tensor, kernel: Axes, stride: Axes = (), padding: Axes = (0,), *options: Any) -> Any:
    count = 2 if "2d" in site.name else 3

    def means(node: Node) -> Node:
        windows = _windows(node, kernel, stride or kernel, padding, (1,), site.result.shape[-count:])
        return mean(windows, range(node.ndim - count, node.ndim))

    if not options:
        return means(site.read(x))
    ones = x.new_ones(1, *x.shape[-count:], dtype=torch.float64)  # the options only change what each sum is divided by
    return means(site.read(x)) * (site.read(site.func(ones, *site.args[1:])) / means(site.read(ones)))


@site_rule(*_RESAMPLINGS.split(), *_NEAREST_EXACT.split())
def _resample(site: Site, x: Tensor, lengths: Sequence[int], *options: Any) -> Any:
    """Each is a linear map along one axis after another. Running it on unit vectors shows that map's weights."""
    count, node = len(lengths), site.read(x)
    if not (x.is_floating_point() and site.result.numel()) or max(*lengths, *x.shape[-count:]) > LONGEST_RESAMPLED:
        return NotImplemented

    def resampled(images: Tensor, lengths: Sequence[int]) -> Tensor:
        return site.func(images[:, None].to(x.device).contiguous(), lengths, *options)[:, 0].cpu()

    def matrix_of(k: int, length: int) -> Tensor:
        """The weights along axis k, from images that are unit vectors along it, and constant along the others."""
        units = torch.eye(length, dtype=torch.float64, device="cpu").view(length, length, *[1] * (count - 1))
        units = units.expand(-1, -1, *[2] * (count - 1)).movedim(1, 1 + k)
        found = resampled(units, [lengths[k] if j == k else 3 for j in range(count)])
        return found.movedim(1 + k, 1).reshape(length, lengths[k], -1)[..., 0].T

    matrices = [matrix_of(k, length) for k, length in enumerate(x.shape[-count:])]
    # PyTorch's kernels have special cases for some shapes, so the maps are tried together on the real one.
    image = torch.arange(math.prod(x.shape[-count:]), dtype=torch.float64, device="cpu").sin().view(x.shape[-count:])
    expected = resampled(image[None], lengths)[0]
    for matrix in matrices:
        image = image.movedim(0, -1) @ matrix.T
    if not torch.allclose(image, expected, rtol=0, atol=1e-13):
        return NotImplemented
    for axis, matrix in enumerate(matrices, x.ndim - count):
        node = _weighted_along(node, axis, matrix.numpy())
    return node


def _weighted_along(x: Node, axis: int, matrix: np.ndarray) -> Node:
    """The matrix times each line of `x` along the axis, as a sum over a window of its non-zeros."""
    counts = np.count_nonzero(matrix, 1)[:, None]
    places = np.argsort(matrix == 0, 1, kind="stable")[:, : counts.max()]
    weights = np.take_along_axis(matrix, places, 1)
    places = np.where(weights == 0, places[:, :1], places)  # padding that adds nothing to the pattern
    if places.shape[1] == 1 and (weights == 1).all():
        return views.gather([x], views.addresses(0, x.shape).take(places[:, 0], axis))
    factors = x.graph.constant(torch.from_numpy(weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))))
    return sum_along(views.gather([x], views.addresses(0, x.shape).take(places, axis)) * factors, axis + 1)


add_shortcuts(f"convolution max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d {_RESAMPLINGS}")
