"""Importing this adds the device to PyTorch for good, which changes how autograd and random seeds work."""

import ctypes
import itertools
import types
from functools import partial
from typing import NamedTuple

import torch

from tests.fake_gpu import cuda_kernels
from tests.fake_gpu.build import built_library


class Counts(NamedTuple):
    kernels: int
    uploads: int
    downloads: int
    scalar_reads: int
    device_asserts: int


_backend = ctypes.CDLL(built_library())
_counts = (ctypes.c_long * len(Counts._fields)).in_dll(_backend, "counts")


def take_counts():
    """What the device has done since the last call."""
    found = Counts(*_counts)
    _counts[:] = [0] * len(found)
    return found


def _keeping_the_layout(operation, matrix, *args, **kwargs):
    """PyTorch 2.8 factors a contiguous matrix transposed, and its derivative asks again whether it was contiguous."""
    on_host = matrix.cpu() if matrix.is_contiguous() else matrix.cpu().mT.contiguous().mT
    return tuple(result.to(matrix.device) for result in operation(on_host, *(arg.cpu() for arg in args), **kwargs))


_module = types.ModuleType("gpu")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.zeros(1, dtype=torch.uint8),
    set_rng_state=lambda *arguments: None,
)
torch.utils.rename_privateuse1_backend("gpu")
torch._register_device_module("gpu", _module)
_library = torch.library.Library("aten", "IMPL")
cuda_kernels.register(_library)
for _name in ("_linalg_solve_ex", "_linalg_det", "_linalg_slogdet"):
    _library.impl(_name, partial(_keeping_the_layout, getattr(torch.ops.aten, _name)), "PrivateUse1")
# The copies handle lazily conjugated and negated tensors. PyTorch would first resolve those by a copy, without end.
for _name, _key in itertools.product(("_copy_from", "_copy_from_and_resize"), ("Conjugate", "Negative")):
    _library.impl(_name, torch.library.fallthrough_kernel, _key)
