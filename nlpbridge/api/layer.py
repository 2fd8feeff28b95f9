"""Layer: a solve as a differentiable function of its params."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.param_batch import ParamBatch, tensors_in
from nlpbridge.api.problem import Problem
from nlpbridge.api.result import Result
from nlpbridge.api.solve import Solve
from nlpbridge.errors import ModelError
from nlpbridge.modeling.pytree import unflatten
from nlpbridge.pytorch.torch_internals import never_compiled
from nlpbridge.solvers.strategy.dispatch import choose_solver

if TYPE_CHECKING:
    from nlpbridge.api.layer_passes import Passes, Results


class Layer(nn.Module):
    """A problem's solution as a function of its params, differentiable once.

    `layer(params)` returns float64 tensors structured like `Result.x`. `params` may name just some
    entries, and one extra leading dimension on any of them is a batch, solved on PyTorch's threads.
    Gradients reach the params that require them, a module's weights included, and nothing else that the functions use.

    A failed solve raises SolverError. The backward pass raises ModelError where the solution has no
    derivative, and warns (RuntimeWarning) where it has only a one-sided one.

    Args:
        problem: A Problem with `params`. Its modules and `nn.Parameter`s become this layer's.
        solve_arguments: Arguments for each `problem.solve`.
    """

    def __init__(self, problem: Problem, **solve_arguments: Any) -> None:
        super().__init__()
        if not isinstance(problem, Problem):
            raise ModelError(f"Layer takes a Problem; got a {type(problem).__name__}.")
        if not problem._instance.definition.params.given:
            raise ModelError("A Layer is a function of its problem's params. Make the Problem with params={...}.")
        arguments = SolveArguments.from_keywords(solve_arguments, "Layer")
        for name in ("lower", "upper", "limits"):
            if any(tensor.requires_grad for tensor in tensors_in(solve_arguments.get(name))):
                raise ModelError(
                    f"{name} requires a gradient, which only params get. Make the limit a param, and use it in "
                    "a constraint: Constraint(lambda x, p: x - p['limit'], upper=0)."
                )
        _require_usable(problem, arguments)
        params = solve_arguments.pop("params", None)
        self.problem = problem if params is None else problem.with_params(params)
        self.solve_arguments = solve_arguments
        self._results: list[Result] | Results = []
        owned = self.problem._instance.sources.values()
        self.param_modules = nn.ModuleList(source for source in owned if isinstance(source, nn.Module))
        self.param_tensors = nn.ParameterList(source for source in owned if isinstance(source, nn.Parameter))

    @property
    def results(self) -> list[Result]:
        """The Result of each solve in the latest call."""
        results = self._results
        if not isinstance(results, list):
            results = self._results = [results[item] for item in range(results.count)]
        return results

    @results.setter
    def results(self, results: list[Result]) -> None:
        self._results = results

    @never_compiled
    def forward(self, params: Mapping[str, Any] | None = None) -> Any:
        """The solution for these params."""
        from nlpbridge.api.layer_passes import Passes  # loads SciPy's sparse solvers

        problem, instance = self.problem, self.problem._instance
        definition, layout = instance.definition, instance.definition.variables.layout
        given = ParamBatch(
            definition.params, definition.params.select(definition.params.updated(instance.sources, params))
        )
        passes = Passes(instance, SolveArguments.from_keywords(self.solve_arguments, "Layer"), given)
        self._results = passes.results
        try:
            x = torch.from_numpy(passes.forward(partial(setattr, problem, "last_result"))).to(layout.device)
        finally:
            problem._flat.forget()
        flat = _ImplicitSolution.apply(passes, x, *given.leaves) if given.total else x
        blocks = [flat[:, block.start : block.stop].reshape((*given.shape, *block.shape)) for block in layout]
        return unflatten(layout.tree, blocks)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_results": self.results}  # type: ignore[no-untyped-call]


class _ImplicitSolution(torch.autograd.Function):
    """The flat solutions. Their derivatives follow from the optimality conditions, which hold for all nearby params."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, x: Tensor, *leaves: Any) -> Tensor:
        ctx.passes = passes
        return x.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        leaves, wanted = (
            ctx.passes.params.leaves,
            [k for k, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted],
        )
        gradients: list[Tensor | None] = [None] * len(leaves)
        for k, gradient in zip(wanted, ctx.passes.backward(upstream.numpy(force=True), wanted), strict=True):
            gradients[k] = _FirstOrderOnly.apply(torch.from_numpy(gradient).to(leaves[k]), upstream, *leaves)
        return None, None, *gradients


class _FirstOrderOnly(torch.autograd.Function):
    """Ties a gradient to all that it depends on, so that differentiating it again raises, and never gives zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Any) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise ModelError("A Layer has first derivatives only; its gradient cannot be differentiated again.")


def _require_usable(problem: Problem, arguments: SolveArguments) -> None:
    """Refuse now what the first solve would refuse."""
    instance = problem._instance
    if arguments.solver is not None:
        choose_solver(arguments.solver, instance.task())
    instance.definition.bounds(instance.model.capture, arguments.lower, arguments.upper, arguments.limits)
    # Making a solve checks x0 and warm_start.
    Solve(instance.definition, instance.model, instance.history, instance.read_params(), arguments, lambda result: None)
