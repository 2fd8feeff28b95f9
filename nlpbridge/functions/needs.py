"""What the runs of one function have learnt about it, so that later runs pay only for what it needs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nlpbridge.errors import Line
from nlpbridge.pytorch import faults, scripts
from nlpbridge.pytorch.arguments import Changed, device_of
from nlpbridge.pytorch.precision import Lasting

logger = logging.getLogger(__name__)


@dataclass
class Needs:
    """What a function has been seen to need, beyond plain PyTorch without gradients."""

    name: str  # the function's
    function_mode: bool = False  # its values differ, or may differ, without the mode
    autograd: bool = False  # it calls autograd.grad itself
    numpy_operands: bool = False  # it combines tensors with NumPy arrays
    gradcheck: bool = False  # a gradcheck of the whole function, even if it is compiled
    many_operations: bool = False  # it is long, but has been seen to end
    module_hooks: bool = False  # PyTorch's hooks store tensors in its modules
    hidden_operations: bool = False  # some of its operations bypass the function mode, as TorchScript's do
    narrow_script: bool = False  # TorchScript has failed in it, perhaps for having float32 weights
    index_check: bool = False  # its arguments or its result are on a device
    custom_functions: bool = False  # even when compiled, it calls the user's code
    saved_copies: bool = False  # it overwrites tensors that autograd has saved, so autograd must save copies
    changed_arguments: Changed | None = None  # the arguments that it writes to; None if that may be any
    context: Any = None  # its in_context.Context, once there is a point at which to check it
    held: Any = None  # if it is compiled, its alone.HeldCalls, which gives plain runs the values of a scan or a root
    wide_weights: Lasting = field(default_factory=dict)
    # The generator's state before each random draw, by its line and its count there. Every run must find the same.
    draws: dict[tuple[Line, int], int] = field(default_factory=dict)

    def learns_from(self, error: BaseException) -> bool:
        """If TorchScript raised this, widen its operations from now on. Returns whether another run is worth trying."""
        if self.narrow_script or not scripts.is_from_a_script(error):
            return False
        self.narrow_script = self.function_mode = self.hidden_operations = True
        return True

    def note_device(self, tensors: Sequence[Tensor]) -> None:
        if device_of(tensors) is not None:
            self.index_check = True
            self.require_function_mode("runs on a device, where its indices must be checked")

    def expect_any_branch(self) -> None:
        self.changed_arguments = None
        self.require_function_mode("may take a branch that has not been seen")

    def require_function_mode(self, reason: str) -> None:
        if not self.function_mode:
            self.function_mode, label = True, faults.function_label(self.name)
            logger.debug("%s needs the function mode in every plain run, as it %s", label, reason)
