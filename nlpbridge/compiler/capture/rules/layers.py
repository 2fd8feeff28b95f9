"""Rules for the activations, losses, recurrent cells, convolutions and poolings of `torch.nn`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.elementwise import clamp, scaled, square
from nlpbridge.compiler.capture.rules.indexing import padded
from nlpbridge.compiler.capture.rules.reductions import mean, sum_along, variance
from nlpbridge.compiler.capture.rules.site import RULES, Rule, Site, rule, site_rule
from nlpbridge.compiler.capture.torch_internals import names
from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.compiler.shortcuts import Shortcut, shortcuts_of

NO_REDUCTION, MEAN = 0, 1


def _with_shortcut(expand: Rule) -> Rule:
    """The rule, made to note its call as a shortcut to its first result."""

    def noting(site: Site, *args: Any, **kwargs: Any) -> Any:
        nodes = expand(site, *args, **kwargs)
        result, *others = nodes if isinstance(nodes, tuple) else (nodes,)
        at = [k for k, arg in enumerate(args) if isinstance(arg, Tensor)]
        if result is NotImplemented or not result.active or any(args[k].dtype is not torch.float64 for k in at):
            return nodes
        func, fixed = site.func, [None if k in at else arg for k, arg in enumerate(args)]

        def function(*operands: Tensor) -> Tensor:
            values = list(fixed)
            for k, operand in zip(at, operands, strict=True):
                values[k] = operand.contiguous()
            found = func(*values, **kwargs)
            return found[0] if isinstance(found, tuple) else found

        operands = tuple(site.read(args[k]) for k in at)
        if result.kind is Kind.VIEW:  # a later view would read its base directly, and pass the shortcut by
            result = result + 0.0
        if all(operand.order < result.order for operand in operands):
            shortcuts_of(result.graph)[result] = Shortcut(function, operands)
        return result, *others

    return noting


rule("silu")(lambda x: x * call("sigmoid", x))
rule("mish")(lambda x: x * call("tanh", call("softplus", x)))
rule("leaky_relu")(lambda x, negative_slope=0.01: call("where", x > 0.0, x, x * negative_slope))
rule("hardtanh")(lambda x, min_val=-1.0, max_val=1.0: clamp(x, min_val, max_val))
rule("hardswish")(lambda x: x * clamp(x + 3.0, 0.0, 6.0) / 6.0)
rule("log_sigmoid_forward")(lambda x: (-call("softplus", -x), NotImplemented))
rule("tanh_backward")(lambda grad, y: grad * (1.0 - y * y))
rule("sigmoid_backward")(lambda grad, y: grad * (y * (1.0 - y)))


@rule("softplus")
def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    smooth = scaled(call("softplus", scaled(x, beta)), 1 / beta)
    # Past the default threshold, PyTorch's straight line is within 1e-10 of the curve, relatively.
    return smooth if threshold >= 20 else call("where", x * beta > threshold, x, smooth)


@rule("elu")
def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return scaled(call("where", x > 0.0, x, scaled(call("expm1", scaled(x, input_scale)), alpha)), scale)


@rule("gelu")
def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return 0.5 * x * (1.0 + call("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1.0 + call("erf", x * math.sqrt(0.5)))


def _reduce_loss(loss: Node, reduction: int) -> Node:
    return loss if reduction == NO_REDUCTION else mean(loss) if reduction == MEAN else sum_along(loss)


rule("mse_loss")(lambda x, target, reduction=MEAN: _reduce_loss(square(x - target), reduction))


@rule("binary_cross_entropy_with_logits")
def _logistic_loss(x: Node, target: Node, weight: Any = None, pos_weight: Any = None, reduction: int = MEAN) -> Node:
    if pos_weight is None:
        loss = call("softplus", x) - target * x
    else:
        loss = (1.0 - target) * call("softplus", x) + pos_weight * target * call("softplus", -x)
    return _reduce_loss(loss if weight is None else loss * weight, reduction)


@site_rule("nll_loss_forward")
def _likelihood_loss(site: Site, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    scores, labels = site.read(x), views.reshape(site.read(target), (*target.shape, 1))
    classes = site.read(torch.arange(x.shape[-1], device=x.device))
    chosen = call("and", call("eq", labels, classes), call("ne", labels, ignore_index))
    weights = chosen if weight is None else chosen * site.read(weight)
    losses, whole = -sum_along(call("where", chosen, scores * weights, 0.0), -1), sum_along(weights)
    if reduction == NO_REDUCTION:
        return losses, NotImplemented
    return sum_along(losses) / whole if reduction == MEAN else sum_along(losses), whole


def _standardised(x: Node, axes: list[int], eps: float) -> tuple[Node, Node, Node]:
    centre = mean(x, axes, keepdim=True)
    scale = 1.0 / call("sqrt", variance(x, axes, correction=0, keepdim=True) + eps)
    return (x - centre) * scale, centre, scale


@rule("native_layer_norm")
def _layer_norm(x: Node, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    result, centre, scale = _standardised(x, list(range(x.ndim - len(normalized_shape), x.ndim)), eps)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias, centre, scale


def _per_channel(values: Node, x: Node) -> Node:
    return views.reshape(values, (x.shape[1], *[1] * (x.ndim - 2)))


def _scaled_by_channel(x: Node, weight: Any, bias: Any) -> Node:
    x = x if weight is None else x * _per_channel(weight, x)
    return x if bias is None else x + _per_channel(bias, x)


@rule("native_group_norm")
def _group_norm(x: Node, weight: Any, bias: Any, samples: int, _: int, __: int, groups: int, eps: float) -> Any:
    if not x.size:
        return NotImplemented
    rows = views.reshape(x, (samples, groups, x.size // (samples * groups)))
    result, centre, scale = _standardised(rows, [2], eps)
    result = _scaled_by_channel(views.reshape(result, x.shape), weight, bias)
    return result, views.reshape(centre, (samples, groups)), views.reshape(scale, (samples, groups))


@site_rule("native_batch_norm")
def _batch_norm(site: Site, *arguments: Any) -> Any:
    x, weight, bias, centre, spread, training, _, eps = map(site.read, arguments)
    if training:
        return NotImplemented if centre is not None or not x.size else _batch_norm_in_training(site, *arguments)
    if any(statistic.numel() for statistic in site.result[1:]):
        return NotImplemented
    scale = (1.0 if weight is None else weight) / call("sqrt", spread + eps)
    shift = (0.0 if bias is None else bias) - centre * scale
    scale, shift = _per_channel(scale, x), _per_channel(shift, x)
    result = x * scale + shift  # as in PyTorch's kernel, which has no derivative by the statistics
    if result.active:
        shortcuts_of(result.graph)[result] = Shortcut(torch.addcmul, (shift, x, scale))
    return result, *map(site.read, site.result[1:])


@_with_shortcut
def _batch_norm_in_training(site: Site, *arguments: Any) -> Any:
    x, weight, bias, *_, eps = map(site.read, arguments)
    result, centre, scale = _standardised(x, [0, *range(2, x.ndim)], eps)
    return _scaled_by_channel(result, weight, bias), views.flatten(centre), views.flatten(scale)


def _gates(gates: Node, bias: Any, count: int) -> list[Node]:
    gates, width = gates if bias is None else gates + bias, gates.shape[1] // count
    return [views.narrow(gates, 1, k * width, width) for k in range(count)]


# On a GPU, a recurrent layer's step is one of these two. The last result is a workspace for its fused backward pass.
@rule("_thnn_fused_lstm_cell")
def _lstm_cell(of_input: Node, of_hidden: Node, cell: Node, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = of_input + of_hidden
    admit, keep, candidate, emit = _gates(gates if input_bias is None else gates + input_bias, hidden_bias, 4)
    cell = call("sigmoid", keep) * cell + call("sigmoid", admit) * call("tanh", candidate)
    return call("sigmoid", emit) * call("tanh", cell), cell, NotImplemented


@rule("_thnn_fused_gru_cell")
def _gru_cell(of_input: Node, of_hidden: Node, hidden: Node, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    inputs, hiddens = _gates(of_input, input_bias, 3), _gates(of_hidden, hidden_bias, 3)
    reset, keep = (call("sigmoid", inputs[k] + hiddens[k]) for k in (0, 1))
    candidate = call("tanh", inputs[2] + reset * hiddens[2])
    return candidate + keep * (hidden - candidate), NotImplemented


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


for _name in names(
    "convolution max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d native_layer_norm "
    "native_group_norm _softmax _safe_softmax _log_softmax gelu silu mish elu leaky_relu hardtanh hardswish"
):
    RULES[_name] = _with_shortcut(RULES[_name])
