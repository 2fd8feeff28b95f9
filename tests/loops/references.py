"""Loops and roots written out in plain PyTorch, which autograd differentiates step by step."""

import torch
from torch.autograd.functional import jacobian


def python_loop(step, state, inputs, *args):
    states = []
    for entry in zip(*inputs, strict=True) if isinstance(inputs, tuple) else inputs:
        states.append(state := step(state, entry, *args))
    return tuple(map(torch.stack, zip(*states, strict=True))) if isinstance(state, tuple) else torch.stack(states)


def newton_steps(residual, guess, *args, count=8):
    """The last two steps are recorded, with the Jacobian held fixed, which makes two derivatives exact."""
    z = guess.detach().double()
    for number in range(count):
        if number < count - 1:
            slope = jacobian(lambda at: residual(at, *args).reshape(-1), z.detach()).reshape(z.numel(), -1)
        z = z - torch.linalg.solve(slope, residual(z, *args).reshape(-1)).view(z.shape)
        z = z.detach() if number < count - 2 else z
    return z


def random_step(rng, width):
    """A seeded map of a state, an input and three shared numbers, each entry of which reads only some of them."""
    unary = [torch.sin, torch.tanh, torch.square, torch.sigmoid, lambda u: u]
    plans = [(rng.integers(len(unary), size=2), rng.integers(width + 5, size=3)) for _ in range(width)]

    def step(state, entry, shared):
        known = [*state, *entry, *shared]
        return torch.stack(
            [0.3 * unary[f](known[a]) * known[b].cos() + 0.3 * unary[g](known[c]).sin() for (f, g), (a, b, c) in plans]
        )

    return step
