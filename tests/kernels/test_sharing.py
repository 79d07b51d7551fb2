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
        "from shardmill.cli import main; from shardmill.kernels import encode, splitting\n"
        "try: main(['convert', 'in.csv', 'out', '--workers=2'])\n"
        "finally: print([len(each.stats.cache_hits) for each in (splitting.find_cells, encode.encode_rows)])"
    )
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=settings, cwd=tmp_path, text=True)
    assert printed.endswith("[0, 1]\n")
