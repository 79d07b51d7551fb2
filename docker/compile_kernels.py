"""Compiles every kernel into the cache, for a CPU that any worker matches.

The cache is keyed on the CPU's model and features, so by default it serves only machines like its builder's.
"""

import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

# The features name the CRC32C instruction, without which the kernels fall back to tables.
_BASELINES = {"x86_64": ("x86-64-v2", "+sse4.2,+crc32"), "aarch64": ("generic", "+crc")}


def pin_cpu() -> None:
    """A .pth file runs as the interpreter starts, so the choice holds however an engine launches its workers."""
    name, features = _BASELINES[platform.machine()]
    baseline = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    target = {key: os.environ.get(key) or value for key, value in baseline.items()}
    os.environ.update(target)
    lines = [f"import os; os.environ.setdefault({key!r}, {value!r})\n" for key, value in target.items()]
    Path(sysconfig.get_path("purelib"), "shardmill_cpu.pth").write_text("".join(lines))


if __name__ == "__main__":
    pin_cpu()
    subprocess.run([sys.executable, "-m", "shardmill", "compile"], check=True)
