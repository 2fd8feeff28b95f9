"""Networks with normalisation, attention and convolutions: their cuts, their routes, and their derivatives."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional

import nlpbridge as nb
from nlpbridge.compiler.autodiff import triplets
from nlpbridge.compiler.stages.dense import forward_mode, hessian, sparsity
from tests.compiler.checks import assert_close, assert_matches_autograd, check, problem_of, random, taking


def fixed(*layers):
    net, generator = nn.Sequential(*layers).double().eval().requires_grad_(False), torch.Generator().manual_seed(0)
    for tensor in (*net.parameters(), *net.buffers()):
        if tensor.is_floating_point():
            spread = (3 / tensor[0].numel()) ** 0.5
            tensor.uniform_(*((-spread, spread) if tensor.ndim > 1 else (0.5, 1.5)), generator=generator)
    return net


def stages_of(problem):
    return [(own.height, own.width) for own in problem._instance.model.capture.compilation.engine.stages]


def normalised(norm, width=160):
    hidden = [part for _ in range(2) for part in (norm(width), nn.Tanh(), nn.Linear(width, width))]
    return fixed(nn.Linear(2, width), *hidden, nn.Linear(width, 1))


def transformer(width=64, **options):
    return fixed(nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, "gelu", batch_first=True, **options))


def convolutional(activation=nn.ReLU):
    return fixed(
        *(nn.Conv2d(2, 8, 3, 1, 1), nn.BatchNorm2d(8), activation(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 64, 3, 1, 1, bias=False), activation(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(1024, 4)),
    )


@pytest.mark.parametrize(("norm", "rows"), [(nn.LayerNorm, 1), (nn.RMSNorm, 3), (lambda n: nn.GroupNorm(4, n), 2)])
def test_a_normalisation_layer_on_few_rows_does_not_cut_a_network(norm, rows):
    problem = check(normalised(norm), random(rows, 2), random(rows, 2, seed=1))
    assert stages_of(problem) == [(rows, 2 * rows)]
    assert len(problem.hessianstructure()[0]) == 3 * rows


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_on_few_tokens_is_one_stage(norm_first):
    net, embedding = transformer(norm_first=norm_first), random(2, 64)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # for autograd's Hessian
        problem = check(lambda x: net(x @ embedding)[..., 0], random(1, 3, 2))
    assert stages_of(problem) == [(3, 6)]


def test_long_scalar_work_between_two_products_stays_native():
    weight = random(150, 150) / 12

    def rows(x):
        hidden = (x * weight[0]).tanh() @ weight
        gain = hidden.mean()
        for _ in range(300):
            gain = gain.sin()
        return ((hidden * gain) @ weight).sum()

    assert len(stages_of(nb.Problem(rows, 0.3))) == 2


SHORTCUTS = {
    "convolution": lambda x: functional.conv2d(x, x[:, :2, :2, :3].sin(), x[0, 0, 0, :2], (2, 1), 1, (1, 2), 2),
    "convolution 1d": lambda x: functional.conv1d(x[:, :, 0], random(3, 4, 2), padding=1).flatten(1),
    "transposed": lambda x: functional.conv_transpose2d(
        x, x[0, :, :2, :3, None].sin() * random(2), x[0, :, 0, 0], (2, 3), (1, 2), (1, 0), 2, (1, 2)
    ),
    "transposed 1d": lambda x: functional.conv_transpose1d(
        x[:, :, 0], random(4, 2, 2), stride=3, padding=2, output_padding=2
    ),
    "partial windows": lambda x: (
        functional.max_pool2d(x, 2, 2, ceil_mode=True) * functional.avg_pool2d(x, 2, 2, ceil_mode=True)
    ),
    "other divisors": lambda x: (
        functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
        * functional.avg_pool3d(x, 3, 1, 1, divisor_override=2)
    ),
    "pools": lambda x: functional.max_pool2d(x, 3, 1, 1) * functional.avg_pool2d(x.sin(), 3, 1, 1),
    "pools 3d": lambda x: functional.max_pool3d(x, 2, 1) * functional.avg_pool3d(x.sin(), 2, 1),
    "norms": lambda x: functional.group_norm(functional.layer_norm(x.mT, (3,)), 2, x[0, :, 0, 0], random(4)),
    "batch norm": lambda x: functional.batch_norm(x, random(4), random(4).exp(), x[1, :, 0, 0]),
    "instance norm": lambda x: functional.instance_norm(x, weight=x[0, :, 0, 0]) * functional.hardswish(3 * x),
    "batch statistics": lambda x: functional.batch_norm(x, None, None, random(4), x[1, :, 0, 0], training=True),
    "nearest": lambda x: (
        functional.interpolate(x, (5, 3)) * functional.interpolate(x.sin(), (5, 3), mode="nearest-exact")
    ),
    "linear": lambda x: functional.interpolate(x[0], scale_factor=1.7, mode="linear", align_corners=True),
    "bilinear": lambda x: functional.interpolate(x, scale_factor=(2.2, 1.3), mode="bilinear"),
    "trilinear": lambda x: functional.interpolate(x[None], (3, 2, 4), mode="trilinear"),
    "bicubic": lambda x: functional.interpolate(x, scale_factor=(1.5, 0.6), mode="bicubic"),
    "antialiased": lambda x: functional.interpolate(x, scale_factor=(0.7, 1.3), mode="bilinear", antialias=True),
    "adaptive": lambda x: functional.adaptive_avg_pool2d(x[0], (2, 3)) * functional.adaptive_avg_pool3d(x, (4, 2, 3)),
    "prelu": lambda x: functional.prelu(x, x[0, :, 0, 0]),
    "softmax": lambda x: x.softmax(1) * x.log_softmax(-1),
    "activations": lambda x: functional.gelu(x) * functional.silu(x) + functional.mish(x) * functional.elu(x, 0.5),
    "kinks": lambda x: functional.leaky_relu(x, 0.2) * functional.relu6(4 * x) + functional.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_shortcut_has_the_derivatives_of_its_expansion(name):
    for route in ("swept", "device"):
        check(SHORTCUTS[name], random(2, 4, 3, 4), route=route)


WINDOWED = {
    "transposed": (lambda x: functional.conv_transpose2d(x, random(3, 1, 2, 2), stride=2), 4 * 5 * 7 * 3),
    "partial windows": (lambda x: functional.max_pool2d(x, 2, ceil_mode=True), 3 * 5 * 7),
    "upsampling": (
        lambda x: functional.interpolate(x, (9, 7), mode="bilinear", align_corners=True),
        3 * (5 + 4 * 2) * 7,
    ),
    "channels": (lambda x: functional.adaptive_max_pool2d(x, 2), 3 * 4 * 5 * 7),
    "median": (lambda x: x.median(2).values, 3 * 5 * 7),
    "kth value": (lambda x: x.kthvalue(2, 1, keepdim=True).values.sin(), 3 * 5 * 7),
}


@pytest.mark.parametrize("name", WINDOWED)
def test_a_result_depends_on_its_own_window_or_line(name):
    rows, entries = WINDOWED[name]
    assert len(check(rows, random(1, 3, 5, 7)).jacobianstructure()[0]) == entries


def test_a_margin_of_a_convolutional_network_takes_one_call_of_each_kernel():
    net, x = convolutional(), random(1, 2, 16, 16)

    def margin(x):
        logits = net(x)[0]
        return logits[1] - 2 * logits[3]

    problem = nb.Problem(None, x, constraints=nb.Constraint(margin, lower=0))
    problem.jacobianstructure()
    with torch.profiler.profile(acc_events=True) as profile:
        value, jacobian = problem.constraints(problem.x0 + 0.1), problem.jacobian(problem.x0 + 0.1)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["aten::convolution"], calls["aten::convolution_backward"]) == (2, 2)
    assert_close(value, margin(x + 0.1))
    assert_close(jacobian, torch.func.grad(margin)(x + 0.1).reshape(-1))
    assert len(problem.hessianstructure()[0]) == 0


def test_large_moves_and_a_network_in_a_loop_keep_pytorchs_kernels():
    first, second = fixed(nn.Conv2d(4, 16, 3, 1, 1), nn.Tanh()), fixed(nn.Conv2d(20, 2, 3), nn.Tanh())

    def loss(x):
        coarse = functional.interpolate(functional.avg_pool2d(first(x), 2), scale_factor=2, mode="bilinear")
        return second(functional.pad(torch.cat([x, coarse], 1), (1, 1, 1, 1), "reflect")).mean()

    def total(x):
        return sum(loss(x * k) for k in (1, 2, 3))

    x = random(1, 4, 32, 32)
    problem = nb.Problem(total, x + 0.1)
    with torch.profiler.profile(acc_events=True) as profile:
        gradient = problem.gradient(x.numpy().reshape(-1))
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["aten::convolution"], calls["aten::upsample_bilinear2d"]) == (6, 3)
    assert "aten::index_select" not in calls
    assert_close(gradient, torch.func.grad(total)(x).reshape(-1))


def test_the_curved_loss_of_a_piecewise_linear_network_stays_outside_its_stage():
    net = convolutional()
    problem = nb.Problem(None, random(1, 2, 16, 16), constraints=nb.Constraint(lambda x: net(x).logsumexp(1), upper=1))
    assert stages_of(problem) == [(4, 512)]


MATRIX = torch.diag(random(12)) + torch.diag(random(11), 1)
REACHES = {
    "windows": lambda x: functional.conv2d(x.view(1, 2, 6, 6), random(2, 1, 2, 3), None, 2, 1, groups=2).tanh(),
    "products": lambda x: x.view(6, 3, 4)[:3] @ x.view(6, 4, 3)[3:].sin(),
    "sums": lambda x: x.view(6, 12).cumsum(1)[:, ::5] * x.view(6, 12)[:, :2].sum(1, keepdim=True).roll(1),
    "sparse": lambda x: MATRIX.to_sparse() @ x.view(12, 6).sin() * x[:6].floor(),
    "no rule": lambda x: torch.cat([x.view(8, 9)[::2].logcumsumexp(1).flatten(), x[:2].expand(40, 2).flatten()]),
}


@pytest.mark.parametrize("name", REACHES)
def test_a_pattern_found_backwards_is_within_the_one_found_forwards(name, monkeypatch):
    rows, x = REACHES[name], random(72)
    with taking("device"):
        forwards = problem_of(rows, x).jacobianstructure()
        monkeypatch.setattr(sparsity, "MAX_COLUMNS", 0)
        problem = problem_of(rows, x)
        assert set(zip(*problem.jacobianstructure(), strict=True)) <= set(zip(*forwards, strict=True))
        found = problem.jacobian_matrix(x.numpy()).toarray()
    assert_close(found, torch.autograd.functional.jacobian(lambda x: rows(x).reshape(-1), x))


def test_a_nan_in_an_ignored_branch_of_a_network_is_kept_out():
    weight = random(150, 150) / 12

    def rows(x, safe=False):
        hidden = functional.gelu((x @ weight[:2]) @ weight)
        return torch.where(hidden > 0, (hidden.abs() if safe else hidden).sqrt(), 0.0).sum(1)

    x = random(2, 2)
    expected = torch.func.grad(lambda x: rows(x, safe=True).sin().sum())(x)
    assert_close(problem_of(rows, x).gradient(x.numpy().reshape(-1)), expected.reshape(-1))


def test_a_hessian_turns_to_backward_passes_when_memory_is_short_and_keeps_its_blocks(monkeypatch, caplog):
    monkeypatch.setattr(forward_mode, "FEW_TANGENTS", 0)
    monkeypatch.setattr(hessian, "ENTRIES_AT_ONCE", 7)
    monkeypatch.setattr(triplets, "memory_at_hand", lambda: 20_000)
    net, x = normalised(nn.LayerNorm), random(5, 2)
    problem = problem_of(net, x)
    with caplog.at_level(logging.DEBUG, "nlpbridge"):
        assert_matches_autograd(problem, net, x)
    assert "Hessian by backward passes, as tangents take" in caplog.text
    assert len(problem.hessianstructure()[0]) == 3 * 5


def test_the_hessian_of_a_large_network_is_refused_before_any_tangent_is_planned(monkeypatch):
    net = fixed(nn.Conv2d(1, 48, 2, 2), nn.AvgPool2d(50), nn.Tanh())
    problem = nb.Problem(lambda x: net(x).sum(), random(1, 1, 100, 100))
    monkeypatch.setattr(forward_mode, "tangent_of", None)
    with pytest.raises(nb.ModelError, match="at least 50,000,000 entries.*limited-memory"):
        problem.hessianstructure()
