"""Takes a note of all that the user's functions can reach, without running them.

    lambda x: plant.step(x) * weights[0]      the globals `plant` and `weights`, the list's items, the method `step` of
                                              the plant's class, and in turn whatever that method's code names

The walk does not follow which object an attribute is taken of: a name in any code that it meets is looked up in every
object that it meets. Code that is given the same objects, and calls only what is inert, does the same again. So where
the note holds, a run would give the digest that it gave before. Whatever breaks that argument raises `Unproven`.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import reprlib
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter, call
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nlpbridge.functions.notes import inert
from nlpbridge.functions.notes.bytecode import names_in
from nlpbridge.functions.notes.note import Note, Unproven
from nlpbridge.pytorch import torch_internals

_CODE, _DEFAULTS, _KEYWORD_DEFAULTS = attrgetter("__code__"), attrgetter("__defaults__"), attrgetter("__kwdefaults__")
_PARTS = attrgetter("__code__", "__defaults__", "__kwdefaults__", "__dict__")
_CONTENTS, _BASES, _SHAPE = attrgetter("cell_contents"), attrgetter("__mro__"), attrgetter("shape")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# Inert code never calls these.
_NEVER_CALLED = torch_internals.names(
    "__dict__ __weakref__ __del__ __init_subclass__ __subclasshook__ __getstate__ __setstate__ __reduce__ "
    "__reduce_ex__ __copy__ __deepcopy__ __replace__ __annotate__ __annotate_func__"
)
# Objects that only hold others, and the attributes in which they do.
_HOLDERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
}
LIBRARIES = ("torch", "numpy", "math", "nlpbridge")  # their code is either inert or unproven, and is never read
_NUMPY_FUNCTIONS = (np.ufunc, type(np.sum))
_DATACLASS_FILES = (dataclasses.__file__, reprlib.__file__)


class Wrapper:
    """One of our own objects around a user's function. The walk sees only what it lists."""

    def wrapped(self) -> Iterable[Any]:
        raise NotImplementedError


class Substituted(NamedTuple):
    """A module of which the functions get a copy, with other tensors in place of those that have these `id`s."""

    module: nn.Module
    replaced: Collection[int]


def take_note(roots: Iterable[Any]) -> Note:
    """A note of all that these objects reach, and of PyTorch's own settings."""
    if torch_internals.has_modes():
        raise Unproven("a PyTorch mode, such as that of a default device")
    with reading():
        return Reach(Note()).walk(roots)


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except Unproven:
        raise
    except Exception as error:  # such as a variable without a value, or a dict that another thread is changing
        raise Unproven(f"something that cannot be read ({error})") from None


def _settings(_: None) -> tuple[Any, ...]:
    return torch.get_default_dtype(), torch_internals.has_modes()


def label(value: Any) -> str:
    home = getattr(value, "__module__", None)
    return f"`{value.__name__}`" if home in (None, "builtins") else f"`{home}.{value.__name__}`"


