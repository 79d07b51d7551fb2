import os
import subprocess
import sys

import pytest

USE = "import logging; logging.basicConfig(level='INFO'); from shardmill.kernels import lines; lines.count_lines(0, 0)"


@pytest.mark.slow
def test_processes_that_start_together_compile_a_kernel_once(tmp_path):
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    started = [subprocess.Popen([sys.executable, "-c", USE], env=settings, stderr=subprocess.PIPE) for _ in range(3)]
    assert sum(b"Compiling" in each.communicate()[1] for each in started) == 1
    assert [each.returncode for each in started] == [0, 0, 0]


@pytest.mark.slow
def test_after_compile_no_command_compiles(tmp_path, saved):
    saved("in.csv", "id,x\n1,0.5\n2,1.5\n")
    commands = ["compile", "convert in.csv a --dedup id --shuffle", "convert a a.jsonl", "stats a.jsonl"]
    done = [
        subprocess.run(
            [sys.executable, "-m", "shardmill", *each.split()], cwd=tmp_path, capture_output=True, check=False
        )
        for each in commands
    ]
    assert b"kernels are compiled in" in done[0].stdout
    assert [(each.returncode, b"Compiling" in each.stderr) for each in done] == [(0, False)] * 4


@pytest.mark.slow
def test_a_first_conversion_has_its_encoder_compiled_by_a_second_process(tmp_path, saved):
    saved("in.csv", "id,x\n1,a\n")
    script = (
        "from shardmill.cli import main; from shardmill.kernels import translation\n"
        "translate = translation.module_of\n"
        "translation.module_of = lambda function, name: print(name) or translate(function, name)\n"
        "main(['convert', 'in.csv', 'out', '--workers=2'])"
    )
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=settings, cwd=tmp_path, text=True)
    assert ("splitting.find_cells" in printed, "encode.encode_rows" in printed) == (True, False)


@pytest.mark.slow
def test_every_cached_kernel_loads_without_numba():
    subprocess.run([sys.executable, "-m", "shardmill", "compile"], check=True)
    script = """if True:
        import importlib, pkgutil, sys
        from shardmill import kernels
        from shardmill.kernels.compiler import Kernel
        sys.modules["numba"] = None
        names = [each.name for each in pkgutil.iter_modules(kernels.__path__) if each.name != "translation"]
        modules = [importlib.import_module(f"shardmill.kernels.{name}") for name in names]
        members = [each for module in modules for each in vars(module).values()]
        print(len({each.loaded for each in members if isinstance(each, Kernel)}))
    """
    assert int(subprocess.check_output([sys.executable, "-c", script])) > 40
