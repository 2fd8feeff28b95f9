"""Operations that PyTorch runs differently on CUDA. Those with no CPU kernel follow RNN.cu and GridSampler.cpp."""

import torch

aten = torch.ops.aten
BILINEAR = ZEROS = 0


def biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (biased(input_gates, input_bias) + biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(by_hidden, by_cell, old_cell, cell, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    by_hidden = torch.zeros_like(cell) if by_hidden is None else by_hidden
    by_cell = by_hidden * o * (1 - cell.tanh() ** 2) + (0 if by_cell is None else by_cell)
    by_gates = [by_cell * g * i * (1 - i), by_cell * old_cell * f * (1 - f), by_cell * i * (1 - g * g)]
    by_gates = torch.cat([*by_gates, by_hidden * cell.tanh() * o * (1 - o)], 1)
    return by_gates, by_cell * f, by_gates.sum(0)


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    ours, theirs = biased(input_gates, input_bias).chunk(3, 1), biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    n = (ours[2] + r * theirs[2]).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, theirs[2]], 1)


def gru_cell_backward(adjoint, workspace, has_bias):
    r, z, n, hidden, hidden_n = workspace.chunk(5, 1)
    by_z, by_n = adjoint * (hidden - n) * z * (1 - z), adjoint * (1 - z) * (1 - n * n)
    by_r = by_n * hidden_n * r * (1 - r)
    by_input, by_hidden = torch.cat([by_r, by_z, by_n], 1), torch.cat([by_r, by_z, by_n * r], 1)
    return by_input, by_hidden, adjoint * z, by_input.sum(0), by_hidden.sum(0)


def grid_sampler(image, grid, interpolation, padding, align_corners):
    if image.ndim == 5:
        return aten.grid_sampler_3d(image, grid, interpolation, padding, align_corners)
    if torch.backends.cudnn.enabled and (interpolation, padding, align_corners) == (BILINEAR, ZEROS, True):
        return aten.cudnn_grid_sampler(image, grid)
    return aten.grid_sampler_2d(image, grid, interpolation, padding, align_corners)


def cudnn_grid_sampler(image, grid):
    return aten.grid_sampler_2d(image, grid, BILINEAR, ZEROS, True)


def cudnn_grid_sampler_backward(image, grid, adjoint):
    return aten.grid_sampler_2d_backward(adjoint, image, grid, BILINEAR, ZEROS, True, [True, True])


def written(target, read, values, accumulate=False):
    """On CUDA, writes to one place race. Here the first wins, where on the CPU the last does."""
    places = read(torch.arange(target.numel(), device=target.device).view(target.shape))
    values = values.to(target.device).reshape(values.shape[max(0, values.ndim - places.ndim) :]).expand(places.shape)
    places, values, flat = places.reshape(-1), values.reshape(-1), target.reshape(-1)
    if accumulate or not len(places):
        return flat.index_add(0, places, values).view(target.shape)
    turns = torch.arange(len(places), device=target.device)
    first = turns.new_full(flat.shape, -1).scatter_reduce(0, places, turns, "amin", include_self=False)
    return torch.where(first < 0, flat, values[first]).view(target.shape)


def index_put_(target, indices, values, accumulate=False, unsafe=False):
    return target.copy_(written(target, lambda numbered: aten.index(numbered, indices), values, accumulate))


def put_(target, index, source, accumulate=False):
    return target.copy_(written(target, lambda numbered: numbered.take(index), source.reshape(index.shape), accumulate))


def scatter(target, dim, index, source):
    return written(target, lambda numbered: numbered.gather(dim, index), source[tuple(map(slice, index.shape))])


def index_copy(target, dim, index, source):
    return written(target, lambda numbered: numbered.index_select(dim, index), source)


def register(library):
    library.impl("_thnn_fused_lstm_cell", lstm_cell, "PrivateUse1")
    library.impl("_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward, "PrivateUse1")
    library.impl("_thnn_fused_gru_cell", gru_cell, "PrivateUse1")
    library.impl("_thnn_fused_gru_cell_backward", gru_cell_backward, "PrivateUse1")
    library.impl("grid_sampler", grid_sampler, "AutogradPrivateUse1")
    library.impl("cudnn_grid_sampler", cudnn_grid_sampler, "PrivateUse1")
    library.impl("cudnn_grid_sampler_backward", cudnn_grid_sampler_backward, "PrivateUse1")
    for name, kernel in {
        "_index_put_impl_": index_put_,
        "put_": put_,
        "scatter.src": scatter,
        "index_copy": index_copy,
    }.items():
        library.impl(name, kernel, "PrivateUse1")
