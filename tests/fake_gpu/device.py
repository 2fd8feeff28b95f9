"""Importing this adds the device to PyTorch for good, which changes how autograd and random seeds work."""

import ctypes
import itertools
import types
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
# The copies handle lazily conjugated and negated tensors. PyTorch would first resolve those by a copy, without end.
for _name, _key in itertools.product(("_copy_from", "_copy_from_and_resize"), ("Conjugate", "Negative")):
    _library.impl(_name, torch.library.fallthrough_kernel, _key)
