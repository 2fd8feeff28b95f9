"""The timer, the memory gauges and the scoreboard that every benchmark uses."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
MEGABYTE = 1e6


def chosen(known: Collection[str], description: str | None) -> list[str]:
    """The names on the command line, or all that are known."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; default all")
    names = parser.parse_args().names
    if unknown := set(names) - set(known):
        parser.error(f"unknown name: {', '.join(sorted(unknown))}")
    return names or list(known)


def best_seconds(call: Callable[[int], object], budget: float = 0.3) -> float:
    """Seconds per call: the best of five batches. `call` gets a counter, to vary its input."""
    call(0)
    once, _ = timed(call, 1)
    count = 2 * max(1, int(budget / 10 / once))
    batches = []
    for _ in range(5):
        start = time.perf_counter()
        for k in range(count):
            call(k)
        batches.append((time.perf_counter() - start) / count)
    return min(batches)


def side_by_side(*calls: Callable[[int], object], turns: int = 3, budget: float = 0.3) -> list[float]:
    """Best seconds per call of each. They take turns, so that a busy spell cannot favour one."""
    rounds = [[best_seconds(call, budget) for call in calls] for _ in range(turns)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def timed(call: Callable[..., T], *args: Any, **keywords: Any) -> tuple[float, T]:
    """The seconds that one call took, and its result."""
    start = time.perf_counter()
    result = call(*args, **keywords)
    return time.perf_counter() - start, result


def resident_bytes() -> int:
    """The memory that this process holds now."""
    gc.collect()
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    """The most memory that this process has held."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux getrusage would count the parent's peak too.
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    """Call a module-level function in a new interpreter, so that its memory is its own."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


class Scoreboard:
    """Prints each figure beside its target, and remembers the misses."""

    def __init__(self) -> None:
        self.missed: list[str] = []

    def at_most(self, label: str, figure: float, target: float, unit: str = "x") -> None:
        self.record(label, f"{figure:.3g}{unit}", f"at most {target:.3g}{unit}", figure <= target)

    def at_least(self, label: str, figure: float, target: float, unit: str = "x") -> None:
        self.record(label, f"{figure:.3g}{unit}", f"at least {target:g}{unit}", figure >= target)

    def record(self, label: str, figure: str, target: str, met: bool) -> None:
        print(f"  {'ok' if met else 'MISSED':<7}{label}: {figure} (target: {target})", flush=True)
        if not met:
            self.missed.append(label)

    def finish(self) -> None:
        """Exit with status 1 if a target was missed."""
        if self.missed:
            sys.exit("Missed: " + "; ".join(self.missed))
