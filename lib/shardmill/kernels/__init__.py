"""Numba kernels. They take and return integers only: addresses, sizes and positions.

The caller owns the memory and keeps it alive. Every kernel source lives in this package, because the
compile cache is keyed on all of it.
"""
