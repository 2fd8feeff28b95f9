"""Problems with networks on a CUDA device, beside the CPU and beside plain autograd on the same device."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import nlpbridge as nb
from benchmarks.measure import MEGABYTE, Scoreboard, side_by_side, timed
from benchmarks.networks import convolutional, mlp

F64 = torch.float64


def neural_mpc(width: int, device: str, horizon: int = 50) -> nb.Problem:
    """The workload of that name, with its network on `device`."""
    net = mlp(10, width, width, 8).requires_grad_(False).to(device)

    def dynamics(v):
        s = v["s"]
        return s[1:] - s[:-1] - 0.2 * net(torch.cat([s[:-1], v["u"]], dim=1))

    return nb.Problem(
        lambda v: v["s"].square().sum() + 0.1 * v["u"].square().sum(),
        {"s": torch.ones(horizon + 1, 8, device=device), "u": torch.zeros(horizon, 2, device=device)},
        lower={"u": -2.0},
        upper={"u": 2.0},
        constraints={
            "dynamics": nb.Constraint(dynamics, equals=0),
            "start": nb.Constraint(lambda v: v["s"][0], equals=1),
        },
    )


def against_the_cpu(width: int, board: Scoreboard) -> None:
    problems = [neural_mpc(width, device) for device in ("cuda", "cpu")]
    on_gpu, on_cpu = [problem.solve("ipopt") for problem in problems]
    turns = [[timed(problem.solve, "ipopt")[0] for problem in problems] for _ in range(3)]
    gpu_seconds, cpu_seconds = np.min(turns, axis=0)
    print(
        f"neural_mpc, {width} wide: {gpu_seconds * 1e3:.0f} ms on the GPU and {cpu_seconds * 1e3:.0f} ms on "
        f"one thread of the CPU ({cpu_seconds / gpu_seconds:.2f}x); {on_gpu.nit} and {on_cpu.nit} iterations"
    )
    difference = abs(on_gpu.fun / on_cpu.fun - 1) if on_gpu.success and on_cpu.success else np.inf
    board.at_most(f"neural_mpc, {width} wide, difference from the CPU's optimum", difference, 1e-8, "")


def against_autograd(name: str, loss: Callable, x0: Tensor | nn.Module, board: Scoreboard) -> None:
    """Both get the point as a NumPy array, and give the value and the gradient on the host, as a solver needs them."""
    problem = nb.Problem(loss, x0)
    x = problem.x0.copy()
    leaves = list(x0.parameters()) if isinstance(x0, nn.Module) else [x0.requires_grad_()]

    def ours(step: int) -> tuple[float, np.ndarray]:
        x[0] += 1e-9 * step
        return problem.objective(x), problem.gradient(x)

    def plain(_: int) -> tuple[float, np.ndarray]:
        nn.utils.vector_to_parameters(torch.from_numpy(x).cuda(), leaves)
        value = loss(x0)
        return value.item(), nn.utils.parameters_to_vector(torch.autograd.grad(value, leaves)).cpu().numpy()

    (_, found), (_, expected) = ours(0), plain(0)
    our_seconds, plain_seconds = side_by_side(lambda count: ours(count + 1), plain)
    print(
        f"{name}, {problem.n:,} variables: nlpbridge {our_seconds * 1e3:.2f} ms, plain {plain_seconds * 1e3:.2f} ms; "
        f"peak {torch.cuda.max_memory_allocated() / MEGABYTE:.0f} MB on the device"
    )
    torch.cuda.reset_peak_memory_stats()
    board.at_most(f"{name}, difference from autograd", abs(found - expected).max() / abs(expected).max(), 1e-9, "")
    board.at_most(f"{name}, objective and gradient against a plain pass", our_seconds / plain_seconds, 1.3)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    board = Scoreboard()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for width in (256, 2048):
        against_the_cpu(width, board)

    inputs, labels = torch.randn(4096, 784, dtype=F64, device="cuda"), torch.randint(10, (4096,), device="cuda")
    weights = mlp(784, 1024, 192, 10).cuda()
    against_autograd("A network's weights", lambda net: functional.cross_entropy(net(inputs), labels), weights, board)

    classifier = convolutional(3, 64, 128, 256, 512, 1024).requires_grad_(False).cuda()
    image = torch.rand(1, 3, 224, 224, dtype=F64, device="cuda")
    against_autograd("A network's input image", lambda x: classifier(x).log_softmax(1)[0, 3], image, board)
    board.finish()


if __name__ == "__main__":
    main()
