"""Operations without a rule: each becomes an opaque node, which autograd differentiates on its own arguments.

Nothing is known of such an operation's pattern but which blocks are independent. `eigh` of a (100, 5, 5) tensor is
100 of them, so its Jacobian is block diagonal, and one backward pass gives a row of every block.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.site import CallTemplate, Site
from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.functions.gradcheck import Gradcheck, describe_call
from nlpbridge.pytorch import torch_internals
from nlpbridge.pytorch.corrections import indices, matrices
from nlpbridge.pytorch.device_indices import require_in_range
from nlpbridge.pytorch.faults import NotCapturable
from nlpbridge.pytorch.precision import tensors_in
from nlpbridge.pytorch.torch_internals import names

logger = logging.getLogger(__name__)

# Operations on the last two axes of their first argument, and on the like axes of any other.
_PER_MATRIX = names(
    "_linalg_solve_ex _linalg_det _linalg_slogdet _linalg_eigh _linalg_svd _linalg_eigvals linalg_eig linalg_qr "
    "linalg_cholesky_ex linalg_inv_ex linalg_pinv linalg_matrix_exp linalg_solve_triangular linalg_lu_factor_ex "
    "linalg_lu cholesky cholesky_solve cholesky_inverse triangular_solve"
)
# Operations on each sample or channel of their first argument, with the axis at which the independent ones end.
_PER_SAMPLE = {
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), 1),
    **dict.fromkeys(("max_pool2d_with_indices", "adaptive_max_pool2d"), -2),
    **dict.fromkeys(("max_pool3d_with_indices", "adaptive_max_pool3d", "_adaptive_avg_pool3d"), -3),
}
# Operations along some axes, with the position and default of the argument that names them.
_ALONG_AXES = {
    **dict.fromkeys(("sort", "cummax", "cummin", "logcumsumexp", "_logcumsumexp"), (1, -1)),
    **dict.fromkeys(("median", "nanmedian", "mode", "_fft_r2c", "_fft_c2c", "_fft_c2r", "gather"), (1, -1)),
    **dict.fromkeys(("topk", "kthvalue"), (2, -1)),
}
ORDERING = names("sort topk cummax cummin median nanmedian kthvalue mode")
INDEXING = names("gather index index_select take embedding index_put scatter scatter_add index_add")
_TRANSFORMS = names("_fft_r2c _fft_c2c _fft_c2r")
COUPLING = _PER_MATRIX | _TRANSFORMS  # their blocks really are dense
_PIECEWISE_LINEAR = ORDERING | INDEXING | {name for name in _PER_SAMPLE if "max_pool" in name}
_LINEAR = _TRANSFORMS | {"_adaptive_avg_pool3d"}
_STEP_FUNCTIONS = names("argmax argmin searchsorted bucketize")
# These are never decomposed. They also get no gradcheck, which would fail falsely at ties and ill-conditioned matrices.
_KEPT_WHOLE = _PER_MATRIX | _PIECEWISE_LINEAR | _LINEAR | _STEP_FUNCTIONS | {*_PER_SAMPLE, *_ALONG_AXES}
# Except where an older PyTorch lacks the second derivative, which only a gradcheck would report.
_TRUSTED = _KEPT_WHOLE - names("" if torch_internals.GRID_SAMPLE_HAS_HESSIAN else "grid_sampler_2d grid_sampler_3d")
# A capture runs with gradients off, where PyTorch picks variants that have no derivative. These are the ones that do.
_DIFFERENTIABLE_VARIANTS = {torch.ops.aten._embedding_bag_forward_only.default: torch.ops.aten._embedding_bag.default}


def may_decompose(site: Site) -> bool:
    if site.name == "grid_sampler_2d":  # a look-up in a fixed image, whose formula shows each point to be independent
        return not site.read(site.args[0]).active
    return site.name not in _KEPT_WHOLE


def _arguments(site: Site) -> tuple[Sequence[Any], dict[str, Any]]:
    """The call's arguments, changed where its derivative needs results that were not asked for."""
    args = list(site.args)
    if site.name == "_linalg_eigh":
        return [args[0], args[1] if len(args) > 1 else "L", True], {}
    if site.name == "_linalg_svd" and not (args[2] if len(args) > 2 else True):
        return [args[0], False, True], site.kwargs
    if site.name == "embedding":  # its options only falsify the gradient
        return args[:2], {}
    return args, site.kwargs


