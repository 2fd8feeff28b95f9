"""What can go wrong in a user's function, and the line to blame."""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

import numpy as np
import scipy
import torch

from nlpbridge.errors import PACKAGE_FOLDER, UNKNOWN_LINE, Line, ModelError
from nlpbridge.pytorch import torch_internals

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
TORCH_HOOKS_FOLDER = os.path.join(TORCH_FOLDER, "nn", "utils", "")
_NUMPY_FOLDER, _SCIPY_FOLDER = (library.__path__[0] + os.sep for library in (np, scipy))
_LIBRARY_FILES = (PACKAGE_FOLDER, TORCH_FOLDER, _NUMPY_FOLDER, _SCIPY_FOLDER, "<frozen ")
_LIBRARY_FILES += (contextlib.__file__, copy.__file__, functools.__file__)  # type: ignore[assignment]
_GAUSSIAN_LOSS = torch.nn.functional.gaussian_nll_loss.__code__  # validates its variance as a distribution does

LEAVES_THE_GRAPH = "takes a value that depends on the variables out of PyTorch, where its derivative is lost"
STAY_IN_TORCH = (
    "Keep it a tensor and use torch functions (torch.sin, not math.sin or np.sin), "
    "or wrap the outside code in a torch.autograd.Function that has a backward."
)
IS_RANDOM = "draws random numbers, so the function would differ from one evaluation to the next"
_INTEGRATORS = ("torchdiffeq", "torchode", "torchdyn")  # libraries whose steps are chosen in Python
USE_ODEINT = "For a differential equation, use nb.odeint(rate, start, times), which compiles."
FIX_THE_DRAW = "Call model.eval() to turn dropout off, or draw the numbers once, outside the function."


class NotCapturable(BaseException):
    """Ends a capture in favour of the eager engine. User code that catches Exception cannot stop it."""

    def __init__(self, reason: str) -> None:
        packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in user_frames()}
        inside = "".join(f", inside {name}" for name in _INTEGRATORS if name in packages)
        super().__init__(f"{quote_line(user_line())} {reason}{inside}")


def with_advice(message: str) -> str:
    """A message about a slower route, with the way out if it blames another library's integrator."""
    blames = any(f"{os.sep}{name}{os.sep}" in message or f"inside {name}" in message for name in _INTEGRATORS)
    return f"{message} {USE_ODEINT}" if blames else message


@functools.lru_cache(maxsize=1024)  # asked several times for each operation that is recorded
def is_a_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FILES)


def user_line() -> Line:
    """The innermost line on the stack that is not a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_a_library(file := frame.f_code.co_filename):
            return Line(file, frame.f_lineno)
        frame = frame.f_back
    return UNKNOWN_LINE


def user_frames() -> Iterator[FrameType]:
    """The frames of the function that is running under a mode, without the libraries'."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != torch_internals.__file__:
        if not is_a_library(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def is_called_from(folder: str) -> bool:
    """Whether a file in `folder` is among the libraries' frames that the user's line has called."""
    return any(frame.f_code.co_filename.startswith(folder) for frame in _library_frames())


def _library_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_a_library(frame.f_code.co_filename):
        yield frame
        frame = frame.f_back


def leaves_the_graph(name: str, how: str) -> ModelError:
    """The error for a call, named by `how`, that is taking a varying value out of PyTorch now."""
    interpolates = is_called_from(os.path.join(_SCIPY_FOLDER, "interpolate")) or any(
        frame.f_code.co_name == "interp" for frame in _library_frames()
    )
    fix = (
        "For a table of values, use nb.Interpolant(points, values), which compiles." if interpolates else STAY_IN_TORCH
    )
    if is_called_from(os.path.join(_SCIPY_FOLDER, "integrate", "_ivp")) or any(
        frame.f_code.co_name == "odeint" and frame.f_code.co_filename.startswith(_SCIPY_FOLDER)
        for frame in _library_frames()
    ):
        fix = USE_ODEINT
    return model_error(name, f"{how} {LEAVES_THE_GRAPH}", fix)


def reads_what_was_stored(reader: str, writer: str) -> ModelError:
    return model_error(
        reader,
        f"this uses a tensor that {function_label(writer)} computed from the variables and stored. "
        "A solver calls the functions in any order, so it would belong to another point",
        "Compute it in both functions, with a shared helper. Compiled code does the common work once.",
    )


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` made the exception, and not some operation that went wrong."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def raising_line(error: BaseException) -> Line:
    lines = [Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if not is_a_library(line.file)), UNKNOWN_LINE)


def quote_line(line: Line) -> str:
    """The line's place, with its source text if that can be found."""
    text = linecache.getline(*line).strip()
    return f"{line} (`{text}`)" if text else str(line)


def function_label(name: str) -> str:
    """What messages call the function of this name."""
    return "the objective" if name == "objective" else f"constraint {name!r}"


def subject(name: str) -> str:
    """The label at the start of a sentence."""
    return function_label(name)[0].upper() + function_label(name)[1:]


def model_error(name: str, cause: str, fix: str, line: Line | None = None) -> ModelError:
    return ModelError(f"In {function_label(name)}, at {quote_line(line or user_line())}: {cause}. {fix}")


def check_result(name: str, result: torch.Tensor) -> None:
    label = subject(name)
    if result.is_complex():
        raise ModelError(f"{label} returns complex numbers. Return their .real and .imag parts, or .abs().")
    if name == "objective" and result.numel() != 1:
        raise ModelError(f"{label} must return one number, not shape {tuple(result.shape)}. Use .sum() or .mean().")


def mark_as_failed_evaluation(error: BaseException) -> None:
    error.nlpbridge_is_failed_evaluation = True  # type: ignore[attr-defined]


def is_failed_evaluation(error: BaseException) -> bool:
    """Whether the exception only says that the point lies outside the function's domain."""
    if isinstance(error, AssertionError | torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        return True
    if hasattr(error, "nlpbridge_is_failed_evaluation"):
        return True
    if type(error) is not ValueError or error.__traceback__ is None:
        return False
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    code = frame.f_code
    return code.co_filename.startswith(TORCH_FOLDER + "distributions") or code is _GAUSSIAN_LOSS
