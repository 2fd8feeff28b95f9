"""Layer: a solve as a differentiable function of its params."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.layer.closures import Closures
from nlpbridge.api.layer.function import LayerCall, Solutions
from nlpbridge.api.layer.inputs import LIMITS, PARAMS, X0, CallInputs, Slot, as_tensor, floating_dtype
from nlpbridge.api.layer.limits import limit_tensors
from nlpbridge.api.problem import Problem
from nlpbridge.api.result import Result
from nlpbridge.api.solve import Solve
from nlpbridge.errors import ModelError
from nlpbridge.modeling.pytree import label, unflatten
from nlpbridge.nlp import Mask
from nlpbridge.pytorch.torch_internals import never_compiled, outside_func_transforms, plain_value
from nlpbridge.solvers.strategy.dispatch import choose_solver

if TYPE_CHECKING:
    from nlpbridge.api.layer.passes import Passes, Results


class Layer(nn.Module):
    """A problem's solution as a function of its params, differentiable once.

    Gradients reach whatever requires one: params, bounds, limits, and what the functions close over. The backward pass
    warns (RuntimeWarning) where the solution has only a one-sided derivative.

    Args:
        problem: A Problem with `params`. The modules and `nn.Parameter`s among those, and among its bounds and limits,
            become this layer's.
        strict: A failed solve raises SolverError, and the backward pass raises ModelError where a solution has no
            derivative. With False, such an item gets its last finite iterate and a zero gradient instead.
        solve_arguments: Arguments for each `problem.solve`.

    Attributes:
        solved: Whether each solve of the latest call succeeded, as a boolean tensor of the batch's shape.
    """

    def __init__(self, problem: Problem, *, strict: bool = True, **solve_arguments: Any) -> None:
        super().__init__()
        if not isinstance(problem, Problem):
            raise ModelError(f"Layer takes a Problem; got a {type(problem).__name__}.")
        if not problem._instance.definition.params.given:
            raise ModelError("A Layer is a function of its problem's params. Make the Problem with params={...}.")
        if not isinstance(strict, bool):
            raise ModelError(f"strict must be True or False; got {strict!r}.")
        arguments = SolveArguments.from_keywords(solve_arguments, "Layer")
        _require_usable(problem, arguments)
        params = solve_arguments.pop("params", None)
        self.problem = problem if params is None else problem.with_params(params)
        self.strict, self.solve_arguments = strict, solve_arguments
        self.solved = torch.zeros(0, dtype=torch.bool)
        self._results: list[Result] | Results = []
        self._closures: Closures | None = None
        sources = self.problem._instance.sources
        # PyTorch may replace what is registered, so each call reads it from there. These say what each entry is.
        self._module_names = [name for name, source in sources.items() if isinstance(source, nn.Module)]
        self._tensor_names = [name for name, source in sources.items() if isinstance(source, nn.Parameter)]
        self._limits = limit_tensors(self.problem._instance.definition, arguments)
        self.param_modules = nn.ModuleList(sources[name] for name in self._module_names)
        self.param_tensors = nn.ParameterList(sources[name] for name in self._tensor_names)
        self.limit_tensors = nn.ParameterList(each for each in self._limits if isinstance(each, nn.Parameter))
        self._place: Tensor  # the output goes to its device, which follows `.to`
        device = self.problem._instance.definition.variables.layout.device
        self.register_buffer("_place", torch.zeros(0, dtype=torch.bool, device=device), persistent=False)

    @property
    def results(self) -> list[Result]:
        """The Result of each solve in the latest call, the batch being flattened."""
        results = self._results
        if not isinstance(results, list):
            results = self._results = [results[item] for item in range(results.count)]
        return results

    @results.setter
    def results(self, results: list[Result]) -> None:
        self._results = results

    @never_compiled
    def forward(
        self, params: Mapping[str, Any] | Tensor | None = None, *, x0: Any = None, warm_start: Any = None
    ) -> Any:
        """The solution for these params, structured like `Result.x`, in the floating dtype of the tensors passed.

        `params` may name just some entries. A tensor alone stands for the only one that is not the layer's own. Each
        input may have leading dimensions, which broadcast to a batch. `warm_start` may also be a list of results.
        """
        self._closures = self._closures or Closures(self.problem._instance)
        tensors, arguments = self._param_tensors(params), SolveArguments.from_keywords(self.solve_arguments, "Layer")
        while True:
            x, passes = self._solutions(self._closures, tensors, arguments, x0, warm_start)
            is_checked = arguments.recheck and torch.is_grad_enabled()
            if not (is_checked and self._closures.has_missed(passes.solutions_on_each_path())):
                break
        layout = self.problem._instance.definition.variables.layout
        x = x.to(self._place.device, floating_dtype(params, x0, warm_start), copy=True)
        blocks = [x[..., block.start : block.stop].reshape((*x.shape[:-1], *block.shape)) for block in layout]
        return unflatten(layout.tree, blocks)

    def _param_tensors(self, params: Mapping[str, Any] | Tensor | None) -> list[Tensor]:
        instance = self.problem._instance
        structure, names = instance.definition.params, [*self._module_names, *self._tensor_names]
        own = dict(zip(names, [*self.param_modules, *self.param_tensors], strict=True))
        if isinstance(params, Tensor):
            others = [name for name in instance.sources if name not in own]
            if len(others) != 1:
                raise ModelError(
                    f"A tensor alone does not say which param it is. Pass a dict; the inputs are {others}."
                )
            params = {others[0]: params}
        values = structure.select(structure.updated({**instance.sources, **own}, params))
        return [as_tensor(value, label(PARAMS, name)) for name, value in zip(structure.names, values, strict=True)]

    def _solutions(
        self, closures: Closures, tensors: list[Tensor], arguments: SolveArguments, x0: Any, warm_start: Any
    ) -> tuple[Tensor, Passes]:
        inputs, params = CallInputs(), self.problem._instance.definition.params
        for name, shape, tensor in zip(params.names, params.shapes, tensors, strict=True):
            inputs.add(Slot(PARAMS, name, shape), tensor)
        closures.update(partial(self._first_params, tensors), arguments.recheck)
        for name, tensor in zip(
            closures.instance.definition.params.names[len(tensors) :], closures.as_params, strict=True
        ):
            inputs.add(Slot(PARAMS, name, tensor.shape), tensor)
        learnt = self._add_limits(inputs)
        arguments = _with_starts(inputs, closures, arguments, x0, warm_start)
        shape = inputs.shape()
        call = LayerCall(
            inputs.slots, partial(self._solve, torch.is_grad_enabled(), closures, arguments, inputs.slots, learnt)
        )
        self._note_solved(np.zeros(shape, bool))
        x, _ = Solutions.apply(call, shape.numel(), *inputs.flattened(shape), *closures.by_autograd)
        self._note_solved(call.passes.is_solved.reshape((*call.mapped, *shape)))
        return x.reshape(*shape, x.shape[-1]), call.passes

    def _note_solved(self, is_solved: Mask) -> None:
        with outside_func_transforms():  # it outlives any transform
            self.solved = torch.from_numpy(is_solved).to(self._place.device)

    def _first_params(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        instance = self.problem._instance
        params = instance.definition.params
        if any(
            0 in tensor.shape[: tensor.ndim - len(shape)] for tensor, shape in zip(tensors, params.shapes, strict=True)
        ):
            return instance.read_params()
        first = (plain_value(t)[(0,) * (t.ndim - len(shape))] for t, shape in zip(tensors, params.shapes, strict=True))
        return params.read(dict(zip(params.names, first, strict=True)))

    def _add_limits(self, inputs: CallInputs) -> list[Tensor]:
        """Returns the problem's own tensors for the limits that have been added."""
        registered, learnt, values = iter(self.limit_tensors), [], []
        for tensor in self._limits:
            if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
                learnt.append(tensor)
                values.append(next(registered) if isinstance(tensor, nn.Parameter) else tensor)
        if learnt:
            flat = torch.cat([value.reshape(-1).to("cpu", torch.float64) for value in values])
            inputs.add(Slot(LIMITS, "", flat.shape), flat)
        return learnt

    def _solve(
        self,
        is_recorded: bool,
        closures: Closures,
        arguments: SolveArguments,
        slots: Sequence[Slot],
        learnt: Sequence[Tensor],
        total: int,
        tensors: Sequence[Tensor],
    ) -> Passes:
        from nlpbridge.api.layer.passes import Passes  # loads SciPy's sparse solvers

        passes = Passes(closures, arguments, list(zip(slots, tensors, strict=False)), learnt, total, self.strict)
        self._results = passes.results
        try:
            passes.forward(partial(setattr, self.problem, "last_result"), is_recorded)
        finally:
            self.problem._flat.forget()
        return passes

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_results": self.results, "_closures": None}  # type: ignore[no-untyped-call]
        return state | {"problem": _Tied(self.problem)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        problem = state["problem"]
        super().__setstate__(state | {"problem": problem.value if isinstance(problem, _Tied) else problem})


class _Tied:
    """Pickles a problem so that it keeps its ties to the modules and tensors that are pickled with it."""

    def __init__(self, value: Problem) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        from nlpbridge.api.copying import packed, unpacked

        return unpacked, packed(self.value, (nn.Module, Tensor))

    def __deepcopy__(self, memo: dict[int, Any]) -> Problem:
        return copy.deepcopy(self.value, memo)


def _with_starts(
    inputs: CallInputs, closures: Closures, arguments: SolveArguments, x0: Any, warm_start: Any
) -> SolveArguments:
    """Add a call's starts to its inputs, and return the arguments that all its items share."""
    definition = closures.instance.definition
    variables, rows = definition.variables, definition.rows(closures.instance.model.capture).layout
    inputs.add_point(X0, x0, variables)
    if warm_start is None:
        return arguments
    if isinstance(warm_start, list | tuple):
        inputs.add_results(warm_start, variables, rows)
    elif not isinstance(warm_start, Result):
        inputs.add_warm_start(warm_start, variables, rows)
    has_point = not isinstance(warm_start, Mapping) or warm_start.get("x") is not None
    shared = warm_start if isinstance(warm_start, Result) else None
    return replace(arguments, warm_start=shared, x0=None if has_point else arguments.x0)


def _require_usable(problem: Problem, arguments: SolveArguments) -> None:
    """Refuse now what the first solve would refuse."""
    instance = problem._instance
    if arguments.solver is not None:
        choose_solver(arguments.solver, instance.task())
    instance.definition.bounds(instance.model.capture, arguments.lower, arguments.upper, arguments.limits)
    # Making a solve checks x0 and warm_start.
    Solve(instance.definition, instance.model, instance.history, instance.read_params(), arguments, lambda result: None)
