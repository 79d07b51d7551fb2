"""Raw memory and single instructions. Only this module and `optional` write LLVM's instructions.

Addresses and values are int64. Loads are unaligned and little-endian, and take an address and an
index counted in elements.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir

from shardmill.kernels.compiler import Emit, instruction

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_F32, _F64 = ir.FloatType(), ir.DoubleType()
_BYTES = _I8.as_pointer().intrinsic_name  # how an intrinsic's name spells a pointer to bytes

# How many bytes ahead to prefetch.
AHEAD = 4096
# A table has more columns than a CPU prefetches by itself, so each is prefetched this many bytes ahead.
NEAR = 192


def _instruction(returns: type | None, *takes: type) -> Callable[[Emit], Callable[..., int]]:
    """Make a function for kernels out of `emit(builder, *arguments)`."""
    return lambda emit: cast(Callable[..., int], instruction(emit, returns, takes))


def call_llvm(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def python_function(name: str, returns: type, arity: int) -> Callable[..., Any]:
    """Let kernels call a function of CPython's C API that takes only pointers and sizes."""

    def emit(builder: Any, *arguments: Any) -> Any:
        return call_llvm(builder, name, _F64 if returns is float else _I64, *arguments)

    return _instruction(returns, *[int] * arity)(emit)


def _pointer(builder: Any, address: Any, element: Any, index: Any = None) -> Any:
    pointer = builder.inttoptr(address, element.as_pointer())
    return pointer if index is None else builder.gep(pointer, [index])


def _loader(element: Any, widen: str, returns: Any) -> Callable[..., Any]:
    def emit(builder: Any, address: Any, index: Any) -> Any:
        value = builder.load(_pointer(builder, address, element, index), align=1)
        return getattr(builder, widen)(value, _I64 if returns is int else _F64)

    return _instruction(returns, int, int)(emit)


def _storer(element: Any) -> Callable[..., Any]:
    def emit(builder: Any, address: Any, index: Any, value: Any) -> None:
        builder.store(builder.trunc(value, element), _pointer(builder, address, element, index), align=1)

    return _instruction(None, int, int, int)(emit)


load8: Callable[[int, int], int] = _loader(_I8, "zext", int)
load32: Callable[[int, int], int] = _loader(_I32, "zext", int)
load64: Callable[[int, int], int] = _loader(_I64, "zext", int)
load_float: Callable[[int, int], float] = _loader(_F32, "fpext", float)
store8: Callable[[int, int, int], None] = _storer(_I8)
store32: Callable[[int, int, int], None] = _storer(_I32)
store64: Callable[[int, int, int], None] = _storer(_I64)
shift_right = _instruction(int, int, int)(ir.IRBuilder.lshr)  # fills with zeros, where `>>` copies the sign
wrapping_multiply = _instruction(int, int, int)(ir.IRBuilder.mul)
count_bits = _instruction(int, int)(ir.IRBuilder.ctpop)


@_instruction(None, int, int, int)
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    """Copy `size` bytes between ranges that may overlap."""
    pointers = _pointer(builder, target, _I8), _pointer(builder, source, _I8)
    call_llvm(builder, f"llvm.memmove.{_BYTES}.{_BYTES}.i64", ir.VoidType(), *pointers, size, ir.IntType(1)(0))


@_instruction(None, int, int)
def copy32(builder: Any, target: Any, source: Any) -> None:
    """Copy exactly 32 bytes, which takes no call and no branch."""
    block = ir.VectorType(_I8, 32)
    builder.store(builder.load(_pointer(builder, source, block), align=1), _pointer(builder, target, block), 1)


@_instruction(None, int, int)
def stream64(builder: Any, target: Any, source: Any) -> None:
    """Copy 64 bytes to an aligned target past the CPU's cache, which spares reading the target first. Then `fence`."""
    block = ir.VectorType(_I64, 8)
    loaded = builder.load(_pointer(builder, source, block), align=1)
    store = builder.store(loaded, _pointer(builder, target, block), 64)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@_instruction(None)
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@_instruction(None, int)
def prefetch(builder: Any, address: Any) -> None:
    """Ask the CPU to load an address into its cache. Any address is safe, since a prefetch never faults."""
    arguments = _pointer(builder, address, _I8), _I32(0), _I32(3), _I32(1)
    call_llvm(builder, f"llvm.prefetch.{_BYTES}", ir.VoidType(), *arguments)


@_instruction(None)
def short_loop(builder: Any) -> None:
    """Keep the enclosing loop from being vectorised, which costs more than it saves if it runs once or twice."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


@_instruction(None)
def out_of_line(builder: Any) -> None:
    """Keep the enclosing function from being inlined, so that it and its caller do not compete for registers."""
    builder.function.attributes.add("noinline")


def _compare64(builder: Any, operator: str, address: Any, byte: Any) -> Any:
    block = ir.VectorType(_I8, 64)
    first = builder.insert_element(block(None), builder.trunc(byte, _I8), _I32(0))
    every = builder.shuffle_vector(first, block(None), ir.VectorType(_I32, 64)(None))
    loaded = builder.load(_pointer(builder, address, block), align=1)
    return builder.bitcast(builder.icmp_unsigned(operator, loaded, every), _I64)


@_instruction(int, int, int)
def equal_mask(builder: Any, address: Any, byte: Any) -> Any:
    """Return a bit for each of 64 bytes, set where it equals `byte`."""
    return _compare64(builder, "==", address, byte)


@_instruction(int, int, int)
def at_least_mask(builder: Any, address: Any, byte: Any) -> Any:
    """Return a bit for each of 64 bytes, set where it is `byte` or more."""
    return _compare64(builder, ">=", address, byte)


@_instruction(int, int)
def drop_lowest_bit(builder: Any, value: Any) -> Any:
    return builder.and_(value, builder.sub(value, _I64(1)))


@_instruction(int, int)
def up_to_lowest_bit(builder: Any, value: Any) -> Any:
    """Return a mask of the lowest set bit and all below it. For 0, every bit is set."""
    return builder.xor(value, builder.sub(value, _I64(1)))


@_instruction(int, int)
def leading_zeros(builder: Any, value: Any) -> Any:
    return builder.ctlz(value, ir.IntType(1)(0))


@_instruction(int, int)
def trailing_zeros(builder: Any, value: Any) -> Any:
    return builder.cttz(value, ir.IntType(1)(0))


@_instruction(int, float)
def bits_of(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, _I64)
