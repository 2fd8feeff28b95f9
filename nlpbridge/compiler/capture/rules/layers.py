"""Rules for the activations, losses, normalisations and recurrent cells of `torch.nn`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.elementwise import clamp, scaled, square
from nlpbridge.compiler.capture.rules.reductions import mean, sum_along, variance
from nlpbridge.compiler.capture.rules.shortcuts import add_shortcuts, with_shortcut
from nlpbridge.compiler.capture.rules.site import Site, rule, site_rule
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Node, Shortcut
from nlpbridge.compiler.ir.symbolic import call

NO_REDUCTION, MEAN = 0, 1


rule("silu")(lambda x: x * call("sigmoid", x))
rule("mish")(lambda x: x * call("tanh", call("softplus", x)))
rule("leaky_relu")(lambda x, negative_slope=0.01: call("where", x > 0.0, x, x * negative_slope))
rule("_prelu_kernel")(lambda x, slope: call("where", x > 0.0, x, x * slope))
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
        result.graph.shortcuts[result] = Shortcut(torch.addcmul, (shift, x, scale))
    return result, *map(site.read, site.result[1:])


@with_shortcut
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


add_shortcuts(
    "native_layer_norm native_group_norm _softmax _safe_softmax _log_softmax gelu silu mish elu leaky_relu hardtanh "
    "hardswish _prelu_kernel"
)
