"""IPOPT's callbacks as they are usually written by hand: dense derivatives from torch.func."""

from __future__ import annotations

import numpy as np
import torch

from benchmarks.workloads import Workload

# Beyond this the dense matrices, and the batched passes that fill them, take gigabytes.
MOST_VARIABLES = 2000


class DenseAutograd:
    """A workload behind cyipopt's protocol."""

    def __init__(self, w: Workload) -> None:
        self.w = w
        self.sizes = [start.numel() for start in w.x0.values()]
        self.lower_triangle = np.tril_indices(sum(self.sizes))

    def unpack(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = zip(self.w.x0.items(), x.split(self.sizes), strict=True)
        return {name: part.reshape(start.shape) for (name, start), part in parts}

    def f(self, x: torch.Tensor) -> torch.Tensor:
        return self.w.objective(self.unpack(x))

    def g(self, x: torch.Tensor) -> torch.Tensor:
        variables = self.unpack(x)
        return torch.cat([fun(variables).reshape(-1) for fun, _, _ in self.w.constraints.values()])

    def objective(self, x: np.ndarray) -> float:
        return self.f(torch.tensor(x)).item()

    def gradient(self, x: np.ndarray) -> np.ndarray:
        return torch.func.grad(self.f)(torch.tensor(x)).numpy()

    def constraints(self, x: np.ndarray) -> np.ndarray:
        return self.g(torch.tensor(x)).numpy()

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        return torch.func.jacrev(self.g)(torch.tensor(x)).numpy().ravel()

    def hessian(self, x: np.ndarray, lagrange: np.ndarray, obj_factor: float) -> np.ndarray:
        def lagrangian(at: torch.Tensor) -> torch.Tensor:
            return obj_factor * self.f(at) + self.g(at) @ torch.tensor(lagrange)

        # Reverse over reverse is quicker on these workloads than torch.func.hessian.
        return torch.func.jacrev(torch.func.grad(lagrangian))(torch.tensor(x)).numpy()[self.lower_triangle]
