"""The CPU that kernels are compiled for, and machine code made and loaded for it."""

import os
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding

_engines: list[Any] = []  # each owns the memory of its code


class Cpu(NamedTuple):
    triple: str
    name: str
    features: str


@cache
def cpu() -> Cpu:
    """This machine's, unless Numba's variables name another."""
    name, features = os.environ.get("NUMBA_CPU_NAME", ""), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        # LLVM also calls a CPU that is newer than itself generic, but still knows its features.
        features = "" if name.lower() == "generic" else binding.get_host_cpu_features().flatten()
    return Cpu(binding.get_process_triple(), name or binding.get_host_cpu_name(), features)


def _target() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, name, features = cpu()
    return binding.Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)


def code_of(module: Any) -> bytes:
    return bytes(_target().emit_object(module))


def load(code: bytes, symbol: str) -> int:
    """Return the address of a function in the code, which stays for the life of the process."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(symbol))
