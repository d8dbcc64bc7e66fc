"""Everything that calls llvmlite, which is imported when it is first needed."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

_LOCK = threading.RLock()
_LIBRARY_NUMBERS = itertools.count()


class Processor(NamedTuple):
    """What code is compiled for, in LLVM's words."""

    triple: str
    name: str
    features: str = ""

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512bw" in features else 32 if "+avx2" in features else 16


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@functools.cache
def why_unavailable() -> str | None:
    """Why machine code cannot be made or loaded here, or None if it can."""
    try:
        load(compile_text("define void @probe() { ret void }", host()), ["probe"])
    except (ImportError, OSError, RuntimeError) as error:
        return f"llvmlite does not work here ({error})"
    return None


@functools.cache
def host() -> Processor:
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def llvm_version() -> tuple[int, ...]:
    return tuple(_llvm().llvm_version_info)


def _optimised(text: str, processor: Processor) -> tuple[Any, Any]:
    llvm = _llvm()
    machine = llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.features, opt=2, reloc="pic", codemodel="small", jit=True
    )
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine, module


def compile_text(text: str, processor: Processor) -> bytes:
    """The object file of a module of LLVM IR."""
    machine, module = _optimised(text, processor)
    return bytes(machine.emit_object(module))


def assembly(text: str, processor: Processor) -> str:
    machine, module = _optimised(text, processor)
    return str(machine.emit_assembly(module))


@functools.cache
def _linker() -> Any:
    # JITLink keeps a library's code and constants together, which the small code model needs.
    return _llvm().create_lljit_compiler(use_jit_link=True)


def load(object_file: bytes, symbols: Sequence[str]) -> Any:
    """A library that gives each symbol's address by its name. Its `close` frees the code."""
    with _LOCK:
        library = _llvm().JITLibraryBuilder().add_object_img(object_file).add_current_process()
        for symbol in symbols:
            library.export_symbol(symbol)
        return library.link(_linker(), f"library{next(_LIBRARY_NUMBERS)}")
