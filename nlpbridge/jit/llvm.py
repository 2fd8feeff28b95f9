"""Compiles LLVM assembly for this processor."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from nlpbridge import process
from nlpbridge.jit import cache

_RECIPE = 1  # raise it with any change to how assembly is compiled, so that cached code is made again

# A context must outlive its modules, and the garbage collector frees in no order. So only `_free` lets go of one.
_contexts: dict[int, Any] = {}


@functools.cache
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

    `passes` is "none" for code that is already as it should run, "registers" to turn stack variables into registers,
    "scalar" to optimise and inline too, and "all" to vectorise as well. "light" compiles a large routine in half the
    time of "all", by inlining less. `cached` is for code that every process needs.
    """

    def __init__(self, assembly: str, passes: str = "none", cached: bool = False) -> None:
        # Ctrl-C could land after llvmlite hands an object over and before it notes that, which would free it twice.
        process.uninterrupted(self._load, assembly, passes, cached)

    def _load(self, assembly: str, passes: str, cached: bool) -> None:
        machine, context = _machine(0 if passes == "registers" else 2), llvm.create_context()
        _contexts[id(context)] = context
        key = _cache_key(assembly, passes) if cached else ""
        machine_code = cache.load(key) if cached else None
        if machine_code is None:
            machine_code = _compile(assembly, passes, machine, context)
            if cached:
                cache.store(key, machine_code)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        weakref.finalize(self, process.uninterrupted, _free, self._engine, context).atexit = False

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)


def _cache_key(assembly: str, passes: str) -> str:
    processor = _features(), llvm.get_process_triple(), llvm.get_host_cpu_name()
    return cache.key_of(assembly, passes, processor, llvmlite.__version__, _RECIPE)


def _compile(assembly: str, passes: str, machine: Any, context: Any) -> bytes:
    with llvm.parse_assembly(assembly, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if passes != "none":
            _optimise(module, machine, passes)
        return machine.emit_object(module)


def _optimise(module: Any, machine: Any, passes: str) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=1 if passes == "light" else 2)
    if passes == "light":
        options.inlining_threshold, options.loop_vectorization = 40, True
    options.loop_unrolling = options.loop_interleaving = False
    if passes == "scalar":
        options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    if passes == "registers":
        manager = llvm.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
    else:
        manager = builder.getModulePassManager()
    manager.run(module, builder)


def _free(engine: Any, context: Any) -> None:
    engine.close()
    context.close()  # only now: the engine's module lives in it
    _contexts.pop(id(context), None)
