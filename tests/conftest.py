import multiprocessing
import os
import re
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parents[1]
LOOPBACK = ROOT / "tests" / "loopback"
BEYOND_THE_CORE = (
    "spark",
    "beam",
    "airflow",
    "tensorflow",
    "torch",
    "test_packaging.py",
    "test_tutorial.py",
    "test_examples.py",
    "test_tfds.py",
)
TOKEN_SERVICES = (
    "AWS_METADATA_ENDPOINT",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "AZURE_MSI_ENDPOINT",
    "AZURE_AUTHORITY_HOST",
    "IDENTITY_ENDPOINT",
)

os.environ.update(
    SPARK_LOCAL_IP="127.0.0.1",
    SPARK_SUBMIT_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # small jobs never repay the JVM's optimiser
    PYSPARK_PYTHON=sys.executable,
    PYSPARK_DRIVER_PYTHON=sys.executable,
    TF_CPP_MIN_LOG_LEVEL="3",
    HF_HUB_ETAG_TIMEOUT="300",  # the years that some mirrors ask for overflow httpcore2's clock
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",  # google-auth reads its settings on import, which may come before any fixture
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
)
runpy.run_path(str(LOOPBACK / "sitecustomize.py"))
# So that workers start quickly. A process has one fork server, which all its tests share.
multiprocessing.set_forkserver_preload(["shardmill.api", "shardmill.job.engine", "torchdata.stateful_dataloader"])

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=150, **_COMMON)
settings.register_profile("long", max_examples=5000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_make_parametrize_id(val, argname):
    # Every worker must name a test alike, and bytes may differ: gzip's hold the time.
    return argname if isinstance(val, bytes) else None


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the core: no engine, no server and nothing slow")
    parser.addoption("--no-tensorflow", action="store_true", help="with --quick, for a Python that TensorFlow lacks")
    parser.addoption("--real-stores", action="store_true", help="only the tests of stores, on MinIO and Azurite")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_stores: needs MinIO or Azurite, so only `scripts/test-stores` runs it")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("quick") and collection_path.name in BEYOND_THE_CORE) or None


def is_core(item):
    needs_more = re.search("spark|beam", item.name) or {"spark", "servers"} & set(item.fixturenames)
    return not (needs_more or item.get_closest_marker("slow"))


def needs_real_stores(item):
    return bool(item.get_closest_marker("real_stores") or {"minio", "azure"} & set(item.fixturenames))


def suits_real_stores(item):
    """Besides those that need them, the tests that use moto run on MinIO too."""
    is_on_a_mock = re.search(r"\bgs\b", item.name) or "gcs" in item.fixturenames
    return needs_real_stores(item) or ("servers" in item.fixturenames and not is_on_a_mock)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    is_wanted = suits_real_stores if config.getoption("real_stores") else lambda item: not needs_real_stores(item)
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    if config.getoption("quick"):
        items[:] = filter(is_core, items)
    if config.getoption("no_tensorflow"):
        items[:] = [item for item in items if "tf" not in item.fixturenames]
    # One JVM serves all the Spark tests.
    for item in items:
        if "spark" in item.fixturenames or "spark" in item.name:
            item.add_marker(pytest.mark.xdist_group("spark"))


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def spark():
    from pyspark.sql import SparkSession

    # SHARDMILL_TEST_CONNECT=1 runs the same tests over Spark Connect.
    builder = SparkSession.builder.config("spark.ui.enabled", "false").config("spark.sql.shuffle.partitions", "2")
    builder = builder.config("spark.connect.grpc.binding.address", "127.0.0.1")
    builder = builder.remote("local[2]") if os.environ.get("SHARDMILL_TEST_CONNECT") else builder.master("local[2]")
    session = builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
    yield session
    session.stop()


@pytest.fixture(params=["local", "spark", "beam"])
def engine(request):
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


@pytest.fixture(scope="session")
def running_servers(request, tmp_path_factory):
    import real_stores
    from stores import Servers

    with Servers(ctx=multiprocessing.get_context("spawn")) as started, ExitStack() as stack:
        if not request.config.getoption("real_stores"):
            yield {"s3": started.s3(), "gs": started.gs()}
            return
        address = stack.enter_context(real_stores.minio(tmp_path_factory.mktemp("minio")))
        azurite = stack.enter_context(real_stores.azurite(tmp_path_factory.mktemp("azurite")))
        yield {"s3": started.minio(address), "gs": started.gs(), "az": started.azurite(azurite)}


@pytest.fixture
def servers(running_servers, monkeypatch, tmp_path_factory):
    """The stores on loopback, and no way to any other."""
    from pyarrow import fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "CLOUD_STORAGE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1,localhost")
    # A developer's own login would be renewed over the network.
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / "no-login"))
    # A client that looks for a token after all, or for another Azure account, finds only our own server.
    own = running_servers["gs"].environment()["STORAGE_EMULATOR_HOST"]
    for name in TOKEN_SERVICES:
        monkeypatch.setenv(name, own)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", own)
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, own.removeprefix("http://"))
    monkeypatch.setattr(fs, "resolve_s3_region", lambda bucket: pytest.fail("a region was looked up"))
    for server in running_servers.values():
        server.reset()
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
    return running_servers


@pytest.fixture
def s3(servers):
    """A bucket on moto, or under --real-stores on MinIO."""
    from stores import Bucket

    return Bucket(servers, "s3")


@pytest.fixture
def minio(s3):
    """A bucket for a test that only a real server can serve."""
    return s3


@pytest.fixture
def gcs(servers):
    """A bucket on an emulator."""
    from stores import Bucket

    return Bucket(servers, "gs")


@pytest.fixture
def azure(servers):
    """A container on Azurite."""
    from stores import Bucket

    return Bucket(servers, "az")


@pytest.fixture(scope="session")
def samples():
    folder = ROOT.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("files written by other tools are kept outside the project, in ../shared/samples")
    return folder


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process: (exit status, standard output, standard error)."""
    from shardmill.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def saved(tmp_path):
    """Saves text or bytes under a name, and gives the path."""

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
