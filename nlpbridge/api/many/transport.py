"""Problems and cases on their way to a worker, what the worker does, and results on their way back."""

from __future__ import annotations

import hashlib
import io
import pickle
import traceback
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import torch

from nlpbridge import process
from nlpbridge.api.instance import Instance
from nlpbridge.api.many.batches import solve_cases
from nlpbridge.api.result import Result
from nlpbridge.errors import ModelError
from nlpbridge.model.model import Capture
from nlpbridge.modeling.solution import Solution
from nlpbridge.pytorch import faults

MOST_PROBLEMS_KEPT = 4
ARRAY_DTYPES = (torch.float64, torch.float32, torch.int64, torch.int32, torch.bool)

_compiled: OrderedDict[str, Instance] = OrderedDict()
_opened: OrderedDict[str, Instance] = OrderedDict()  # by ticket, with their params
_compiled_lock = process.new_lock()


class _DataPickler(cloudpickle.Pickler):
    """Sends plain tensors as arrays: ten times quicker, and without their graphs."""

    def reducer_override(self, value: Any) -> Any:
        if (
            type(value) is torch.Tensor
            and value.is_cpu
            and value.layout == torch.strided
            and value.dtype in ARRAY_DTYPES
        ):
            return _tensor, (value.numpy(force=True),)
        return super().reducer_override(value)


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def dumps(value: Any) -> bytes:
    """Cases and results as bytes, which every executor passes on as they are."""
    stream = io.BytesIO()
    _DataPickler(stream).dump(value)
    return stream.getvalue()


@dataclass(frozen=True)
class Shipment:
    """A problem, packed once for all of its cases. `key` stays the same when only the params change."""

    key: str
    pickled: bytes
    params: bytes
    probe: bytes  # what the functions do in the sending process
    outlines: bytes  # the same, for a worker whose processor rounds differently

    @classmethod
    def of(cls, instance: Instance, capture: Capture) -> Shipment:
        """Pack a problem."""
        definition = instance.definition
        try:
            key, packed = hashlib.sha256(dumps(definition)).hexdigest(), pickle.dumps(instance)
        except Exception as error:
            raise ModelError(
                f"The problem cannot be sent to a worker: {error}. Its functions must not refer to such objects. "
                "Without an executor, or with a ThreadPoolExecutor, nothing is sent."
            ) from error
        params = dict(zip(definition.params.names, instance.read_params(), strict=True))
        return cls(key, packed, dumps(params), dumps(capture.probe), dumps(capture.plain.outlines(capture.probe)))

    def open(self) -> Instance:
        """The problem, compiled only the first time that this process sees it."""
        known = _keep(_compiled, self.key, _compiled.get(self.key) or pickle.loads(self.pickled))
        instance = known.with_params(pickle.loads(self.params))
        # A function of an importable module travels by name, and finds that module's globals as they are here.
        probe = pickle.loads(self.probe)
        plain = instance.refresh().plain
        here = plain.run(probe.x, probe.params)
        for name, digest in here.digests.items():
            differs = name in probe.changes(here) if name in probe.unsteady else digest != probe.digests[name]
            if differs and not pickle.loads(self.outlines)[name].matches(plain.outlines(probe, [name])[name]):
                raise ModelError(
                    f"On the worker, {faults.function_label(name)} is not what it is here. A function in an importable "
                    "module uses the worker's own copy of that module and its globals. Pass what differs through "
                    "params or a closure, or make the same change on the workers."
                )
        return instance


def _keep(kept: OrderedDict[str, Instance], key: str, instance: Instance) -> Instance:
    kept[key] = instance
    kept.move_to_end(key)
    if len(kept) > MOST_PROBLEMS_KEPT:
        kept.popitem(last=False)
    return instance


def solve_on_worker(ticket: str, number: int, shipment: Shipment | None, cases: Sequence[bytes]) -> bytes | None:
    """Solve packed cases, and pack their solutions together, so that what they share travels once.

    `ticket` names one call of `solve_many`. The answer is None if this worker has not had that call's shipment.
    `number` makes the task unlike any other, since Dask runs equal tasks only once.
    """
    with _compiled_lock:
        instance = _opened.get(ticket)
        if instance is None:
            if shipment is None:
                return None
            instance = _keep(_opened, ticket, shipment.open())
    results = dict(solve_cases(instance, [pickle.loads(case) for case in cases], threads=1))
    return dumps([_serialisable(results[position]._solution) for position in range(len(cases))])


def _serialisable(solution: Solution) -> Solution:
    """An exception loses its traceback in a pickle, and not every kind survives one."""
    error = solution.outcome.raw
    if not isinstance(error, BaseException):
        return solution
    try:
        copy = pickle.loads(dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("On the worker:\n" + "".join(traceback.format_exception(error)))
    return replace(solution, outcome=replace(solution.outcome, raw=copy))


def arrived(instance: Instance, capture: Capture, packed: bytes) -> list[Result]:
    """A worker's solutions, joined to the problem again so that they can be explained and differentiated."""
    solutions = pickle.loads(packed)
    return [Result(replace(solution, definition=instance.definition, capture=capture)) for solution in solutions]
