"""Compiles every kernel into the cache, ahead of its first use."""

import gc
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, resources
from typing import Any

import numba

from shardmill import kernels


def _kernels(module: str) -> list[Any]:
    """Only entry points have a cache."""
    members = vars(import_module(module)).values()
    return [each for each in members if numba.extending.is_jitted(each) and each.stats.cache_path]


def compile_module(module: str) -> int:
    gc.disable()  # this process does nothing else, and collecting takes a tenth of its time
    own = [each for each in _kernels(module) if each.__module__ == module]
    for each in own:
        each.compile((numba.int64,) * each.py_func.__code__.co_argcount)
    return len(own)


def compile_all(workers: int) -> tuple[int, str | None]:
    """Return the count of kernels, and their cache's folder if one is writable."""
    sizes = {
        f"{kernels.__name__}.{module.name}": len(resources.files(kernels).joinpath(f"{module.name}.py").read_bytes())
        for module in pkgutil.iter_modules(kernels.__path__)
    }
    modules = sorted(sizes, key=sizes.__getitem__, reverse=True)  # so that the workers end at about the same time
    if not (cached := _kernels(modules[0])):
        return 0, None
    with ProcessPoolExecutor(min(workers, len(modules)), multiprocessing.get_context("spawn")) as pool:
        return sum(pool.map(compile_module, modules)), cached[0].stats.cache_path
