"""Layer: a solve as a differentiable function of its params."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.problem import Problem
from nlpbridge.api.result import Result
from nlpbridge.api.solve import Solve
from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import as_array
from nlpbridge.modeling.constraints import OBJECTIVE
from nlpbridge.modeling.pytree import unflatten
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Vector
from nlpbridge.pytorch.torch_internals import never_compiled
from nlpbridge.solvers.strategy.dispatch import choose_solver


class Layer(nn.Module):
    """A problem's solution as a function of its params, differentiable once.

    `layer(params)` returns float64 tensors structured like `Result.x`. `params` may name just some
    entries, and one extra leading dimension on any of them is a batch, solved case by case. Gradients
    reach the params that require them, a module's weights included, and nothing else that the functions use.

    A failed solve raises SolverError. The backward pass raises ModelError where the solution has no
    derivative, and warns (RuntimeWarning) where it has only a one-sided one.

    Args:
        problem: A Problem with `params`. Its modules and `nn.Parameter`s become this layer's.
        solve_arguments: Arguments for each `problem.solve`.

    Attributes:
        results: The Result of each solve in the latest call.
    """

    def __init__(self, problem: Problem, **solve_arguments: Any) -> None:
        super().__init__()
        if not isinstance(problem, Problem):
            raise ModelError(f"Layer takes a Problem; got a {type(problem).__name__}.")
        if not problem._instance.definition.params.given:
            raise ModelError("A Layer is a function of its problem's params. Make the Problem with params={...}.")
        arguments = SolveArguments.from_keywords(solve_arguments, "Layer")
        for name in ("lower", "upper", "limits"):
            if any(tensor.requires_grad for tensor in _tensors_in(solve_arguments.get(name))):
                raise ModelError(
                    f"{name} requires a gradient, which only params get. Make the limit a param, and use it in "
                    "a constraint: Constraint(lambda x, p: x - p['limit'], upper=0)."
                )
        _require_usable(problem, arguments)
        params = solve_arguments.pop("params", None)
        self.problem = problem if params is None else problem.with_params(params)
        self.solve_arguments = solve_arguments
        self.results: list[Result] = []
        owned = self.problem._instance.sources.values()
        self.param_modules = nn.ModuleList(source for source in owned if isinstance(source, nn.Module))
        self.param_tensors = nn.ParameterList(source for source in owned if isinstance(source, nn.Parameter))

    @never_compiled
    def forward(self, params: Mapping[str, Any] | None = None) -> Any:
        """The solution for these params."""
        instance = self.problem._instance
        definition = instance.definition
        sources = definition.params.select(definition.params.updated(instance.sources, params))
        shapes = definition.params.shapes
        leaves = [_with_dimensions(source) for source in sources]
        batched = {k: leaf for k, leaf in enumerate(leaves) if leaf.ndim == len(shapes[k]) + 1}
        sizes = {definition.params.names[k]: len(leaf) for k, leaf in batched.items()}
        if len(set(sizes.values())) > 1:
            raise ModelError(f"The params disagree about the size of the batch: {sizes}.")

        self.results = []
        layout = definition.variables.layout
        batch = tuple(set(sizes.values()))
        if not batch:
            flat = self._solve(leaves, "The solve")
        else:
            cases = [[leaf[i] if k in batched else leaf for k, leaf in enumerate(leaves)] for i in range(batch[0])]
            solved = [self._solve(case, f"The solve for item {i} of the batch") for i, case in enumerate(cases)]
            empty = torch.zeros(0, layout.size, dtype=torch.float64, device=layout.device)
            flat = torch.stack(solved) if solved else empty
        blocks = [flat[..., block.start : block.stop].reshape((*batch, *block.shape)) for block in layout]
        return unflatten(layout.tree, blocks)

    def _solve(self, leaves: Sequence[Any], subject: str) -> Tensor:
        from nlpbridge.sensitivity.optimum import require_success

        params = dict(zip(self.problem._instance.definition.params.names, leaves, strict=True))
        result = self.problem.solve(params=params, **self.solve_arguments)
        self.results.append(result)
        require_success(result._solution, subject)
        return _ImplicitSolution.apply(result._solution, self.solve_arguments.get("recheck", True), *leaves)


class _ImplicitSolution(torch.autograd.Function):
    """The flat solution. Its derivative follows from the optimality conditions, which hold for all nearby params."""

    @staticmethod
    def forward(ctx: Any, solution: Solution, recheck: bool, *leaves: Any) -> Tensor:
        from nlpbridge.sensitivity.optimum import Optimum  # loads SciPy's sparse solvers

        ctx.solution, ctx.optimum, evaluator = solution, Optimum(solution), solution.evaluator()
        ctx.values = np.append(evaluator.objective(ctx.optimum.x), evaluator.constraints(ctx.optimum.x))
        ctx.leaves, ctx.recheck = leaves, recheck
        return torch.tensor(ctx.optimum.x, device=solution.variables.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        from nlpbridge.sensitivity.param_gradients import param_gradients

        optimum, solution = ctx.optimum, ctx.solution
        optimum.require_derivative()
        optimum.warn_of_borderline_limits()
        optimum.warn_of_dependent_rows()
        along_variables, along_rows = optimum.solve(upstream.detach().cpu().numpy())
        wanted = [k for k, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted]
        if ctx.recheck:
            _require_unchanged(solution, ctx.values, optimum.x)
        # With K [v, w] = [upstream, 0], the gradient is that of -(v · ∇ₓL + w · g) in the params.
        found = param_gradients(solution, wanted, optimum.x, optimum.multipliers, -along_variables, -along_rows)

        gradients: list[Tensor | None] = [None] * len(solution.params)
        for k, gradient in zip(wanted, found, strict=True):
            if not gradient.isfinite().all() and upstream.isfinite().all():
                name = solution.definition.params.names[k]
                raise ModelError(f"The solution's derivative in params[{name!r}] is not finite.")
            gradients[k] = _FirstOrderOnly.apply(gradient.to(ctx.leaves[k]), upstream, *ctx.leaves)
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


def _require_unchanged(solution: Solution, then: Vector, x: Vector) -> None:
    """`then` holds the objective and the constraints at `x`, as they were in the forward pass."""
    capture, params = solution.require_capture(), solution.params
    before = {OBJECTIVE: then[:1]} | {block.name: then[1 + block.start : 1 + block.stop] for block in solution.rows}
    if not capture.is_current() or any(
        capture.difference(name, before[name], now, x, params) for name, now in capture.plain.values(x, params).items()
    ):
        raise ModelError(
            "The problem's functions changed between a Layer's forward and backward passes. "
            "Pass whatever changes through params."
        )


def _with_dimensions(source: Any) -> Any:
    """A param as a tensor or an array, so that it can be seen to be a batch."""
    if isinstance(source, Tensor | np.ndarray):
        return source
    if any(tensor.requires_grad for tensor in _tensors_in(source)):
        return torch.stack([torch.as_tensor(_with_dimensions(item), dtype=torch.float64) for item in source])
    return as_array(source, "params")


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
