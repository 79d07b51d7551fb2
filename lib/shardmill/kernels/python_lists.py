"""Copies Python's lists of numbers to Arrow buffers, through CPython's stable interface. An object is its `id`."""

from shardmill.kernels.compiler import kernel_with_gil
from shardmill.kernels.memory import bits_of, load32, load64, python_function, store64

_list_size = python_function("PyList_Size", int, 1)
_list_item = python_function("PyList_GetItem", int, 2)
_as_double = python_function("PyFloat_AsDouble", float, 1)
_as_int64 = python_function("PyLong_AsLongLongAndOverflow", int, 2)

_TYPE = object.__basicsize__ // 8 - 1  # the last word of every object's header


@kernel_with_gil
def read_lists(rows: int, list_type: int, number_type: int, are_floats: int, out: int, room: int, overflow: int) -> int:
    """Copy the numbers in a list of lists and return their count, or -1 at another type or an int beyond 64 bits."""
    used = 0
    for row in range(_list_size(rows)):
        items = _list_item(rows, row)
        if load64(items, _TYPE) != list_type or _list_size(items) > room - used:
            return -1
        for index in range(_list_size(items)):
            number = _list_item(items, index)
            if load64(number, _TYPE) != number_type:
                return -1
            store64(out, used, bits_of(_as_double(number)) if are_floats else _as_int64(number, overflow))
            if load32(overflow, 0):
                return -1
            used += 1
    return used
