"""What can go wrong in a user's function, and the line to blame."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from types import FrameType

import numpy as np
import torch

from nlpbridge.compiler.ir.graph import UNKNOWN_LINE, Line
from nlpbridge.errors import PACKAGE_FOLDER, ModelError

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LIBRARY_FILES = (TORCH_FOLDER, PACKAGE_FOLDER, os.path.dirname(np.__file__) + os.sep, "<frozen ")
_GAUSSIAN_LOSS = torch.nn.functional.gaussian_nll_loss.__code__  # validates its variance as a distribution does

LEAVES_THE_GRAPH = "takes a value that depends on the variables out of PyTorch, where its derivative is lost"
STAY_IN_TORCH = (
    "Keep it a tensor and use torch functions (torch.sin, not math.sin or np.sin), "
    "or wrap the outside code in a torch.autograd.Function that has a backward."
)
IS_RANDOM = "draws random numbers, so the function would differ from one evaluation to the next"
FIX_THE_DRAW = "Call model.eval() to turn dropout off, or draw the numbers once, outside the function."


class NotCapturable(BaseException):
    """Ends a capture in favour of the eager engine. User code that catches Exception cannot stop it."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{quote_line(user_line())} {reason}")


def user_line() -> Line:
    """The innermost line on the stack that is not a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_LIBRARY_FILES):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return UNKNOWN_LINE


def raising_line(error: BaseException) -> Line:
    lines = [Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if not line.file.startswith(_LIBRARY_FILES)), UNKNOWN_LINE)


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


def is_failed_evaluation(error: BaseException) -> bool:
    """Whether the exception only says that the point lies outside the function's domain."""
    if isinstance(error, AssertionError | torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        return True
    if type(error) is not ValueError or error.__traceback__ is None:
        return False
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    code = frame.f_code
    return code.co_filename.startswith(TORCH_FOLDER + "distributions") or code is _GAUSSIAN_LOSS