def _transform_without_repeats(func: Any, signal: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With MKL 2025, PyTorch 2.8 refuses a stride of 0, which the engine's operands and adjoints often have."""
    result = func(signal.contiguous(), *args, **kwargs)
    if result.requires_grad:
        result.register_hook(lambda adjoint: None if adjoint is None else adjoint.contiguous())
    return result


def _corrected_call(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The call, with the corrections that the eager engine gets from rewrites.py."""
    if name == "_linalg_det":
        return matrices.determinant(torch.linalg.det, *args), *func(args[0].detach())[1:]
    if name in _TRANSFORMS:
        return _transform_without_repeats(func, *args, **kwargs)
    return func(*indices.corrected_operation(name, args, kwargs), **kwargs)


def _independence(site: Site, tensors: list[Tensor], active: list[int], result: Tensor) -> tuple[list[int], int]:
    """Axes to move last, and how many leading axes then hold independent blocks."""
    first = site.args[0]
    if site.name in _PER_MATRIX:
        count, ranks = first.ndim - 2, [tensor.ndim for tensor in tensors]
        if site.name == "_linalg_solve_ex" and (ranks[1] == 1 or tensors[1].shape == first.shape[:-1]):
            ranks[1] += 1  # vectors; any other right side is a matrix, whose batch broadcasts
        if max(ranks) > first.ndim or any(ranks[k] != first.ndim for k in active):
            return [], 0
    elif site.name in _PER_SAMPLE and active == [0]:
        count = _PER_SAMPLE[site.name] % first.ndim
    elif site.name in _ALONG_AXES and active == [0] and result.ndim > 0:
        position, default = _ALONG_AXES[site.name]
        dim = site.args[position] if len(site.args) > position else site.kwargs.get("dim", default)
        moved = [axis % first.ndim for axis in ([dim] if isinstance(dim, int) else dim)]
        others = [axis for axis in range(first.ndim) if axis not in moved]
        are_kept = result.ndim < first.ndim or all(first.shape[axis] == result.shape[axis] for axis in others)
        return (moved, len(others)) if are_kept else ([], 0)
    else:
        return [], 0
    return [], count if all(tensors[k].shape[:count] == result.shape[:count] for k in active) else 0


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.to(torch.float64)


def _from_real(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(tensor.clone(memory_format=torch.contiguous_format))
    return tensor.to(dtype)


def _operation_gradcheck(
    subject: str, function: Callable[..., Tensor], tensors: list[Tensor], active: list[int]
) -> Gradcheck:
    """A check of one operation. PyTorch silently gives some no derivative, and an extension's may be wrong."""
    passive = {k: _as_real(tensor).clone() for k, tensor in enumerate(tensors) if k not in active}

    def values(leaves: Sequence[Tensor]) -> Tensor:
        operands = passive | dict(zip(active, leaves, strict=True))
        return function(*(operands[k] for k in sorted(operands)))

    return Gradcheck(subject, values, [_as_real(tensors[k]) for k in active])


def without_rule(site: Site, number: int, user: str, gradchecks: dict[Any, Gradcheck]) -> Node:
    """The node for the call's result with this `number`, in the user's function named `user`.

    `gradchecks` holds that function's checks, one for each result of each operation, however often it is called.
    """
    func, name = _DIFFERENTIABLE_VARIANTS.get(site.func, site.func), site.name
    if torch.Tag.dynamic_output_shape in func.tags and name != "index":
        raise NotCapturable(f"calls {name}, whose result has a shape that varies; use torch.where")
    args, kwargs = _arguments(site)
    arguments, tensors = CallTemplate(args, kwargs), list(tensors_in([args, list(kwargs.values())]))
    if any(tensor.layout is not torch.strided for tensor in tensors):
        raise NotCapturable(f"calls {name} on a sparse tensor")
    result = list(tensors_in([site.result]))[number]
    nodes, dtypes = [site.memory.read(tensor) for tensor in tensors], [tensor.dtype for tensor in tensors]
    active = [k for k, node in enumerate(nodes) if node.active]
    shape = (*result.shape, 2) if result.is_complex() else tuple(result.shape)

    moved: list[int] = []
    if torch.Tag.pointwise in func.tags:
        batch_ndim = result.ndim
        for k in active:
            nodes[k] = views.expand(nodes[k], (*result.shape, 2) if tensors[k].is_complex() else result.shape)
    else:
        moved, batch_ndim = _independence(site, tensors, active, result)
    last = list(range(-len(moved), 0))
    moved_in_result = moved if result.ndim == tensors[0].ndim else []  # a reduction may drop its axis

    def function(*operands: Tensor) -> Tensor:
        values = [_from_real(operand, dtype) for operand, dtype in zip(operands, dtypes, strict=True)]
        if moved:
            values[0] = values[0].movedim(last, moved)
        args, kwargs = arguments.filled(values)
        require_in_range(name, args)
        found = list(tensors_in([_corrected_call(name, func, args, kwargs)]))[number]
        return _as_real(found.movedim(moved, last) if moved_in_result else found)

    differentiable = result.is_floating_point() or result.is_complex()
    if differentiable and active and result.numel() and name not in _TRUSTED and (func, number) not in gradchecks:
        gradchecks[func, number] = _operation_gradcheck(describe_call(user, f"`{name}`"), function, tensors, active)

    logger.debug("%s: autograd will run `%s` (result %d), as no rule covers it", site.memory.graph.line, name, number)
    if moved:  # a complex tensor's node has a further axis, which stays last
        nodes[0] = views.move_last(nodes[0], [*moved, *range(tensors[0].ndim, nodes[0].ndim)])
    order = [axis for axis in range(result.ndim) if axis not in moved_in_result] + moved_in_result
    order += range(result.ndim, len(shape))
    node = algebra.opaque(
        name,
        function,
        nodes,
        tuple(shape[axis] for axis in order),
        batch_ndim,
        differentiable=differentiable,
        gradcheck=gradchecks.get((func, number)),
        curved=name not in _PIECEWISE_LINEAR | _LINEAR,
        smooth=name not in _PIECEWISE_LINEAR | _STEP_FUNCTIONS,
    )
    return views.permute(node, [order.index(axis) for axis in range(len(order))])
