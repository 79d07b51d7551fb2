"""Checksums, UTF-8 and the compile cache."""

import ctypes
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from llvmlite import binding, ir

import shardmill
from oracles import example, framed
from shardmill.codec.inference import Surveyor
from shardmill.codec.records import whole_records
from shardmill.kernels import machine, optional
from shardmill.kernels.utf8 import valid_prefix

# Frames payloads of every length, spells integers of every length, and prints whether it used a CRC instruction.
CHECKSUMS = """
import random, re, pyarrow as pa, oracles
from shardmill.codec import Codec, records
from shardmill.kernels import encode, translation
from shardmill import Schema
payloads = [random.Random(size).randbytes(size) for size in [*range(1300), *range(2030, 2100), 9999]]
data = Codec(Schema.of({"x": "binary"}, record="bytes")).encode(pa.table({"x": payloads}))
assert data.to_pybytes() == oracles.framed(*payloads)
numbers = [value for bits in range(63) for value in (2**bits, 2 ** (bits + 1) - 1, ~(2**bits))]
for lists in ([[value] for value in numbers], [numbers[:stop] for stop in range(1, len(numbers))]):
    batch = pa.record_batch({"x": lists})
    data = Codec(batch.schema).encode(batch)
    assert data.to_pybytes() == oracles.framed(*(oracles.example({"x": each}) for each in lists))
    assert Codec(batch.schema).decode(data) == batch
print(bool(re.search(r"llvm\\.\\w+\\.[\\w.]*crc32", str(translation.module_of(encode.encode_rows.function, "crc")))))
"""
SMALL_KERNEL = """
import logging, pyarrow as pa
logging.basicConfig(level="INFO")
from shardmill.kernels.lines import find_byte
data = pa.py_buffer(b"abc")
print(find_byte(data.address, 3, ord("c")))
"""


def start(script, path="", **environment):
    environment["PYTHONPATH"] = os.pathsep.join([str(path), str(Path(__file__).parents[1] / "support")])
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, text=True, stdout=-1, stderr=-1)


def finish(process):
    """What it printed, and whether it compiled."""
    output, log = process.communicate()
    assert process.returncode == 0, log
    return output.strip(), "Compiling" in log


@pytest.mark.slow
def test_checksums_and_varints_with_and_without_the_cpus_instructions(tmp_path):
    native = start(CHECKSUMS, NUMBA_CACHE_DIR=tmp_path / "native")
    generic = start(CHECKSUMS, NUMBA_CACHE_DIR=tmp_path / "generic", NUMBA_CPU_NAME="generic")
    assert finish(native)[0] == "True"
    assert finish(generic)[0] == str(sys.platform == "darwin")


@pytest.mark.parametrize(
    ("triple", "features", "mnemonic"),
    [("aarch64-unknown-linux-gnu", "+crc", "crc32cx"), ("x86_64-unknown-linux-gnu", "+sse4.2,+crc32", "crc32q")],
)
def test_each_cpu_family_gets_its_instruction(triple, features, mnemonic):
    module, word = ir.Module(), ir.IntType(64)
    function = ir.Function(module, ir.FunctionType(word, [word, word]), "step")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(optional.crc32c(triple, "", features.split(","))(builder, *function.args))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features)
    assert mnemonic in machine.emit_assembly(binding.parse_assembly(str(module)))
    assert optional.crc32c(triple, "", features.replace("+", "-").split(",")) is None


@pytest.mark.parametrize("choose", [optional.spread_septets, optional.join_septets])
def test_bit_deposits_are_left_to_cpus_that_do_them_quickly(choose):
    assert choose("x86_64", "znver3", ["+bmi2"])
    assert not choose("x86_64", "znver2", ["+bmi2"])
    assert not choose("x86_64", "x86-64-v2", ["+sse4.2", "-bmi2"])


def test_utf8_validation_agrees_with_python():
    rng = random.Random(3)
    valid = [each.encode() for each in "a\x7f\x80ü\u07ff\u0800中\ud7ff\ue000\uffff\U00010000\U0010ffff"]
    invalid = [b"\x80", b"\xc0\x80", b"\xc3", b"\xe0\x9f\xbf", b"\xe4\xb8", b"\xed\xa0\x80", b"\xf0\x8f\xbf\xbf"]
    invalid += [b"\xf4\x90\x80\x80", b"\xf0\x90\x80", b"\xf5\x80\x80\x80", b"\xff"]
    for _ in range(4000):
        parts = rng.choices(valid, k=rng.choice([0, 1, 2, 25, 26, 27, 28, 55, 100]))
        parts.insert(rng.choice([0, len(parts), rng.randint(0, len(parts))]), rng.choice([*invalid, *valid]))
        data = b"".join(parts)
        try:
            expected = len(data.decode().encode())
        except UnicodeDecodeError as error:
            expected = error.start
        assert valid_prefix(pa.py_buffer(data).address, len(data)) == expected
        surveyor = Surveyor()
        surveyor.add(whole_records(pa.py_buffer(framed(example({"x": [data]}), example({"y": [bytes(70)]})))))
        assert surveyor.facts("").schema().features["x"].type == ("string" if expected == len(data) else "binary")


