"""Counting graphs, saved bytes and backward passes, so that tests of cost need no clock."""

import gc
import weakref
from contextlib import contextmanager

import torch


class Token:
    """Stands in a graph for one saved tensor, and dies with that graph."""

    def __init__(self, tensor):
        self.tensor = tensor.detach()


class Saved:
    """The tensors that autograd has saved, and which of them are still held."""

    def __init__(self):
        self.tokens = weakref.WeakSet()
        self.total = 0
        self.most_alive = 0

    def pack(self, tensor):
        token = Token(tensor)
        self.tokens.add(token)
        self.total += 1
        self.most_alive = max(self.most_alive, len(self.tokens))
        return token

    def alive(self):
        return len(self.tokens)

    def bytes_alive(self):
        storages = (token.tensor.untyped_storage() for token in self.tokens)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextmanager
def saved_tensors():
    """The cycle collector is off meanwhile: a graph that waits for it counts as alive."""
    saved = Saved()
    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda token: token.tensor):
            yield saved
    finally:
        gc.enable()


def count_backward_passes(monkeypatch):
    """A list that gains an entry whenever autograd's engine is run."""
    passes = []
    engine = torch.autograd.Variable._execution_engine

    class CountingEngine:
        def run_backward(self, *args, **keywords):
            passes.append(None)
            return engine.run_backward(*args, **keywords)

    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", CountingEngine())
    return passes