class Reach:
    def __init__(self, note: Note) -> None:
        self.note, self._usual, self._rest = note, note.usual, note.rest
        self._waiting: list[Any] = []
        self._seen: dict[int, Any] = {}  # holds each object, so that its `id` is not reused
        self._copied: set[int] = set()  # the `id`s of the substituted modules
        self._followed: set[tuple[int, str]] = set()  # attributes that are in no table, by their owner's `id`
        self._names = set(inert.IMPLIED)
        # Tables of attributes, each with the names that have been looked up in it, and whether its keys are noted.
        self._tables: list[tuple[Mapping[str, Any], set[str], bool]] = [(vars(Tensor), set(), True)]
        self._classes: dict[type, Mapping[str, Any]] = {}
        self._constructible: set[type] = set()
        self._data: list[Tensor | np.ndarray] = []
        self._rest.equal(_settings, None)

    def walk(self, roots: Iterable[Any]) -> Note:
        self._waiting += roots
        self._follow_names()
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.pop())
            self._require_plain_names()
            self._follow_names()
        return self.note

    def _on_hidden_names(self, words: str) -> None:
        """Some code gets at more than it names."""
        raise Unproven(words)

    def _require_plain_names(self) -> None:
        for name in sorted(self._names):
            shows_more = name in inert.BEYOND_THE_ENTRIES or (name.startswith("_") and hasattr(Tensor, name))
            if inert.is_reflective(name) or (self._data and shows_more and not inert.is_special(name)):
                self._on_hidden_names(f"the attribute `{name}`")

    def _follow(self, read: Callable[[Any], Any], owner: Any) -> None:
        self._waiting.append(self._usual.same(read, owner))

    def _has(self, table: Mapping[str, Any], name: str) -> bool:
        """Whether the table has this name. If not, that is noted."""
        return name in table or self._rest.same(table.__contains__, name)

    def _follow_names(self) -> None:
        """Look up, in everything met so far, the attributes that the code met so far names."""
        for table, done, has_noted_keys in self._tables:
            for name in sorted((self._names & table.keys() if has_noted_keys else self._names) - done):
                done.add(name)
                if name != "__class__" and self._has(table, name):
                    self._follow(table.__getitem__, name)
        # `type(self)(...)` and a class method make instances of a class that no code names.
        if "__class__" in self._names:
            for kind in self._classes.keys() - self._constructible:
                self._constructors(kind)
        for name, kind in (("grad", Tensor), ("base", np.ndarray)):
            for data in self._data if name in self._names else ():
                if isinstance(data, kind) and (id(data), name) not in self._followed:
                    self._followed.add((id(data), name))
                    if isinstance(data, Tensor) and not data.is_leaf:
                        self._on_hidden_names("the attribute `grad`")
                    else:
                        self._follow(attrgetter(name), data)

    def _by_name(self, table: Mapping[str, Any]) -> None:
        (self._usual if table else self._rest).items(table.keys())
        if table:
            self._tables.append((table, set(), True))

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in inert.VALUES or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind is tuple or kind is frozenset:
            self._waiting += value
        elif kind is list or kind is set or kind is deque:
            self._waiting += self._usual.items(value)
        elif kind is dict or kind is OrderedDict:
            self._dict(value)
        elif kind is Tensor or kind is nn.Parameter:
            self._tensor(value)
        elif kind is np.ndarray and value.dtype.kind in "biufcSU":
            self.note.array(value)
            self._data.append(value)
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is types.ModuleType:
            self._module(value)
        elif kind in _HOLDERS:
            self._holder(value)
        elif kind is types.BuiltinFunctionType or kind in _NUMPY_FUNCTIONS:
            self._built_in(value)
        elif kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
            self._names.add(value.__name__)
            if value.__objclass__ not in Tensor.__mro__:
                self._waiting.append(value.__objclass__)
        elif kind is weakref.ref:  # recurrent layers keep these to their weights
            self._follow(call, value)
        elif kind is Substituted:
            self._substituted(*value)
        elif issubclass(kind, Wrapper):
            self._waiting += value.wrapped()
        elif issubclass(kind, type):
            self._class_as_a_value(value)
        elif not issubclass(kind, np.dtype) and kind is not types.MemberDescriptorType:  # `_instance` reads slots
            self._instance(value)

    def _dict(self, table: dict[Any, Any]) -> None:
        base: Any = OrderedDict if isinstance(table, OrderedDict) else dict  # a subclass's methods are the user's code
        if keys := self._usual.items(base.keys(table)):
            self._waiting += keys + self._usual.items(base.values(table))

    def _tensor(self, tensor: Tensor) -> None:
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unproven("a sparse, nested or quantised tensor" if tensor.is_cpu else "a tensor on a device")
        self._rest.same(type, tensor)
        self.note.tensor(tensor)
        self._by_name(self._rest.same(vars, tensor))
        self._data.append(tensor)

    def _holder(self, holder: Any) -> None:
        self._waiting += [getattr(holder, name) for name in _HOLDERS[type(holder)]]
        if type(holder) is classmethod:
            self._names.add("__class__")
        elif type(holder) is functools.partial:
            self._by_name(vars(holder))
        elif type(holder) is types.MethodWrapperType:
            self._names.add(holder.__name__)

    def _built_in(self, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        if owner is not None and type(owner) is not types.ModuleType and not inert.home_of(function):
            self._waiting.append(owner)  # it is a method
        elif not inert.is_inert(function):
            raise Unproven(label(function))
        if inert.home_of(function) != "builtins":  # `np.sum(a)` calls `a.sum`
            self._names.add(function.__name__)

    def _function(self, function: types.FunctionType) -> None:
        is_inert = inert.is_inert(function)
        if is_inert and "<locals>" not in function.__code__.co_qualname and not function.__closure__:
            self._names.update([] if inert.is_special(function.__name__) else [function.__name__])
            return
        for cell in function.__closure__ or ():
            self._follow(_CONTENTS, cell)
        code = function.__code__
        if _PARTS(function) == (code, None, None, {}):  # most are so, and one fact is quicker to compare than five
            self._rest.expect(_PARTS, function, (code, None, None, {}))
        else:
            code = self._rest.same(_CODE, function)
            self._waiting += [self._rest.same(read, function) for read in (_DEFAULTS, _KEYWORD_DEFAULTS)]
            self._by_name(self._rest.same(vars, function))
        if not is_inert:
            self._code(function)

    def _code(self, function: types.FunctionType) -> None:
        if inert.package_of(function) in LIBRARIES:
            raise Unproven(label(function))
        names = names_in(function.__code__)
        if names.obstacle:
            self._on_hidden_names(f"{names.obstacle} in {label(function)}")
        self._names |= names.attributes
        for name, *attributes in sorted(names.chains):
            self._global(function, name, attributes)
        for name in names.imports:
            for module in (name, name.partition(".")[0]):
                if self._has(sys.modules, module):
                    self._follow(sys.modules.__getitem__, module)

    def _global(self, function: Any, name: str, attributes: list[str]) -> None:
        """Of a module, as in `np.linalg.norm`, only the attribute that is named there can be reached."""
        if type(function.__globals__) is not dict:
            raise Unproven(f"the globals of {label(function)}")
        table = function.__globals__ if self._has(function.__globals__, name) else function.__builtins__
        if not self._has(table, name):
            return
        is_usual = table is function.__globals__ and type(table[name]) is not types.ModuleType
        value = (self._usual if is_usual else self._rest).same(table.__getitem__, name)
        for attribute in attributes:
            if type(value) is not types.ModuleType or not self._has(vars(value), attribute):
                break
            entries = self._rest if value.__name__.partition(".")[0] in LIBRARIES else self._usual
            value = entries.same(vars(value).__getitem__, attribute)
        self._waiting.append(value)

    def _module(self, module: types.ModuleType) -> None:
        table = vars(module)
        self._tables.append((table, set(), False))
        # PyTorch's and NumPy's only load a part of the library, which then appears in the table.
        if module not in (torch, np) and self._has(table, "__getattr__"):
            self._follow(table.__getitem__, "__getattr__")

    def _class_as_a_value(self, kind: type) -> None:
        if kind is type:
            self._names.add("__class__")
        if not inert.is_inert(kind):
            self._class(kind)
            self._constructors(kind)

    def _constructors(self, kind: type) -> None:
        self._constructible.add(kind)
        for table in (self._classes[base] for base in kind.__mro__ if base in self._classes):
            for name in table.keys() & _CONSTRUCTORS:
                self._follow(table.__getitem__, name)

    def _class(self, kind: type) -> None:
        """The attributes that a class of the user's, or any of its bases, lends to its instances."""
        if kind in self._classes or inert.is_inert(kind):
            return
        if inert.is_written_in_c(kind):
            raise Unproven(label(kind))
        if "__getattribute__" in vars(kind):
            self._on_hidden_names(label(kind))
        table = self._classes[kind] = vars(kind)
        bases = self._rest.same(_BASES, kind)[1:]
        for base in (*bases, type(kind)):
            if not (bases and inert.is_inert(bases[0]) and base in bases[0].__mro__):
                self._class(base)
        self._by_name(table)
        libraries = [base for base in bases if _reads_any_attribute(base)]
        for name, value in table.items():
            if name in _NEVER_CALLED or name in _CONSTRUCTORS or _is_dataclass_repr(value):
                continue
            if inert.is_special(name):
                is_reached = callable(value) or hasattr(type(value), "__get__")
            elif type(value) is types.FunctionType:  # as `forward` is, without being named
                is_reached = any(hasattr(base, name) for base in libraries)
            else:
                is_reached = bool(libraries) and name != "_abc_impl" and not torch_internals.is_backward_class(value)
            if is_reached:
                self._follow(table.__getitem__, name)

    def _instance(self, instance: Any) -> None:
        kind = self._rest.same(type, instance)
        if hides_state(kind):
            raise Unproven(label(instance) if inspect.isroutine(instance) else f"an object of type {label(kind)}")
        self._class(kind)
        if issubclass(kind, dict):
            self._dict(instance)
        if issubclass(kind, tuple):
            self._waiting += tuple.__iter__(instance)
        if issubclass(kind, nn.Module):
            self._layer_class(kind)
        for base in kind.__mro__ if issubclass(kind, defaultdict) or hasattr(kind, "__slots__") else ():
            for slot in vars(base).values():
                if type(slot) is types.MemberDescriptorType:
                    self._follow(slot.__get__, instance)
        if kind.__dictoffset__:
            table = self._rest.same(vars, instance)
            # A dataclass's `==` and `repr` read every field.
            if dataclasses.is_dataclass(kind) or any(map(_reads_any_attribute, kind.__mro__)):
                self._waiting.append(table)
            else:
                self._by_name(table)

    def _layer_class(self, kind: type) -> None:
        """What a module's call may run beside PyTorch's own code: global hooks, and a `forward` that was patched."""
        self._waiting += torch_internals.GLOBAL_HOOKS
        if (id(kind), "forward") not in self._followed:
            self._followed.add((id(kind), "forward"))
            self._follow(attrgetter("forward"), kind)

    def _substituted(self, module: nn.Module, replaced: Collection[int]) -> None:
        """The replaced weights may change freely, unless the functions also reach them in another way."""
        if id(module) in self._copied:
            return
        self._copied.add(id(module))
        self._class(self._rest.same(type, module))
        self._layer_class(type(module))
        table = self._rest.same(vars, module)
        for name, value in zip(self._usual.items(table.keys()), self._usual.items(table.values()), strict=True):
            if name not in torch_internals.MODULE_TABLES or type(value) not in (dict, OrderedDict):
                self._waiting.append(value)
                continue
            self._usual.items(value.keys())
            for part in self._usual.items(value.values()):
                if isinstance(part, nn.Module):
                    self._waiting.append(Substituted(part, replaced))
                elif id(part) in replaced:
                    self._rest.equal(_SHAPE, part)
                else:
                    self._waiting.append(part)


def hides_state(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base not in inert.OPEN_TYPES)
    return any(inert.is_written_in_c(base) and inert.home_of(base) != "typing" for base in bases)


def _reads_any_attribute(kind: type) -> bool:
    """Whether it is a library's class, whose code is not read and so may use any attribute of an instance."""
    return inert.home_of(kind) not in ("builtins", "abc", "typing") and inert.is_inert(kind)


def _is_dataclass_repr(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__code__.co_filename in _DATACLASS_FILES