def test_a_cold_cache_serves_several_processes_at_once_and_then_is_warm(tmp_path):
    results = [finish(process) for process in [start(SMALL_KERNEL, NUMBA_CACHE_DIR=tmp_path) for _ in range(4)]]
    assert {output for output, _ in results} == {"2"}
    assert any(compiled for _, compiled in results)
    assert finish(start(SMALL_KERNEL, NUMBA_CACHE_DIR=tmp_path)) == ("2", False)


@pytest.mark.parametrize("spoil", [lambda code: code[:60], lambda code: code[:200] + b"damage" + code[206:]])
def test_a_damaged_cache_mends_itself(tmp_path, spoil):
    finish(start(SMALL_KERNEL, NUMBA_CACHE_DIR=tmp_path))
    (cached,) = tmp_path.rglob("*.code")
    cached.write_bytes(spoil(cached.read_bytes()))
    assert finish(start(SMALL_KERNEL, NUMBA_CACHE_DIR=tmp_path)) == ("2", True)
    assert finish(start(SMALL_KERNEL, NUMBA_CACHE_DIR=tmp_path)) == ("2", False)


@pytest.fixture
def copied_package(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    shutil.copytree(
        Path(shardmill.__file__).parent, tmp_path / "shardmill", ignore=shutil.ignore_patterns("__pycache__")
    )
    return tmp_path


def test_editing_a_helper_in_another_file_recompiles(copied_package):
    assert finish(start(SMALL_KERNEL, copied_package)) == ("2", True)
    with (copied_package / "shardmill/kernels/memory.py").open("a") as source:
        source.write("\nload8 = _instruction(int, int, int)(lambda builder, address, index: _I64(99))\n")
    assert finish(start(SMALL_KERNEL, copied_package)) == ("0", True)


def test_kernels_run_where_no_cache_can_be_written(copied_package):
    # A file in a folder's place stops even root.
    blocker = copied_package / "shardmill/kernels/__pycache__"
    blocker.touch()
    assert finish(start(SMALL_KERNEL, copied_package, HOME=blocker, XDG_CACHE_HOME=blocker))[0] == "2"
    assert not list(copied_package.rglob("*.code"))


def test_a_cache_that_cannot_be_written_is_still_read(copied_package):
    assert finish(start(SMALL_KERNEL, copied_package)) == ("2", True)
    as_another_user = "import os; os.access = lambda *_, **__: False\n"  # permissions do not stop root
    assert finish(start(as_another_user + SMALL_KERNEL, copied_package)) == ("2", False)


def test_each_cpu_has_its_own_code_in_a_shared_cache(tmp_path):
    for compiles in (True, False):
        assert finish(start(SMALL_KERNEL, NUMBA_CACHE_DIR=tmp_path)) == ("2", compiles)
        assert finish(start(SMALL_KERNEL, NUMBA_CACHE_DIR=tmp_path, NUMBA_CPU_NAME="generic")) == ("2", compiles)


def test_a_cpu_that_llvm_cannot_name_keeps_its_features(monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "generic")
    assert machine.cpu.__wrapped__().features == binding.get_host_cpu_features().flatten()


def test_a_kernel_refuses_arguments_that_are_not_its_integers():
    data = pa.py_buffer(b"abc")
    assert valid_prefix(np.int64(data.address), np.uint8(3)) == 3
    with pytest.raises(ctypes.ArgumentError):
        valid_prefix(data.address, 3.0)
    with pytest.raises(RuntimeError, match="3 arguments"):
        valid_prefix(data.address, 3, 0)


def test_a_users_own_numba_code_runs_beside_a_compilation(tmp_path):
    own = "import numba, numpy; print(numba.njit(lambda n: numpy.arange(min(n, 9)).sum())(4))\n"
    assert finish(start(own + SMALL_KERNEL + own, NUMBA_CACHE_DIR=tmp_path)) == ("6\n2\n6", True)
