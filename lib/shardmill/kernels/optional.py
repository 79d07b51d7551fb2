"""Instructions that only some CPUs have. Each decorates the portable function that stands in for it elsewhere."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir

from shardmill.kernels import machine
from shardmill.kernels.compiler import Callee, Emit, instruction, routine
from shardmill.kernels.memory import call_llvm

F = TypeVar("F", bound=Callable[..., int])
Choose = Callable[[str, str, list[str]], Emit | None]  # for a target's triple, CPU and features

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_SEVEN_OF_EIGHT_BITS = _I64(0x7F7F7F7F7F7F7F7F)
_SLOW_BMI2 = ("bdver4", "znver1", "znver2")  # these CPUs take hundreds of cycles for pdep and pext


def crc32c(triple: str, _cpu: str, features: list[str]) -> Emit | None:
    """Choose the instruction that adds eight bytes to a CRC32C state, if the CPU has one."""
    if triple.startswith("x86_64") and "+sse4.2" in features:
        return lambda builder, crc, word: call_llvm(builder, "llvm.x86.sse42.crc32.64.64", _I64, crc, word)
    if triple.startswith(("aarch64", "arm64")) and ("+crc" in features or "apple" in triple):
        return lambda builder, crc, word: builder.zext(
            call_llvm(builder, "llvm.aarch64.crc32cx", _I32, builder.trunc(crc, _I32), word), _I64
        )
    return None


def carryless_multiply(_triple: str, _cpu: str, features: list[str]) -> Emit | None:
    def emit(builder: Any, *factors: Any) -> Any:
        pair = ir.VectorType(_I64, 2)
        left, right = (builder.insert_element(pair(None), factor, _I32(0)) for factor in factors)
        product = call_llvm(builder, "llvm.x86.pclmulqdq", pair, left, right, ir.IntType(8)(0))
        return builder.extract_element(product, _I32(0))

    return emit if "+pclmul" in features else None


def _on_septets(instruction: str) -> Choose:
    def choose(_triple: str, cpu: str, features: list[str]) -> Emit | None:
        if "+bmi2" not in features or cpu in _SLOW_BMI2:
            return None
        return lambda builder, word: call_llvm(builder, instruction, _I64, word, _SEVEN_OF_EIGHT_BITS)

    return choose


spread_septets, join_septets = _on_septets("llvm.x86.bmi.pdep.64"), _on_septets("llvm.x86.bmi.pext.64")


def instead(choose: Choose) -> Callable[[F], F]:
    """Compile calls as the chosen instruction or, where the CPU has none, as the function itself."""

    def chosen(portable: Callable[..., int]) -> Callee:
        triple, cpu, features = machine.cpu()
        if emit := choose(triple, cpu, features.split(",")):
            return instruction(emit, int, (int,) * portable.__code__.co_argcount)
        return routine(portable, is_inlined=True)

    def decorate(portable: F) -> F:
        return cast(F, Callee(lambda: chosen(portable).make_type()))

    return decorate
