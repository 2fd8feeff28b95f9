"""Handing out the cases, and collecting their results in order."""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from contextlib import closing
from typing import Any

import torch

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.instance import Instance
from nlpbridge.api.many.batches import Finished, solve_cases
from nlpbridge.api.many.cases import Case, failed, merged, require_cases
from nlpbridge.api.result import Result
from nlpbridge.errors import ModelError
from nlpbridge.solvers.strategy.dispatch import choose_solver

SECONDS_BETWEEN_REPORTS = 0.2
CHUNKS_PER_WORKER = 8
ASSUMED_WORKERS = 32


def solve_many(
    instance: Instance, cases: Iterable[Case], executor: Executor | None, shared: dict[str, Any]
) -> list[Result]:
    """Solve every case; see `Problem.solve_many`."""
    if executor is not None and not isinstance(executor, Executor):
        raise ModelError(
            f"executor must be a concurrent.futures.Executor; got a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    _check_shared(instance, shared)
    verbose = shared.pop("verbose", False)
    listed = [merged(shared, case) for case in require_cases(cases)]
    if executor is None:
        finished = solve_cases(instance, listed, torch.get_num_threads())
    elif isinstance(executor, ThreadPoolExecutor):
        finished = _on_threads(instance, listed, executor)
    else:
        finished = _on_workers(instance, listed, executor)

    results: dict[int, Result] = {}
    started = reported = time.perf_counter()
    failures = 0
    try:
        with closing(finished):
            for position, result in finished:
                results[position] = result
                failures += not result.success
                now, is_last = time.perf_counter(), len(results) == len(listed)
                if verbose and (len(results) == 1 or is_last or now - reported >= SECONDS_BETWEEN_REPORTS):
                    reported = now
                    line = f"\r{len(results)}/{len(listed)} cases, {failures} failed, {now - started:.1f} s"
                    print(line, end="\n" if is_last else "", flush=True)
    except KeyboardInterrupt as interrupt:
        vars(interrupt)["results"] = [results.get(position) for position in range(len(listed))]
        interrupt.add_note(f"{len(results)} cases had finished; they are in this exception's `results`.")
        raise
    return [results[position] for position in range(len(listed))]


def _check_shared(instance: Instance, shared: Case) -> None:
    """Raise at once for a mistake that would fail every case."""
    solver = SolveArguments.from_keywords(shared, "solve_many").solver
    if solver is not None:
        choose_solver(solver, instance.task())


def _on_threads(instance: Instance, cases: Sequence[Case], executor: Executor) -> Finished:
    """Each result comes as it is finished, and each chunk's future after its last one."""
    arrivals, is_over = queue.SimpleQueue[tuple[int, Result] | Future[None]](), threading.Event()

    def solve_chunk(chunk: range) -> None:
        for offset, result in solve_cases(instance, cases[chunk.start : chunk.stop], threads=1):
            arrivals.put((chunk[offset], result))
            if is_over.is_set():
                return

    pending: set[Future[None]] = set()
    try:
        for chunk in _chunks(len(cases), _worker_count(executor)):
            pending.add(future := executor.submit(solve_chunk, chunk))
            future.add_done_callback(arrivals.put)
        while pending:
            if isinstance(arrival := arrivals.get(), Future):
                pending.remove(arrival)
                arrival.result()
            else:
                yield arrival
    finally:
        is_over.set()
        for future in pending:
            future.cancel()


def _on_workers(instance: Instance, cases: Sequence[Case], executor: Executor) -> Finished:
    from nlpbridge.api.many import transport  # loads cloudpickle

    capture = instance.refresh()  # what the workers must capture too
    shipment, ticket, numbers = transport.Shipment.of(instance, capture), uuid.uuid4().hex, itertools.count()
    workers = _worker_count(executor)
    # An executor does not say which worker will get a task. So the first chunks carry the problem, one for each
    # worker, and a later one carries it only when it has come back from a worker that has none.
    waiting = deque((list(chunk), k < workers) for k, chunk in enumerate(_chunks(len(cases), workers)))
    most_pending = 2 * workers  # few at first, or a worker without the problem would send them all back
    pending: dict[Future[bytes | None], list[int]] = {}

    def submit(chunk: Sequence[int], with_problem: bool) -> Finished:
        """Send the chunk, yielding the cases that cannot be sent."""
        packed = {}
        for position in chunk:
            try:
                packed[position] = transport.dumps(cases[position])
            except Exception as error:
                yield position, failed(instance, cases[position], error)
        task = ticket, next(numbers), shipment if with_problem else None, list(packed.values())
        try:
            pending[executor.submit(transport.solve_on_worker, *task)] = list(packed)
        except BrokenExecutor as error:
            yield from ((position, failed(instance, cases[position], error)) for position in packed)

    try:
        while waiting or pending:
            while waiting and len(pending) < most_pending:
                yield from submit(*waiting.popleft())
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                positions = pending.pop(future)
                error = CancelledError() if future.cancelled() else future.exception()
                if error is None and (solved := future.result()) is not None:
                    most_pending += 1
                    yield from zip(positions, transport.arrived(instance, capture, solved), strict=True)
                elif error is None:
                    waiting.appendleft((positions, True))
                elif len(positions) > 1 and not isinstance(error, CancelledError | ModelError):
                    # One case may have killed its worker; alone, it takes no other with it.
                    waiting.extendleft(([position], False) for position in reversed(positions))
                else:
                    yield from ((position, failed(instance, cases[position], error)) for position in positions)
    finally:
        for future in pending:
            future.cancel()


def _chunks(count: int, workers: int) -> Iterator[range]:
    """A task costs as much as a small solve, so cases go in chunks, which shrink so that the workers end together."""
    start, largest = 0, math.ceil(count / (CHUNKS_PER_WORKER * workers))
    while start < count:
        size = min(largest, math.ceil((count - start) / (2 * workers)))
        yield range(start, start + size)
        start += size


def _worker_count(executor: Executor) -> int:
    """The Executor protocol does not tell, but process pools and Dask do. Only speed depends on it."""
    client = getattr(executor, "_client", None)
    if client is not None and hasattr(client, "nthreads"):
        return sum(client.nthreads().values()) or ASSUMED_WORKERS
    return int(getattr(executor, "_max_workers", ASSUMED_WORKERS))
