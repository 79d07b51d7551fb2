"""What is particular to DataFrames and to the data source."""

import os
import subprocess
import textwrap
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyspark
import pytest
from pyspark.ml.linalg import Matrices, Vectors
from pyspark.sql import functions
from pyspark.sql.types import StructType

import shardmill
from oracles import feature_lists_of, features_of, payloads_in, shards
from shardmill import UsageError
from shardmill.spark import read_tfrecords, register, write_tfrecords

EVERY_TYPE = """
    id long not null, flag boolean, tiny byte, small short, whole int, single float, real double, money decimal(38, 20),
    text string, raw binary, day date, at timestamp, local timestamp_ntz, span interval day to second, nothing void,
    lists array<array<string>>, pairs map<string, array<int>>, inner struct<a: int not null, at: array<timestamp_ntz>>
"""
MOMENT = datetime(2027, 3, 28, 2, 30, 0, 1)
FULL = (1, True, -1, 2, 3, 0.5, 0.1 + 0.2, Decimal("1.1"), "ä", b"\xff", date(1, 1, 1), MOMENT.replace(tzinfo=UTC))
FULL += (MOMENT, timedelta(1, 2, 3), None, [["a", None], None], {"k": [1]}, (1, [MOMENT]))
JARS_TABLE = "id long, count int, score float, name string, raw binary, ids array<long>"
JARS_TABLE += ", weights array<float>, tags array<string>, day string"


@pytest.fixture(params=["functions", "source"])
def there_and_back(request, spark, tmp_path):
    def by_functions(frame, **options):
        write_tfrecords(frame, tmp_path / "out", **options)
        return read_tfrecords(spark, tmp_path / "out")

    def by_source(frame, **options):
        register(spark)
        frame.write.format("tfrecord").mode("overwrite").options(**options).save(str(tmp_path / "out"))
        return spark.read.format("tfrecord").load(str(tmp_path / "out"))

    return by_functions if request.param == "functions" else by_source


@pytest.fixture
def tokyo(spark):
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    yield
    spark.conf.unset("spark.sql.session.timeZone")


@pytest.mark.usefixtures("tokyo")
def test_every_type_comes_back_in_any_time_zone(spark, there_and_back, tmp_path):
    frame = spark.createDataFrame([FULL, (2, *[None] * 17)], EVERY_TYPE)
    frame = frame.withColumn(
        "hours", functions.expr("interval 3 hours").cast("interval hour").alias("hours", metadata={"a": 1})
    )
    back = there_and_back(frame)
    assert (back.schema, back.collect()) == (frame.schema, frame.collect())
    assert shardmill.read(tmp_path / "out").read_all()["at"][0].as_py() == MOMENT.replace(tzinfo=UTC)


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_ml_vectors(spark, there_and_back, tmp_path, layout):
    vectors = [Vectors.dense([1, 0.1]), Vectors.sparse(5, [3], [2]), None, Vectors.sparse(2, [], [])]
    frame = spark.createDataFrame([(vector, Matrices.dense(1, 2, [1, 2])) for vector in vectors], ["v", "m"])
    back = there_and_back(frame, vectors=layout)
    assert (back.schema, repr(back.collect())) == (frame.schema, repr(frame.collect()))
    record = features_of(payloads_in(tmp_path / "out")[1])
    assert (
        record["v"] == [0, 0, 0, 2, 0] if layout == "dense" else (record["v/indices"], record["v/values"]) == ([3], [2])
    )


def test_many_tiny_partitions_are_computed_once_and_keep_their_order(spark, tmp_path):
    def logged(batches):
        for batch in batches:
            with open(tmp_path / "computed", "a") as log:
                log.write("." * len(batch))
            yield batch

    frame = spark.range(30_000, numPartitions=int(os.environ.get("SHARDMILL_TEST_PARTITIONS", 40))).mapInArrow(
        logged, "id long"
    )
    manifest = write_tfrecords(frame, tmp_path / "out", shard_size="100kB-200kB")
    assert all(100_000 <= shard.bytes <= 200_000 for shard in manifest.shards)
    assert shardmill.read(tmp_path / "out").read_all()["id"].to_pylist() == list(range(30_000))
    assert (tmp_path / "computed").stat().st_size == 30_000


def test_an_empty_frame_keeps_its_columns(spark, there_and_back):
    back = there_and_back(spark.createDataFrame([], "a int, b array<string>"))
    assert (back.schema.simpleString(), back.count()) == ("struct<a:int,b:array<string>>", 0)


def test_types_that_spark_lacks_are_read_as_the_next_wider(spark, tmp_path):
    table = {
        "u": np.array([2**64 - 1], np.uint64),
        "v": np.ones((1, 2), np.float16),
        "d": pa.array(["a"]).dictionary_encode(),
        "x": [1],
    }
    shardmill.write(table | {"t": np.array(["2027-01-01"], "M8[ns]")}, tmp_path / "out")
    frame = read_tfrecords(spark, tmp_path / "out", ["d", "u", "v", "t"])
    assert frame.schema.simpleString() == "struct<d:string,u:decimal(20,0),v:array<float>,t:timestamp_ntz>"
    assert tuple(frame.first()) == ("a", 2**64 - 1, [1, 1], datetime(2027, 1, 1))


