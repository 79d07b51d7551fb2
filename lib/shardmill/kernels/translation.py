"""Turns a kernel into optimised LLVM code, with Numba. The tests run its private interfaces on each set of versions.

`numba.njit` would optimise each routine and make machine code of it, again for each constant that it is called with.
Here a routine is translated once, and only whole kernels are optimised.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, get_args

from numba import types
from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate
from numba.extending import lower_builtin

Function = Callable[..., Any]

_TYPES: dict[type | None, Any] = {int: types.int64, float: types.float64, bool: types.boolean, None: types.none}

# Kernels use no closures, array expressions or `with`, which Numba's other passes are for.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Passes(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        manager = PassManager("kernel")
        for each in _PASSES:
            manager.add_pass(each)
        manager.finalize()
        return [manager]


class _Library(codegen.CPUCodeLibrary):  # type: ignore[misc]
    """Code that is linked, and neither optimised nor loaded."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def optimised(self, entry: str, name: str) -> Any:
        """Return a module that offers one function, under a new name."""
        self.finalize()
        for function in self._final_module.functions:
            if function.name == entry:
                function.name = name
            elif not function.is_declaration:
                function.linkage = "internal"
        super()._optimize_final_module()
        return self._final_module


@cache
def _translated(function: Function, is_inlined: bool, takes: tuple[Any, ...], returns: Any = None) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False  # kernels allocate nothing, so they need no reference counting
    flags.error_model, flags.forceinline = "numpy", is_inlined
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Library(target.codegen(), function.__name__)
    return compiler.compile_extra(typing, target, function, takes, returns, flags, {}, library, _Passes)


def _callable_type(signature_for: Function, call: Function) -> Any:
    """Return the type by which Numba checks calls to something, and finds their code."""

    class Calls(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(call)

        def generic(self, given: tuple[Any, ...], _keywords: Any) -> Any:
            return signature_for(tuple(map(types.unliteral, given)))

    lower_builtin(call, types.VarArg(types.Any))(call)
    return types.Function(Calls)


def instruction_type(emit: Function, returns: type | None, takes: tuple[type, ...]) -> Any:
    def call(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return result if returns else context.get_dummy_value()

    return _callable_type(lambda _: _TYPES[returns](*(_TYPES[each] for each in takes)), call)


def routine_type(function: Function, is_inlined: bool) -> Any:
    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        translated = _translated(function, is_inlined, signature.args)
        context.add_linking_libs([translated.library])
        return context.call_internal(builder, translated.fndesc, signature, arguments)

    return _callable_type(lambda given: _translated(function, is_inlined, given).signature, call)


def module_of(function: Function, name: str) -> Any:
    """The function takes int64s. Its result is cast as its annotation says."""
    count = len(get_args(annotated := function.__annotations__["return"]))
    takes = (types.int64,) * function.__code__.co_argcount
    returns = types.UniTuple(types.int64, count) if count else _TYPES[annotated]
    with global_compiler_lock:
        translated = _translated.__wrapped__(function, False, takes, returns)
        return translated.library.optimised(translated.fndesc.mangled_name, name)
