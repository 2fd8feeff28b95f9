"""Which linear solver IPOPT gets: ours wherever it is faster, unless the user names one."""

from __future__ import annotations

import ctypes
import logging

from nlpbridge.errors import SolverError
from nlpbridge.jit.interpreted import has_source
from nlpbridge.solvers.backends.ipopt.library import ma27_hook
from nlpbridge.solvers.backends.ipopt.request import Value

logger = logging.getLogger(__name__)

OURS = "nlpbridge"
FOR_OURS: dict[str, Value] = {
    "linear_solver": "ma27",  # whose place it takes
    "linear_system_scaling": "none",  # it scales by itself
    "ma27_pivtol": 1e-8,
    "ma27_pivtolmax": 0.1,
}


def wants_ours(chosen: dict[str, Value], library: ctypes.PyDLL | None) -> bool:
    """`chosen` are the user's options. Ours may still decline a matrix with large fronts, once it has seen it."""
    named, has_hook = chosen.get("linear_solver"), library is not None and ma27_hook(library)
    if named == OURS and not has_hook:
        raise SolverError(f"linear_solver={OURS!r} needs IPOPT 3.14 or newer, reached through its C interface.")
    if named is not None:
        return named == OURS
    if not has_hook:
        reason = "this IPOPT has no hook for another"
    elif not has_source():
        reason = "ours cannot be compiled without its source"
    elif chosen.get("option_file_name") or any(name.startswith(_OWN_OPTIONS) for name in chosen):
        reason = "the options may be meant for it"
    else:
        return True
    logger.debug("IPOPT uses its own linear solver: %s", reason)
    return False


_OWN_OPTIONS = (
    "mumps_",
    "ma27_",
    "ma57_",
    "ma77_",
    "ma86_",
    "ma97_",
    "pardiso",
    "spral_",
    "wsmp_",
    "hsllib",
    "linear_s",
)
