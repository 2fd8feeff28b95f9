"""The arguments of one solve, as one value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from nlpbridge.api.result import Result, State
from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import unknown_name
from nlpbridge.solvers import Settings


@dataclass(slots=True, kw_only=True)
class SolveArguments:
    """What `Problem.solve` takes."""

    solver: str | None = None
    x0: Any = None
    params: Mapping[str, Any] | None = None
    lower: Any = None
    upper: Any = None
    limits: Mapping[str, tuple[Any, Any]] | None = None
    warm_start: Result | Mapping[str, Any] | None = None
    recheck: bool = True
    callback: Callable[[State], object] | None = None
    settings: Settings = Settings()
    is_repeated: bool = False  # as for each item of a batch; see Task
    # Only `minimize` gives these two; see Task.
    keep_inside: bool = False
    on_state: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.recheck, bool | np.bool_):
            raise ModelError(f"recheck must be True or False; got {self.recheck!r}.")
        if self.callback is not None and not callable(self.callback):
            raise ModelError(f"callback must be a function of one argument; got a {type(self.callback).__name__}.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], owner: str) -> SolveArguments:
        """From a dict of `solve`'s arguments, which was given to `owner`."""
        require_known_names(keywords, owner)
        settings = Settings(**{name: value for name, value in keywords.items() if name in _SETTINGS})
        return cls(settings=settings, **{name: value for name, value in keywords.items() if name not in _SETTINGS})


_NOT_OF_SOLVE = ("settings", "is_repeated", "keep_inside", "on_state")
_SETTINGS = [field.name for field in fields(Settings) if field.name != "may_switch_solver"]
_NAMES = [*(field.name for field in fields(SolveArguments) if field.name not in _NOT_OF_SOLVE), *_SETTINGS]


def require_known_names(names: Iterable[str], owner: str) -> None:
    """Refuse a name that `solve` does not take."""
    for name in names:
        if name not in _NAMES:
            raise unknown_name(owner, name, _NAMES, "solve argument")
