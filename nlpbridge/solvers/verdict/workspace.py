"""What a verdict factorises with. Each part is made when it is first needed."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from nlpbridge.solvers.optimality.kkt_system import KktSystem
from nlpbridge.solvers.optimality.newton import Newton
from nlpbridge.solvers.task.types import Task


class Borrowed:
    """`no_hessian` says why there is no Hessian to use, and is None if there is one."""

    def __init__(self, task: Task, why_no_hessian: Callable[[], str | None]) -> None:
        self._task, self._why_no_hessian = task, why_no_hessian

    @cached_property
    def no_hessian(self) -> str | None:
        return self._why_no_hessian()

    @cached_property
    def newton(self) -> Newton:
        return Newton.take(self._task.workspaces, self._task.evaluator, self._task.bounds)

    @cached_property
    def system(self) -> KktSystem:
        return self.newton.system if self.no_hessian is None else KktSystem(self._task.evaluator, with_hessian=False)

    def give_back(self) -> None:
        if "newton" in vars(self):
            self._task.workspaces[Newton] = self.newton
