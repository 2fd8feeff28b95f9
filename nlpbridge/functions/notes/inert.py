"""What is known to be *inert*: library code whose result depends on its arguments alone, and values that never change.

The lists say what is allowed. Whatever they leave out is either read like the user's own code, or means a rerun.
"""

from __future__ import annotations

import collections
import sys
import types
from typing import Any

import numpy as np
import torch

from nlpbridge.pytorch.torch_internals import INERT_MODULES, OPERATIONS_OWNER, names

VALUES = frozenset(
    {
        *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range, object),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
        *(kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_ | np.str_)),
        type(collections.namedtuple("Pair", "field").field),  # type: ignore[attr-defined]
    }
)
# The types written in C whose instances hide nothing from a note.
OPEN_TYPES = frozenset(
    {object, tuple, int, float, str, dict, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace}
)

_BUILTINS = names(
    "abs all any bin bool bytes callable chr classmethod complex dict divmod enumerate filter float format frozenset "
    "hash int isinstance issubclass iter len list map max min next object ord pow property range repr reversed round "
    "set slice sorted staticmethod str sum super tuple type zip"
)
# These, and the modules inside them.
_PACKAGES = (
    *INERT_MODULES,
    *names(
        "math cmath operator _operator itertools bisect _bisect collections abc numbers enum "
        "numpy._core numpy.linalg numpy.fft numpy.polynomial numpy.lib scipy.sparse "
        "torch.functional torch.nn.functional torch.nn.modules torch.nn.parameter torch.distributions "
        "torch.autograd.function torch.autograd.functional torch.autograd.grad_mode "
        "nlpbridge.interpolant nlpbridge.loops nlpbridge.modeling nlpbridge.sensitivity nlpbridge.api.scipy_forms"
    ),
)
_SINGLES = names(
    "_functools.reduce functools.partial types.SimpleNamespace typing.Generic typing.Protocol torch.autograd.grad "
    "torch.Tensor torch.Size torch.device torch.dtype torch.finfo torch.iinfo torch.is_tensor torch.cond "
    "torch.FloatTensor torch.DoubleTensor torch.LongTensor torch.BoolTensor "
    "nlpbridge.pytorch.torch_internals._left_as_it_is"
)
# What those packages have that reads files, clocks, settings, raw memory or attributes by a computed name.
_EXCEPTIONS = names(
    "attrgetter methodcaller load loadtxt genfromtxt fromfile from_file fromregex load_npz memmap open_memmap "
    "open DataSource NpzFile save savez savez_compressed savetxt save_npz datetime64 datetime_as_string busday_offset "
    "geterr seterr geterrcall seterrcall getbufsize setbufsize get_printoptions set_printoptions printoptions "
    "array2string array_str array_repr info show_config show_runtime get_include test as_strided frompyfunc"
)

# Attributes through which code gets at more than it names: `"{0.mass}".format(plant)` is one way.
_REFLECTIVE = names("format format_map mro gi_frame cr_frame ag_frame tb_frame tofile dump dumps")
_PLAIN_SPECIAL = names("__init__ __post_init__ __new__ __class__ __call__ __getitem__ __setattr__ __delattr__")
# Attributes that show more of a tensor or an array than its entries.
BEYOND_THE_ENTRIES = names(
    "as_strided as_strided_ as_strided_copy as_strided_scatter storage untyped_storage storage_offset set_ resize_ "
    "resize_as_ grad_fn is_leaf is_shared ctypes flags"
)
# Attributes that Python and NumPy look for in any object that they are given.
IMPLIED = names("keys shape dtype ndim size max min")


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_reflective(attribute: str) -> bool:
    return attribute in _REFLECTIVE or (is_special(attribute) and attribute not in _PLAIN_SPECIAL)


def home_of(code: Any) -> str:
    """The module that defines a function or a class. `functools.wraps` changes a function's `__module__`."""
    home = code.__globals__.get("__name__") if type(code) is types.FunctionType else getattr(code, "__module__", "")
    return home if type(home) is str else ""


def package_of(code: Any) -> str:
    return home_of(code).partition(".")[0]


def is_inert(code: Any) -> bool:
    """For a function or a class."""
    home, name = home_of(code), code.__name__
    if type(code) is np.ufunc:  # unless it wraps a Python function
        return any(vars(sys.modules.get(owner, np)).get(name) is code for owner in ("numpy", "scipy.special"))
    if home == "builtins":
        return name in _BUILTINS or (isinstance(code, type) and issubclass(code, BaseException))
    if name in _EXCEPTIONS:
        return False
    if home == "torch" and getattr(code, "__qualname__", "").startswith(OPERATIONS_OWNER):
        return True
    return home == "numpy" or f"{home}.{name}" in _SINGLES or f"{home}.".startswith(_PREFIXES)


_PREFIXES = tuple(f"{package}." for package in _PACKAGES)


def is_written_in_c(kind: type) -> bool:
    """Whether this class itself, its bases aside, has methods in C, and so may have state that Python cannot see."""
    for value in vars(kind).values():
        if type(value) in (types.WrapperDescriptorType, types.MethodDescriptorType) and value.__objclass__ is kind:
            return True
        if type(value) is types.BuiltinFunctionType and value.__self__ is kind:
            return True
    return "__module__" not in vars(kind)
