"""A dict that makes each of its values when that is first read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any


class LazyTable(dict[Any, Any]):
    """A copy of `table`, whose values pass through `swap`. A reader of two entries in a thousand pays for two."""

    def __init__(self, table: dict[Any, Any], swap: Callable[[Any], Any]) -> None:
        super().__init__(table)
        self._swap, self._swapped = swap, set[Any]()

    def __getitem__(self, key: Any) -> Any:
        if key not in self._swapped:
            self[key] = self._swap(super().__getitem__(key))
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._swapped.add(key)
        super().__setitem__(key, value)

    def __iter__(self) -> Iterator[Any]:  # with dict's own, `copy`, `|` and `**` would read the values directly
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def pop(self, key: Any, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def popitem(self) -> tuple[Any, Any]:
        self.get(next(reversed(self), None))
        return super().popitem()

    # These versions read and write through `[]`.
    get: Any = MutableMapping.get
    items: Any = MutableMapping.items
    values: Any = MutableMapping.values
    setdefault: Any = MutableMapping.setdefault
    update: Any = MutableMapping.update
