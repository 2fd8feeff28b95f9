"""Calls that PyTorch would differentiate wrongly or only once, replaced by ones with the same values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nlpbridge.pytorch.corrections import indices, matrices, zeros
from nlpbridge.pytorch.corrections.scope import is_left_to_autograd
from nlpbridge.pytorch.precision import holds_tensors

Rewrite = Callable[..., Any]

# cuDNN's kernels for these have no second derivative, and no formula that would show their pattern.
AVOIDING_CUDNN = ("lstm", "gru", "rnn_tanh", "rnn_relu", "grid_sample", "grid_sampler")


def _stacked(data: Any, device: torch.device) -> Tensor:
    if isinstance(data, Tensor):
        return (data.reshape(()) if data.numel() == 1 else data).to(device)
    if not isinstance(data, list | tuple):
        return torch.as_tensor(data, dtype=torch.float64 if isinstance(data, float) else None, device=device)
    return torch.stack([_stacked(item, device) for item in data])


def _from_data(func: Any, data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor([x[0], x[1]])` would copy the values and lose their history."""
    if not holds_tensors(data) or (isinstance(data, Tensor) and func.__name__ != "tensor"):
        return func(data, *args, **kwargs)
    device = kwargs.get("device")
    if isinstance(data, Tensor):
        result = data.clone()
    else:  # PyTorch puts a list on the default device, wherever its items are
        result = _stacked(data, torch.get_default_device() if device is None else device)
    result = result.to(dtype=args[0] if args else kwargs.get("dtype"), device=device)
    return result.requires_grad_() if kwargs.get("requires_grad") else result


def _new_tensor(func: Any, like: Tensor, data: Any, **kwargs: Any) -> Tensor:
    if not holds_tensors(data):
        return func(like, data, **kwargs)
    return _from_data(torch.tensor, data, **{"dtype": like.dtype, "device": like.device, **kwargs})


def _full(func: Any, size: Any, fill_value: Any, **kwargs: Any) -> Tensor:
    if not isinstance(fill_value, Tensor):
        return func(size, fill_value, **kwargs)
    return fill_value.to(dtype=kwargs.get("dtype"), device=kwargs.get("device")).expand(size).clone()


def _full_like(func: Any, input: Tensor, fill_value: Any, **kwargs: Any) -> Tensor:
    if not isinstance(fill_value, Tensor):
        return func(input, fill_value, **kwargs)
    return _full(func, input.shape, fill_value, **{"dtype": input.dtype, "device": input.device, **kwargs})


def _linspace(func: Any, start: Any, end: Any, steps: int, **kwargs: Any) -> Tensor:
    ends = [side for side in (start, end) if isinstance(side, Tensor)]
    if not ends:
        return func(start, end, steps, **kwargs)
    share = torch.linspace(0, 1, steps, dtype=torch.float64, device=ends[0].device)
    return (start * (1 - share) + end * share).to(dtype=kwargs.get("dtype"), device=kwargs.get("device"))


