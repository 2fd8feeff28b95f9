"""The driver of each operation, by its name."""

from __future__ import annotations

from nlpbridge.compiler.held.driver import Driver
from nlpbridge.compiler.held.fixed_point import FixedPointDriver
from nlpbridge.compiler.held.odeint import OdeintDriver
from nlpbridge.compiler.held.root import RootDriver
from nlpbridge.compiler.held.scan import ScanDriver

DRIVERS: dict[str, type[Driver]] = {
    "fixed_point": FixedPointDriver,
    "odeint": OdeintDriver,
    "root": RootDriver,
    "scan": ScanDriver,
}
