"""`shardmill compile`, and sharing out the compilation of a first job."""

import compileall
from contextlib import AbstractContextManager
from pathlib import Path

from shardmill.errors import StorageError
from shardmill.kernels import ahead, caching


def writing_compiled_ahead(*, of_records: bool) -> AbstractContextManager[None]:
    """If the kernels that read must be compiled, have another core compile those that write records, or else lines."""
    return ahead.compiling("encode" if of_records else "rows")


def compile_kernels(workers: int) -> tuple[int, str]:
    """Return the count of kernels, and the folder that keeps them."""
    from shardmill.kernels.building import compile_all

    # An editable install has no bytecode, and images often forbid Python to save it.
    compileall.compile_dir(Path(__file__).parents[1], quiet=2)
    if (folder := caching.writable_folder()) is None:
        raise StorageError("no folder for the kernel cache is writable", "Set NUMBA_CACHE_DIR to one that is.")
    return compile_all(workers), str(folder)
