"""Takes a *loose* note of functions for which `reach.py` finds no proof, so that the flat callbacks need not run them.

It has all that Python can see of what they reach, and takes libraries to depend on nothing else. There are two walks.

1. The user's own code, by its names. What reads from outside Python, as `open` does, raises `Unproven`.
2. What that walk has put off: every attribute of libraries' objects, and of the user's if some code computes names;
   and the nearest of the libraries' code, for their settings. Here, whatever cannot be noted is passed over.
"""

from __future__ import annotations

import gc
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nlpbridge.functions.digests.digest import fingerprint
from nlpbridge.functions.notes import inert
from nlpbridge.functions.notes.bytecode import names_in
from nlpbridge.functions.notes.libraries import (
    COMPUTE_NAMES,
    FIXED,
    REACH_ANY_GLOBAL,
    STATELESS,
    TRANSPARENT,
    is_library,
    is_library_code,
    reads_from_outside,
)
from nlpbridge.functions.notes.note import Note, TooMuch, Unproven
from nlpbridge.functions.notes.reach import LIBRARIES, Reach, hides_state, label, reading
from nlpbridge.pytorch.torch_internals import read_version

MOST_LIBRARY_FUNCTIONS = 300  # are read: all that a small package runs, in a tenth of a second
SETTING_DEPTH, LONGEST_SETTING = 2, 100  # as in `CONFIG["solver"]["gain"]`

_METHODS_IN_C = (types.MethodDescriptorType, types.ClassMethodDescriptorType)


def take_loose_note(roots: Iterable[Any], whole: Iterable[Any] = (), is_needed: bool = True) -> Note:
    """A loose note of all that the roots reach, and of every attribute of the objects in `whole`."""
    with reading():
        return _LooseReach(Note(True, is_needed)).walk_twice(roots, list(whole))


def take_note_beside_live_code(compiled: Iterable[Any], eager: Iterable[Any], is_needed: bool) -> Note:
    """The same, but eager functions and custom Functions may read from outside, as callbacks run them at each point."""
    with reading():
        note = _LooseReach(Note(True, is_needed), list(eager)).walk_twice(compiled, [])
    note.misses_live_inputs = True
    return note