def test_a_manifest_cannot_make_spark_load_a_class(spark, tmp_path):
    write_tfrecords(spark.createDataFrame([(Vectors.dense([1]),)], ["v"]), tmp_path / "out")
    manifest = tmp_path / "out/_manifest.json"
    manifest.write_text(manifest.read_text().replace("pyspark.ml.linalg.VectorUDT", "no_such_module.Class"))
    assert read_tfrecords(spark, tmp_path / "out").first()["v"] == [1]


def test_row_numbers_are_refused_up_front(spark, tmp_path):
    with pytest.raises(UsageError, match="row_number"):
        write_tfrecords(
            spark.range(1), tmp_path / "out", schema={"features": {"n": {"type": "int64", "derive": "row_number"}}}
        )


def reading(spark):
    register(spark)
    return spark.read.format("tfrecord")


@pytest.mark.parametrize("folder", ["example", "gzip", "deflate", "partitioned"])
def test_the_source_reads_the_jars_folders(spark, samples, folder):
    path = str(samples / "spark-tfrecord" / folder)
    expected = [
        (1, 10, 0.5, "ä", b"\x00\x80\xff", [1, 2], [0.25], ["a", "b"], "x"),
        (2, *[None] * 7, "x"),
        (3, -7, -1.5, "", b"", [], [1, 2], ["c"], "y"),
    ]
    declared, inferred = reading(spark).schema(JARS_TABLE).load(path), reading(spark).load(path)
    assert declared.schema == StructType.fromDDL(JARS_TABLE)
    assert (
        list(map(tuple, declared.collect()))
        == list(map(tuple, inferred.select(declared.columns).collect()))
        == expected
    )


def test_the_source_reads_the_jars_other_record_types(spark, samples):
    folder = samples / "spark-tfrecord"
    sequences = (
        reading(spark)
        .option("recordType", "SequenceExample")
        .schema("flat array<long>, steps array<array<long>>, gone int")
    )
    assert tuple(sequences.load(str(folder / "sequence")).first()) == ([5, 6], [[1, 2], [3]], None)
    payloads = reading(spark).option("recordType", "ByteArray").load(str(folder / "bytearray"))
    assert [row["byteArray"] for row in payloads.collect()] == [b"\x08\x01", b"not a proto"]
    assert reading(spark).option("columns", "id").load([str(folder / "gzip"), str(folder / "example")]).count() == 6


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        ("gzip", {"codec": "org.apache.hadoop.io.compress.GzipCodec"}),
        ("partitioned", {"partitionBy": "day"}),
        ("sequence", {"recordType": "SequenceExample"}),
        ("bytearray", {"recordType": "ByteArray"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_source_writes_the_jars_records(spark, samples, tmp_path, folder, options):
    theirs = samples / "spark-tfrecord" / folder
    frame = reading(spark).option("recordType", options.get("recordType", "Example")).load(str(theirs))
    frame.write.format("tfrecord").options(**options).mode("append").save(str(tmp_path))

    def layout(path):
        names = [(shard.parent.name if "=" in shard.parent.name else "", shard.suffix) for shard in shards(path)]
        parsed = (
            (lambda each: each) if folder == "bytearray" else lambda each: (features_of(each), feature_lists_of(each))
        )
        return names, list(map(parsed, payloads_in(path)))

    assert layout(tmp_path) == layout(theirs)


def test_the_source_names_a_wrong_option(spark, tmp_path):
    register(spark)
    with pytest.raises(Exception, match="Did you mean 'shard_size'"):
        spark.range(1).write.format("tfrecord").option("shardSzie", "1MB").mode("append").save(str(tmp_path))


FAILING_ONCE = """
    import os, sys
    from pyspark import TaskContext
    from pyspark.sql import SparkSession
    import shardmill.spark

    def failing(batches):
        yield from batches
        if TaskContext.get().partitionId() == 1 and TaskContext.get().attemptNumber() == 0:
            open(os.path.join(folder, "failures"), "a").write(".")
            raise RuntimeError("once")

    folder = sys.argv[1]
    spark = SparkSession.builder.getOrCreate()
    frame = spark.range(90_000, numPartitions=3).mapInArrow(failing, "id long")
    shardmill.spark.write_tfrecords(frame, folder + "/functions", shard_size="300kB")
    shardmill.spark.register(spark)
    frame.write.format("tfrecord").mode("append").option("shard_size", "300kB").save(folder + "/source")
"""


def test_a_task_that_fails_once_on_a_spark_cluster_adds_no_rows_by_functions_or_source(saved, tmp_path):
    script = saved("job.py", textwrap.dedent(FAILING_ONCE))
    home = {"SPARK_HOME": os.path.dirname(pyspark.__file__), "SPARK_SCALA_VERSION": "2.13"}
    command = [
        "spark-submit",
        "--master",
        "local-cluster[2,1,1024]",
        "--conf",
        "spark.ui.enabled=false",
        script,
        tmp_path,
    ]
    done = subprocess.run(command, env=os.environ | home, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    assert (tmp_path / "failures").read_text() == ".."
    for name in ("functions", "source"):
        assert shardmill.read(tmp_path / name).read_all()["id"].to_pylist() == list(range(90_000))
