"""Shardmill installed away from its source: from a wheel, from a git URL, and as the images and archives have it."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

import shardmill
from oracles import ROOT

pytestmark = pytest.mark.xdist_group("packaging")

ROWS = "n,price\n1,0.1\n2,0.25\n"
COMPILING = "Compiling kernels"
KERNEL_CACHE = "lib/python*/site-packages/shardmill/kernels/__pycache__"
DOCKERFILES = {name: (ROOT / f"docker/{name}.Dockerfile").read_text() for name in ("spark", "dataflow")}


def run(*command, cwd=None, status=0, **environment):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("NUMBA_", "PYTHON"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr[-3000:]
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of what git would keep of the working folder, so that an ignored source file is missed here too."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def archive(source, tmp_path_factory):
    """Made by the images' install script, from only the files that their builds are given."""
    context = tmp_path_factory.mktemp("context")
    for name in [
        *re.findall(r"^!(.+)", (ROOT / "docker/spark.Dockerfile.dockerignore").read_text(), re.MULTILINE),
        "scripts",
    ]:
        run("cp", "-R", source / name, context)
    path = tmp_path_factory.mktemp("archive") / "shardmill.tar.gz"
    run(context / "scripts/archive", path, sys.executable, UV_COMPILE_BYTECODE="0")
    shutil.rmtree(context)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def unpacked(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    run("tar", "--extract", "--file", archive, "--directory", folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, source, tmp_path_factory):
    """The commands of an environment that has Shardmill and no extras."""
    folder = tmp_path_factory.mktemp(request.param)
    requirement = f"git+{source.as_uri()}"
    if request.param == "wheel":
        run("uv", "build", "--out-dir", folder, source)  # by way of the source distribution
        (requirement,) = folder.glob("*.whl")
    run("uv", "venv", "--python", sys.executable, folder / "env")
    run("uv", "pip", "install", "--python", folder / "env", "--constraints", ROOT / "constraints.txt", requirement)
    yield folder / "env/bin"
    shutil.rmtree(folder)


def test_an_install_without_extras_goes_there_and_back(installed, saved, tmp_path):
    saved("in.csv", ROWS)
    run(installed / "shardmill", "convert", "in.csv", "out", cwd=tmp_path)
    run(installed / "shardmill", "convert", "out", "back.csv", cwd=tmp_path)
    assert (tmp_path / "back.csv").read_text() == ROWS


def test_a_missing_extra_names_the_command_that_installs_it(installed, saved, tmp_path):
    saved("in.csv", ROWS)
    convert, python = [installed / "shardmill", "convert", "in.csv", "out", "--engine"], [installed / "python", "-c"]
    attempts = {
        "spark": ([*convert, "spark"], 2),
        "beam": ([*convert, "beam"], 2),
        "airflow": ([*python, "from shardmill.airflow import ConvertOperator"], 1),
        "tensorflow": ([*python, "import shardmill.tensorflow"], 1),
        "tfmd": ([installed / "shardmill", "schema", "export", saved("s.yaml", "features: {}"), "--as", "tfmd"], 2),
    }
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, (command, status) in attempts.items():
        message = run(*command, cwd=tmp_path, status=status).stderr.splitlines()[-1]
        assert extra in extras
        assert re.search(rf"pip install \S*\[{extra}\]", message)
    assert not (tmp_path / "out").exists()


def test_the_install_script_leaves_nothing_to_compile(unpacked, source, tmp_path):
    shutil.copytree(source / "schemas", tmp_path / "schemas")
    shutil.copy(source / "pipeline.yaml", tmp_path)
    done = run(unpacked / "bin/shardmill", "run", "pipeline.yaml", cwd=tmp_path)
    assert COMPILING not in done.stderr
    assert (tmp_path / "out/lines.txt").read_bytes() == (source / "schemas/samples/lines.txt").read_bytes()
    kernels = sum(path.read_text().count("\n@kernel") for path in (source / "lib/shardmill/kernels").glob("*.py"))
    assert len(list(unpacked.glob(f"{KERNEL_CACHE}/*/*.code"))) == kernels > 0


def test_the_installed_kernels_suit_any_worker_and_have_the_crc_instruction(unpacked):
    script = """if True:
        from shardmill.kernels import machine
        from shardmill.kernels.optional import crc32c
        triple, cpu, features = machine.cpu()  # the cache's key
        print(cpu, features, bool(crc32c(triple, cpu, features.split(","))))
    """
    expected = {"x86_64": "x86-64-v2 +sse4.2,+crc32 True", "aarch64": "generic +crc True"}
    assert run(unpacked / "bin/python", "-c", script).stdout.strip() == expected[platform.machine()]


def test_executors_run_from_the_archive(archive, saved, tmp_path):
    import pyspark

    (documented,) = re.findall(r"```sh\n(spark-submit[^`]*--archives[^`]*)", (ROOT / "docs/deploying.md").read_text())
    for target in (archive, ROOT / "jobs"):
        (tmp_path / target.name).symlink_to(target)
    saved("in.csv", ROWS)
    saved("conf/spark-defaults.conf", "spark.ui.enabled false\nspark.master.rest.enabled false\n")
    done = run(
        "bash",
        "-c",
        documented,
        cwd=tmp_path,
        MASTER="local-cluster[1,1,1024]",
        INPUT="in.csv",
        OUTPUT="out",
        SPARK_HOME=os.path.dirname(pyspark.__file__),
        SPARK_SCALA_VERSION="2.13",
        SPARK_CONF_DIR=str(tmp_path / "conf"),
    )
    assert "Executor added" in done.stderr
    assert shardmill.read(tmp_path / "out").read_all().to_pydict() == {"n": [1, 2], "price": [0.1, 0.25]}
    # The executor's copy of the archive would stay in pyspark's folder.
    (application,) = set(re.findall(r"app-\d+-\d+", done.stderr))
    copy = Path(pyspark.__file__).parent / "work" / application
    assert list(copy.glob("*/environment/bin/shardmill"))
    shutil.rmtree(copy)


def test_the_images_start_from_the_tested_versions():
    assert f"\nFROM spark:{version('pyspark')}-" in DOCKERFILES["spark"]
    assert f"_sdk:{version('apache-beam')}\n" in DOCKERFILES["dataflow"]
