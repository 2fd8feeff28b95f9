"""Compiles LLVM assembly for this processor."""

from __future__ import annotations

import weakref
from functools import cache
from typing import Any

import llvmlite.binding as llvm


@cache
def _features() -> str:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on every platform
        return ""


def vector_width() -> int:
    """How many doubles a kernel handles at once."""
    return 8 if "+avx512f" in _features() else 4


def _machine(level: int) -> Any:
    features = _features()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=llvm.get_host_cpu_name(), features=features, opt=level, jit=True)


class Code:
    """The machine code of one module, which is freed with this object.

    `passes` is "none" for code that is already as it should run, "registers" to turn stack
    variables into registers, and "all" to inline and vectorise too.
    """

    def __init__(self, assembly: str, passes: str = "none") -> None:
        machine, context = _machine(0 if passes == "registers" else 2), llvm.create_context()
        module = llvm.parse_assembly(assembly, context)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if passes != "none":
            _optimise(module, machine, passes)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        weakref.finalize(self, _free, self._engine, context).atexit = False

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)


def _optimise(module: Any, machine: Any, passes: str) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    if passes == "all":
        manager = builder.getModulePassManager()
    else:
        manager = llvm.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
    manager.run(module, builder)


def _free(engine: Any, context: Any) -> None:
    engine.close()
    context.close()  # only now: the engine's module lives in it