def _cdist(func: Any, x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    return zeros.euclidean(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _pdist(func: Any, input: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return zeros.euclidean(input[first] - input[second], p, -1)


def _unfused_attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        return func(*args, **kwargs)


def is_on_a_device(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor) and not value.is_cpu for value in (*args, *kwargs.values()))


def _without_cudnn(func: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_on_a_device(args, kwargs):
        return func(*args, **kwargs)
    with torch.backends.cudnn.flags(enabled=False):
        return func(*args, **kwargs)


def _batch_norm(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """In training mode the running statistics play no part in the result, and must not be updated."""
    if func is torch.nn.functional.batch_norm and kwargs.get("training"):
        args = (args[0], None, None, *args[3:])
    return func(*args, **kwargs)


def _instance_norm(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    if func is torch.nn.functional.instance_norm and kwargs.get("use_input_stats"):
        kwargs = {**kwargs, "running_mean": None, "running_var": None}
    return func(*args, **kwargs)


def _converting_reduction(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Autograd fails on a sum whose dtype turns complex numbers into real ones, or the reverse."""
    dtype = kwargs.get("dtype")
    if args and dtype in (torch.float64, torch.complex128) and args[0].is_complex() != dtype.is_complex:
        args = (args[0].to(dtype) if dtype.is_complex else args[0].real, *args[1:])
    return func(*args, **kwargs)


def _view_as_real(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Its backward pass fails on an adjoint with an odd storage offset, as a slice may have. So that is copied."""
    result = func(*args, **kwargs)
    if is_left_to_autograd(result):
        result.register_hook(lambda adjoint: None if adjoint is None else adjoint.clone())
    return result


def _weight_norm(func: Any, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel's backward pass takes the norm for a constant, so its second derivative is wrong."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _triangle(matrix: Tensor, upper: bool, offset: int = 0) -> Tensor:
    return matrix.triu(offset) if upper else matrix.tril(-offset)


def _reading_a_triangle(position: int, symmetric: bool) -> Rewrite:
    """These read one triangle of a matrix, but PyTorch gives the other one a derivative too."""

    def rewrite(func: Any, *args: Any, **kwargs: Any) -> Any:
        if func.__name__ == "linalg_pinv" and not (kwargs.get("hermitian") or args[2:3] == (True,)):
            return func(*args, **kwargs)
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        key = next(key for key in (position, "input2", "L", "A", "input") if key in arguments)
        flags = [arguments.get(name) for name in (position + 1, "upper", "UPLO")]
        matrix, upper = arguments[key], any(flag is True or flag in ("U", "u") for flag in flags)
        if matrix.ndim >= 2 and matrix.shape[-1] == matrix.shape[-2]:
            read = _triangle(matrix, upper)
            arguments[key] = read + _triangle(matrix, upper, 1).mH if symmetric else read
        return func(*[arguments.pop(k) for k in range(len(args))], **arguments)

    return rewrite


REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys(
        ("cholesky", "linalg_cholesky", "linalg_cholesky_ex", "linalg_eigh", "linalg_eigvalsh", "linalg_pinv"),
        _reading_a_triangle(0, symmetric=True),
    ),
    "cholesky_inverse": _reading_a_triangle(0, symmetric=False),
    "cholesky_solve": _reading_a_triangle(1, symmetric=False),
    **dict.fromkeys(("tensor", "as_tensor", "asarray"), _from_data),
    **dict.fromkeys(("abs", "absolute", "hypot"), zeros.magnitude),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm"), zeros.norm),
    "clamp": zeros.clamp,
    **dict.fromkeys(("sinc", "special_sinc"), zeros.sinc),
    **dict.fromkeys(("xlogy", "special_xlogy", "special_xlog1py"), zeros.logarithm_times),
    "sqrt": zeros.square_root,
    "pow": zeros.power,
    **dict.fromkeys(("std", "std_mean"), zeros.deviation),
    "dist": zeros.distance,
    "pairwise_distance": zeros.pairwise_distance,
    **{name + in_place: indices.overwrite for name in indices.WRITES for in_place in ("", "_")},
    "__setitem__": indices.assign,
    **dict.fromkeys(("embedding", "embedding_bag"), indices.embedding),
    **dict.fromkeys(("det", "linalg_det"), matrices.determinant),
    "linalg_qr": matrices.qr,
    **dict.fromkeys(("sum", "mean"), _converting_reduction),
    "view_as_real": _view_as_real,
    "_weight_norm": _weight_norm,
    "new_tensor": _new_tensor,
    "full": _full,
    "full_like": _full_like,
    "linspace": _linspace,
    "cdist": _cdist,
    "pdist": _pdist,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "__deepcopy__": lambda func, tensor, memo: (
        func(tensor, memo) if isinstance(tensor, torch.nn.Parameter) else tensor.clone()
    ),
    **dict.fromkeys(("scaled_dot_product_attention", "multi_head_attention_forward"), _unfused_attention),
    **dict.fromkeys(AVOIDING_CUDNN, _without_cudnn),
}
