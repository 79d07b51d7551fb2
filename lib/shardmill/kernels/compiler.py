"""Marks what is to be compiled, and calls the compiled code. Numba is imported only if the cache lacks a kernel."""

import ctypes
import logging
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, TypeVar, cast, get_args

from shardmill.kernels import caching, machine

F = TypeVar("F", bound=Callable[..., Any])
Emit = Callable[..., Any]  # emit(builder, *arguments)

on_first_compilation: list[Callable[[], None]] = []


def _translation() -> Any:
    from shardmill.kernels import translation

    return translation


class Callee:
    """What a kernel may call. Numba asks for its type when it compiles a function that names it."""

    def __init__(self, make_type: Callable[[], Any]) -> None:
        self.make_type = make_type

    @cached_property
    def _numba_type_(self) -> Any:
        return self.make_type()


def instruction(emit: Emit, returns: type | None, takes: tuple[type, ...]) -> Callee:
    """Let `emit` write the code of each call. The types are int, float and None."""
    return Callee(lambda: _translation().instruction_type(emit, returns, takes))


def routine(function: Callable[..., Any], *, is_inlined: bool) -> Callee:
    return Callee(lambda: _translation().routine_type(function, is_inlined))


class Kernel(Callee):
    """Takes integers, and returns what its annotation says: None, a bool, an integer or a tuple of integers."""

    def __init__(self, function: Callable[..., Any], *, keeps_gil: bool) -> None:
        super().__init__(routine(function, is_inlined=False).make_type)
        self.function, self._keeps_gil = function, keeps_gil
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def __call__(self, *arguments: int) -> Any:
        return self.loaded(*arguments)

    def code(self) -> bytes:
        return caching.cached(self.name, self._compile)

    def _compile(self) -> bytes:
        _announce()
        return machine.code_of(_translation().module_of(self.function, self.name))

    @cached_property
    def loaded(self) -> Callable[..., Any]:
        arity, returns = self.function.__code__.co_argcount, self.function.__annotations__["return"]
        # Numba's functions return a status, and first take places for the result and for an exception.
        prototype = ctypes.PYFUNCTYPE if self._keeps_gil else ctypes.CFUNCTYPE
        signature = prototype(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * arity)
        function, exception = signature(machine.load(self.code(), self.name)), (ctypes.c_void_p * 1)()
        count = len(get_args(returns))
        result_type: Any = (ctypes.c_bool if returns is bool else ctypes.c_int64) * (count or 1)

        def call(*arguments: int) -> Any:
            result = result_type()
            if len(arguments) != arity or function(result, exception, *arguments) > 0:
                raise RuntimeError(f"the kernel {self.name} failed on {len(arguments)} arguments")
            return tuple(result[:]) if count else result[0] if returns else None

        return call


def inline(function: F) -> F:
    """Compile a function into each kernel that calls it."""
    return cast(F, routine(function, is_inlined=True))


def helper(function: F) -> F:
    """Compile a function for long or rare work, which the compiler may leave as a call."""
    return cast(F, routine(function, is_inlined=False))


def kernel(function: F) -> F:
    """Make a function an entry point from Python, which is compiled on first use and cached on disk."""
    return cast(F, Kernel(function, keeps_gil=False))


def kernel_with_gil(function: F) -> F:
    """Make a kernel that keeps the GIL, so that no other thread changes the Python objects that it reads."""
    return cast(F, Kernel(function, keeps_gil=True))


@cache
def _announce() -> None:
    logging.getLogger("shardmill").info("Compiling kernels. Later runs load them from the cache.")
    for call in on_first_compilation:
        call()
