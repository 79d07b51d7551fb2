"""Compiles every kernel into the cache, ahead of its first use."""

import gc
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, resources

from shardmill import kernels
from shardmill.kernels.compiler import Kernel


def compile_module(module: str) -> int:
    gc.disable()  # this process does nothing else, and collecting takes a tenth of its time
    members = vars(import_module(module)).values()
    return len([each.code() for each in members if isinstance(each, Kernel) and each.function.__module__ == module])


def compile_all(workers: int) -> int:
    """Return the count of kernels."""
    sizes = {
        f"{kernels.__name__}.{module.name}": len(resources.files(kernels).joinpath(f"{module.name}.py").read_bytes())
        for module in pkgutil.iter_modules(kernels.__path__)
    }
    modules = sorted(sizes, key=sizes.__getitem__, reverse=True)  # so that the workers end at about the same time
    with ProcessPoolExecutor(min(workers, len(modules)), multiprocessing.get_context("spawn")) as pool:
        return sum(pool.map(compile_module, modules))
