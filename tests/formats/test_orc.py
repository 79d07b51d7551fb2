"""ORC as input."""

from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import orc

import shardmill
from shardmill import DataError, UsageError

ROWS = 30_000
TABLE = pa.table(
    {
        "id": range(ROWS),
        "a.b": [Decimal("1.50"), None] * (ROWS // 2),
        "at": pa.array([datetime(2027, 1, 2, 3, 4, 5, 6)] * ROWS, pa.timestamp("ns")),
        "visit": [{"day": date(2027, 1, 2), "pages": ["a", None]}, None] * (ROWS // 2),
    }
)


@pytest.mark.parametrize("name", ["in.orc", "000000_0"])
def test_every_stripe_is_read_on_every_engine(tmp_path, engine, name):
    orc.write_table(TABLE, source := tmp_path / name, stripe_size=10_000)
    assert orc.ORCFile(source).nstripes > 3
    shardmill.convert(source, tmp_path / "out", shard_size="400kB", engine=engine)
    assert shardmill.read(tmp_path / "out").read_all() == TABLE


def test_some_columns_and_no_rows(tmp_path):
    orc.write_table(TABLE, tmp_path / "in.orc")
    for columns in (["visit", "id"], ["a.b"]):
        chosen = TABLE.select(columns)
        assert shardmill.read(tmp_path / "in.orc", schema=chosen.schema).read_all() == chosen
    orc.write_table(TABLE.slice(0, 0), tmp_path / "none.orc")
    assert shardmill.read(tmp_path / "none.orc").read_all() == TABLE.slice(0, 0)


def test_a_folder_that_spark_wrote(spark, tmp_path):
    spark.createDataFrame([(1, "x", [0.5]), (2, "y", None)], "id long, day string, v array<double>").write.partitionBy(
        "day"
    ).orc(str(tmp_path / "in"))
    expected = {"id": [1, 2], "v": [[0.5], None], "day": ["x", "y"]}
    assert shardmill.read(tmp_path / "in").read_all().to_pydict() == expected


def test_damage_and_writing_are_refused(tmp_path, saved):
    orc.write_table(TABLE, source := tmp_path / "in.orc")
    with pytest.raises(DataError, match=r"cut.orc: it is not readable ORC"):
        shardmill.convert(saved("cut.orc", source.read_bytes()[:-50]), tmp_path / "out")
    with pytest.raises(UsageError, match="orc can be read, but not written"):
        shardmill.convert(source, tmp_path / "out.orc")
