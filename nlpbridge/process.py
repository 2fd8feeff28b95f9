"""The one owner of state that the whole process shares: flags, patches, signals, warning filters, the collector.

    FAST = Setting(read=library.get_mode, change=lambda _: library.set_mode("fast"), restore=library.set_mode)
    result = holding([FAST], work, argument)

A setting is changed when its first holder comes and restored when its last one leaves, so threads may overlap.

These are calls, not `with` blocks. Ctrl-C can land on the first line of any Python function, `__exit__` included, and
that block would never be undone. Here the undoing is in a `finally`, and is repeated if it is itself interrupted.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import _thread
import contextlib
import gc
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")
Holder = tuple[int, object]  # a thread, and a token for one call of `holding`

_UNREAD: Any = object()
_SIGNALS = sorted(_signal.valid_signals())
_ENDING_SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(_signal, name)]


class _LockForCtrlC(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 handles signals between a C type's `__enter__` and its block, and the lock would stay taken.

    It handles none on the way out of a Python function, but does on the way in. So `__exit__` must stay C's.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        taken: list[bool] = []
        try:
            taken.extend(map(self.acquire, (True,)))  # one C call takes the lock and notes that
        except BaseException:
            if taken:
                self.release()
            raise
        return True


# A reentrant lock that a `with` block gives back wherever Ctrl-C lands.
new_lock = _LockForCtrlC if sys.version_info >= (3, 14) else _thread.RLock

_lock = new_lock()
_held: set[Setting] = set()


class Setting:
    """`change` and `restore` get what `read` found. Either may be cut short, and `restore` may be repeated."""

    def __init__(
        self, read: Callable[[], Any], change: Callable[[Any], object], restore: Callable[[Any], object]
    ) -> None:
        self._read, self._change, self._restore = read, change, restore
        self._holders: set[Holder] = set()
        self._found, self._is_changed = _UNREAD, False

    def _acquire(self, holder: Holder) -> None:
        self._holders.add(holder)
        if not self._is_changed:
            _held.add(self)
            if self._found is _UNREAD:
                self._found = self._read()
            self._change(self._found)
            self._is_changed = True

    def _release(self, holder: Holder) -> None:
        self._holders.discard(holder)
        if not self._holders:
            self._is_changed = False
            if self._found is not _UNREAD:
                self._restore(self._found)
            self._found = _UNREAD
            _held.discard(self)


def holding(settings: Sequence[Setting], function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` with the settings in force."""
    holder = threading.get_ident(), object()

    def work() -> Result:
        _under_lock(Setting._acquire, settings, holder)
        return function(*arguments)

    return followed_by(partial(_under_lock, Setting._release, settings[::-1], holder), work)


def _under_lock(step: Callable[[Setting, Holder], None], settings: Sequence[Setting], holder: Holder) -> None:
    with _lock:
        for setting in settings:
            step(setting, holder)


def followed_by(clean_up: Callable[[], object], function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`, and then `clean_up` to its end, wherever Ctrl-C lands. `clean_up` must bear repeating."""
    try:
        return function(*arguments)
    except BaseException as error:
        _end_abandoned_blocks(error)
        raise
    finally:
        try:
            clean_up()
        except BaseException:
            clean_up()
            raise


def _end_abandoned_blocks(error: BaseException) -> None:
    """End the `contextmanager` blocks whose entry or exit was interrupted, in a library's code too.

    They would otherwise end whenever the traceback is freed, and put back a state that is long out of date.
    """
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_filename == contextlib.__file__:
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if getattr(generator, "gi_suspended", False):
                generator.close()  # type: ignore[union-attr]


def _with_handlers(numbers: Sequence[int], wrap: Callable[[Any], Any], function: Callable[[], Result]) -> Result:
    """Call `function` with `wrap(handler)` in place of each of these signals' handlers."""
    if threading.current_thread() is not threading.main_thread():  # the only one that runs handlers
        return function()
    handlers = {number: handler for number in numbers if callable(handler := _signal.getsignal(number))}

    def work() -> Result:
        for number, handler in handlers.items():
            _signal.signal(number, wrap(handler))
        return function()

    def restore() -> None:
        for number, handler in handlers.items():
            _signal.signal(number, handler)

    return followed_by(restore, work)


def uninterrupted(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`, and only then the handlers of any signals that came meanwhile."""
    arrived: dict[int, tuple[Any, Any]] = {}

    def postpone(handler: Any) -> Any:
        return lambda number, frame: arrived.__setitem__(number, (handler, frame))

    def deliver() -> None:
        while arrived:
            number, (handler, frame) = arrived.popitem()
            handler(number, frame)

    return followed_by(deliver, _with_handlers, _SIGNALS, postpone, lambda: function(*arguments))


def diverting_signals(on_error: Callable[[BaseException], object], function: Callable[[], Result]) -> Result:
    """Call `function`; whatever the handler of Ctrl-C or of a timeout raises meanwhile goes to `on_error`."""

    def handle(handler: Any, number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            on_error(error)

    return _with_handlers(_ENDING_SIGNALS, lambda handler: partial(handle, handler), function)


def ignoring_warnings(category: type[Warning] = Warning, message: Any = None, module: Any = None) -> Setting:
    """A warnings filter; `message` and `module` are compiled patterns.

    `warnings.catch_warnings` puts back the whole list of filters, with those that other threads had added.
    """
    entry = ("ignore", message, category, module, 0)

    def remove(filters: list[Any]) -> None:
        for position, other in enumerate(filters):
            if other is entry:
                del filters[position]
                return

    return Setting(lambda: warnings.filters, lambda filters: filters.insert(0, entry), remove)


# Compiling makes many objects that all stay alive, and each full collection walks through all of PyTorch's too.
NO_COLLECTIONS = Setting(gc.isenabled, lambda _: gc.disable(), lambda was_on: gc.enable() if was_on else None)


def _forget_other_threads() -> None:
    """A forked child has one thread, so the others will never let go."""
    _lock.release()
    for setting in list(_held):
        for holder in [holder for holder in setting._holders if holder[0] != threading.get_ident()]:
            setting._release(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_other_threads)
