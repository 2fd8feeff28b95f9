"""What `to_scipy` returns: functions that follow the flat view when the problem changes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nlpbridge import solvers
from nlpbridge.api.flat_view import FlatView
from nlpbridge.api.instance import Instance
from nlpbridge.errors import ModelError
from nlpbridge.nlp import Evaluator

Place = tuple[int | None, str]  # of a function: its constraint's position, if it has one, and its keyword


class ScipyView:
    def __init__(self, instance: Instance, flat: FlatView, method: str) -> None:
        self._instance, self._flat, self._method = instance, flat, method
        evaluator = flat.evaluator()
        self._first = self._keywords_for(evaluator)
        self._shapes, self._latest = flat.capture().shapes, (evaluator, _functions_in(self._first))

    def keywords(self) -> dict[str, Any]:
        keywords = self._first.copy()
        if "constraints" in keywords:
            keywords["constraints"] = list(map(copy.copy, keywords["constraints"]))
        for number, (position, name) in enumerate(self._latest[1]):
            table = keywords if position is None else _table(keywords["constraints"][position])
            table[name] = self._following((position, name), 1 << number)
        return keywords

    def _following(self, place: Place, callback: int) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            evaluator, latest = self._flat.evaluator(callback, arguments[-1] if arguments else None), self._latest
            if evaluator is not latest[0]:
                functions = _functions_in(self._keywords_for(evaluator))
                if self._flat.capture().shapes != self._shapes or functions.keys() != latest[1].keys():
                    raise ModelError(
                        "The problem's functions have changed, and no longer fit these arguments: they have other "
                        "rows or derivatives. Call to_scipy() again."
                    )
                latest = self._latest = evaluator, functions
            return latest[1][place](*arguments, **keywords)

        return call

    def _keywords_for(self, evaluator: Evaluator) -> dict[str, Any]:
        return solvers.scipy_arguments(self._method, replace(self._instance.task(), evaluator=evaluator))


def _table(constraint: Any) -> dict[str, Any]:
    return constraint if isinstance(constraint, dict) else vars(constraint)


def _functions_in(keywords: dict[str, Any]) -> dict[Place, Callable[..., Any]]:
    tables = [(None, keywords), *enumerate(map(_table, keywords.get("constraints", ())))]
    return {(at, name): value for at, table in tables for name, value in table.items() if callable(value)}