class _LooseReach(Reach):
    def __init__(self, note: Note, live: list[Any] | None = None) -> None:
        super().__init__(note)
        self._live = live
        self._seen[id(sys.modules)] = sys.modules
        self._is_first_walk, self._is_in_libraries, self._hides_names = True, False, False
        self._library_tables: dict[int, Mapping[str, Any]] = {}  # of modules and classes, by `id`
        self._put_off: list[Any] = []
        self._unread: list[types.FunctionType] = []  # of libraries
        self._own_tables: list[Mapping[str, Any]] = []  # of attributes

    def walk_twice(self, roots: Iterable[Any], whole: list[Any]) -> Note:
        self.walk(roots)
        for value in self._put_off:
            del self._seen[id(value)]
        self._is_first_walk, self._usual = False, self._rest
        self._hides_names |= bool(whole)
        self.walk([*self._put_off, *whole, *(self._live or ())])
        self._is_in_libraries = True
        for count, function in enumerate(self._unread, 1):  # the list grows meanwhile, so the nearest come first
            self._library_code(function)
            if count == MOST_LIBRARY_FUNCTIONS:
                self._hides_names = True
                break
            if count == len(self._unread):
                self.walk([])
        return self.walk([])

    def _follow(self, read: Callable[[Any], Any], owner: Any) -> None:
        if self._is_first_walk or id(getattr(read, "__self__", None)) not in self._library_tables:
            super()._follow(read, owner)
        else:
            self._follow_setting(read, owner)

    def _follow_setting(self, read: Callable[[Any], Any], owner: Any) -> None:
        value = read(owner)
        self._setting(value if is_library_code(value) else self._rest.same(read, owner), SETTING_DEPTH)

    def _setting(self, value: Any, depth: int) -> None:
        """What a library keeps is followed only so far, since it may lead to a whole application's state."""
        if is_library_code(value) or type(value) in (Tensor, nn.Parameter, np.ndarray, types.FunctionType):
            self._waiting.append(value)
        elif depth and type(value) not in inert.VALUES and inert.home_of(type(value)) not in STATELESS:
            parts: Any = value
            with suppress(TypeError):
                parts = vars(value)
            if type(parts) in (dict, list, tuple) and len(parts) <= LONGEST_SETTING:
                for part in self._rest.items(parts.values() if type(parts) is dict else parts):
                    self._setting(part, depth - 1)

    def _library_table(self, table: Mapping[str, Any]) -> None:
        self._library_tables[id(table)] = table
        self._tables.append((table, set(), True))

    def _visit(self, value: Any) -> None:
        if type(value) in _METHODS_IN_C:
            self._require_no_reader(value)
        try:
            super()._visit(value)
        except Exception as error:
            if self._is_first_walk or isinstance(error, TooMuch):
                raise

    def _on_hidden_names(self, words: str) -> None:
        self._hides_names |= self._is_first_walk

    def _follow_names(self) -> None:
        super()._follow_names()
        while self._hides_names and not self._is_first_walk and self._own_tables:
            table = self._own_tables.pop()
            for name in [name for name in table if not inert.is_special(name)]:
                self._follow(table.__getitem__, name)

    def _put_off_once(self, value: Any) -> bool:
        """Whether this is the first walk, which then leaves the value to the second."""
        if self._is_first_walk:
            self._put_off.append(value)
        return self._is_first_walk

    # Code.

    def _require_no_reader(self, routine: Any) -> None:
        """For a library's function or class."""
        self._hides_names |= self._is_first_walk and routine.__name__ in COMPUTE_NAMES
        if self._is_first_walk and reads_from_outside(routine):
            raise Unproven(label(routine))

    def _built_in(self, function: Any) -> None:
        if inert.package_of(function) in LIBRARIES and not inert.is_inert(function):
            self._require_no_reader(function)
            return
        try:
            super()._built_in(function)
        except Unproven:
            self._require_no_reader(function)
            if inert.package_of(function) not in FIXED:  # an extension may keep any state
                raise

    def _function(self, function: types.FunctionType) -> None:
        if inert.is_inert(function) or not is_library(inert.home_of(function)):
            super()._function(function)
        elif self._put_off_once(function):
            self._require_no_reader(function)
            self._waiting.append(vars(function).get("__wrapped__"))  # a decorator's may be the user's
        else:
            self._unread += [] if inert.package_of(function) in FIXED else [function]
            follow = self._follow_setting if self._is_in_libraries else self._follow
            for cell in function.__closure__ or ():
                follow(attrgetter("cell_contents"), cell)

    def _code(self, function: types.FunctionType) -> None:
        super()._code(function)
        found = names_in(function.__code__)
        if any(chain[0] in REACH_ANY_GLOBAL for chain in found.chains):
            self._own_tables.append(function.__globals__)
            self._hides_names = True
        if found.obstacle == "a relative import":
            package = inert.package_of(function)
            self._waiting += [module for name, module in sys.modules.items() if name.partition(".")[0] == package]

    def _library_code(self, function: types.FunctionType) -> None:
        found, table = names_in(function.__code__), function.__globals__
        self._names |= found.attributes
        for name in sorted({chain[0] for chain in found.chains} & table.keys()):
            if (id(table), name) not in self._followed:
                self._followed.add((id(table), name))
                self._follow_setting(table.__getitem__, name)

    def _module(self, module: types.ModuleType) -> None:
        if not is_library(module.__name__):
            super()._module(module)
            self._own_tables.append(vars(module))
        elif self._is_first_walk or module.__name__.partition(".")[0] not in FIXED:
            self._library_table(vars(module))

    def _class_as_a_value(self, kind: type) -> None:
        if self._live is not None and issubclass(kind, torch.autograd.Function) and self._put_off_once(kind):
            return
        if not inert.is_inert(kind) and is_library(inert.home_of(kind)):
            self._require_no_reader(kind)
        super()._class_as_a_value(kind)

    def _class(self, kind: type) -> None:
        if kind in self._classes or inert.is_inert(kind):
            return
        if inert.is_written_in_c(kind) or is_library(inert.home_of(kind)):
            table = self._classes[kind] = vars(kind)
            self._library_table(table)
            for base in kind.__bases__:
                self._class(base)
            if inert.package_of(kind) not in FIXED:
                self._rest.equal(len, table)  # a setting may be added, to hide a base's
                self._waiting += [table[name] for name in ("__call__", "forward") if name in table]
        else:
            super()._class(kind)
            self._own_tables.append(vars(kind))

    # Data.

    def _tensor(self, tensor: Tensor) -> None:
        is_dense = tensor.layout is torch.strided
        if tensor.is_cpu and is_dense and not tensor.is_quantized:
            super()._tensor(tensor)
            return
        if not tensor.is_inference():
            self._usual.equal(read_version, tensor)
        if tensor.is_cpu or tensor.is_meta or not is_dense:
            self._rest.equal(fingerprint, tensor)
        else:  # compared where it is, which spares a transfer
            self.note.entries_for(tensor.nbytes)
            self._usual.equal(Tensor.data_ptr, tensor)
            self._rest.expect(partial(_has_bytes, _bytes_of(tensor).clone()), tensor, True)

    def _instance(self, instance: Any) -> None:
        kind = self._rest.same(type, instance)
        package, is_own = inert.package_of(kind), not is_library(inert.home_of(kind))
        if inert.home_of(kind) in STATELESS:
            return
        if issubclass(kind, Tensor):
            self._class(kind)
            self._tensor(instance)
        elif issubclass(kind, torch.jit.ScriptModule):
            self._script_module(instance)
        elif package == "nlpbridge" and not inert.is_inert(kind):  # a problem's insides change at each callback
            self._class(kind)
            table = getattr(instance, "__dict__", {})
            for name in [name for name in table if not name.startswith("_")]:
                self._follow(table.__getitem__, name)
        elif hides_state(kind):
            self._extension_object(instance)
        elif is_own or inert.is_inert(kind):
            super()._instance(instance)
            self._own_tables += [vars(instance)] if kind.__dictoffset__ else []
            if any(is_library(inert.home_of(base)) and not inert.is_inert(base) for base in kind.__mro__[1:]):
                self._hides_names = True
        else:
            self._class(kind)
            if not self._put_off_once(instance):
                self._waiting += [vars(instance)] if kind.__dictoffset__ else []
                super()._instance(instance)

    def _extension_object(self, instance: Any) -> None:
        self._class(kind := type(instance))
        maker = instance if inspect.isroutine(instance) else next(filter(inert.is_written_in_c, kind.__mro__))
        is_cache = hasattr(kind, "cache_info")
        if (array := _as_array(instance)) is not None:
            self._array(array)
        elif self._is_first_walk and inert.package_of(maker) not in TRANSPARENT and not is_cache:
            raise Unproven(f"an object of type {label(kind)}")
        is_code = hasattr(kind, "__get__") or isinstance(instance, types.FrameType | types.CodeType)
        if (is_cache or not is_code) and not self._put_off_once(instance):
            self.note.kept_alive.append(referents := gc.get_referents(instance))  # so that no `id` is reused
            self._rest.equal(_ids_of_referents, instance)
            self._waiting += [*referents, getattr(instance, "__dict__", None)]

    def _array(self, array: np.ndarray) -> None:
        if array.dtype == object:
            self._rest.equal(np.ndarray.tobytes, array)  # the objects' addresses
            self._waiting.append(array.tolist())
        else:
            self.note.array(array)

    def _script_module(self, module: Any) -> None:
        """Its attributes are kept in C++, and only its code tells their names."""
        state = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for name in {"training", *dict(state), *re.findall(r"self\.(\w+)", getattr(module, "code", ""))}:
            value = getattr(module, name, None)
            if isinstance(value, Tensor):
                self._follow(attrgetter(name), module)
            elif not callable(value):
                self._usual.equal(partial(_text_of_attribute, module), name)
        self._waiting += module.children()


def _text_of_attribute(owner: Any, name: str) -> str:
    return repr(getattr(owner, name, None))


def _as_array(instance: Any) -> np.ndarray | None:
    """The memory of an object that lends it."""
    if isinstance(instance, np.ndarray):
        return instance.view(np.int64 if instance.dtype.kind in "mM" else instance.dtype, np.ndarray)
    with suppress(TypeError, ValueError):
        return np.asarray(memoryview(instance))
    return None


def _ids_of_referents(instance: Any) -> list[int]:
    return list(map(id, gc.get_referents(instance)))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)


def _has_bytes(copy: Tensor, tensor: Tensor) -> bool:
    return torch.equal(_bytes_of(tensor), copy)
