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
from nlpbridge.compiler.capture.rules.site import Site, rule, site_rule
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


def _per_axis(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


def _windows(
    x: Node, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], fill: float
) -> Node:
    """The sliding windows over the last axes, with shape (*leading, *kernel, *positions)."""
    count = len(kernel)
    stride, padding, dilation = (_per_axis(values, count) for values in (stride, padding, dilation))
    x = padded(x, [side for amount in reversed(padding) for side in (amount, amount)], fill)
    entry_strides = views.row_major(x.shape)
    spans = zip(x.shape[-count:], kernel, stride, dilation, strict=True)
    positions = [(length - gap * (size - 1) - 1) // hop + 1 for length, size, hop, gap in spans]
    within, between = ([a * b for a, b in zip(entry_strides[-count:], by, strict=True)] for by in (dilation, stride))
    return views.view(x, (*x.shape[:-count], *kernel, *positions), [*entry_strides[:-count], *within, *between], 0)


@rule("convolution")
def _convolution(
    x: Node, weight: Node, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any, groups: int
) -> Any:
    """One matrix product per group, of the filters with all windows of all samples."""
    if transposed:
        return NotImplemented
    count, samples, filters = weight.ndim - 2, x.shape[0], weight.shape[0]
    windows = _windows(x, weight.shape[2:], stride, padding, dilation, 0.0)
    positions = windows.shape[-count:]
    columns = views.permute(windows, [*range(1, 2 + count), 0, *range(2 + count, windows.ndim)])
    columns = views.reshape(columns, (groups, weight.size // filters, samples * math.prod(positions)))
    result = algebra.matrix_product(views.reshape(weight, (groups, filters // groups, columns.shape[1])), columns)
    result = views.permute(views.reshape(result, (filters, samples, *positions)), [1, 0, *range(2, 2 + count)])
    return result if bias is None else result + views.reshape(bias, (filters, *[1] * count))


@site_rule("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(
    site: Site, x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> Any:
    if ceil:
        return NotImplemented
    count = 2 if "2d" in site.name else 3
    windows = _windows(site.read(x), _per_axis(kernel, count), stride or kernel, padding, dilation, -math.inf)
    largest = algebra.fold("maximum", windows, range(x.ndim - count, x.ndim))
    return views.reshape(largest, site.result[0].shape), NotImplemented


@site_rule("avg_pool2d", "avg_pool3d")
def _average_pool(site: Site, x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), *options: Any) -> Any:
    if options:
        return NotImplemented
    count = 2 if "2d" in site.name else 3
    windows = _windows(site.read(x), _per_axis(kernel, count), stride or kernel, padding, (1,), 0.0)
    return mean(windows, range(x.ndim - count, x.ndim))


@site_rule(*_RESAMPLINGS.split(), *_NEAREST_EXACT.split())
def _resample(site: Site, x: Tensor, lengths: Sequence[int], *options: Any) -> Any:
    """Each is a linear map along one axis after another. Running it on unit vectors shows that map's weights."""
    count, node = len(lengths), site.read(x)
    if not (x.is_floating_point() and site.result.numel()) or max(*lengths, *x.shape[-count:]) > LONGEST_RESAMPLED:
        return NotImplemented

    def resampled(images: Tensor, lengths: Sequence[int]) -> Tensor:
        return site.func(images[:, None].to(x.device).contiguous(), lengths, *options)[:, 0].cpu()

    def matrix_of(k: int, length: int) -> Tensor:
        """The other axes are short, and the unit vectors constant along them."""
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
