"""TFRecord files from other tools, with no manifest."""

import gzip
import io
import zlib

import pytest

import shardmill
from oracles import example, feature_lists_of, features_of, framed, payloads_in, unframed
from shardmill import DataError, Schema
from shardmill.formats.compression import Inflater, whole_rows

NOT_EXAMPLES = ("ranking_elwc.tfrecord", "bytearray")


def rows_of(path, **options):
    return shardmill.read(path, **options).read_all().to_pylist()


def payloads_of(path):
    data = path.read_bytes()
    try:
        return unframed(zlib.decompress(data, 47))
    except zlib.error:
        return unframed(data)


def as_protobuf_has_it(value):
    values = value if isinstance(value, list) else [] if value is None else [value]
    return [each.encode() if isinstance(each, str) else each for each in values]


def test_every_sample_reads_as_protobuf_reads_it(samples):
    paths = [
        path for path in (samples / "public").iterdir() if path.suffix not in (".csv", ".parquet", ".pbtxt", ".tsv")
    ]
    paths += (samples / "spark-tfrecord").iterdir()
    assert len(paths) >= 15
    for path in paths:
        files = [path] if path.is_file() else sorted(path.rglob("part-*"))
        payloads = [payload for file in files for payload in payloads_of(file)]
        assert rows_of(path, record_type="bytes") == [{"record": payload} for payload in payloads]
        if path.name in NOT_EXAMPLES:
            with pytest.raises(DataError, match='record_type="bytes"'):
                rows_of(path)
            continue
        for row, payload in zip(rows_of(path), payloads, strict=True):
            if path.name == "partitioned":
                assert row.pop("day") == ("y" if row["id"] == 3 else "x")
            for key, steps in feature_lists_of(payload).items():
                assert list(map(as_protobuf_has_it, row.pop(key))) == [step or [] for step in steps], path
            found = {key: values for key, value in row.items() if (values := as_protobuf_has_it(value))}
            expected = {key: values for key, values in features_of(payload).items() if values}
            assert repr(sorted(found.items())) == repr(sorted(expected.items())), path


def test_the_jars_folder_gives_its_table(samples):
    first, second, third = rows_of(samples / "spark-tfrecord/example")
    assert first == {
        "id": 1, "count": 10, "score": 0.5, "name": "ä", "raw": b"\x00\x80\xff", "ids": [1, 2], "weights": [0.25],
        "tags": ["a", "b"], "day": "x",
    }  # fmt: skip
    assert (second["ids"], third["ids"], third["name"]) == (None, [], "")


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecords", "a.record", "a-00000-of-00012", "part-r-00000", "a.gz"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_any_name_and_any_compression(saved, tmp_path, name, compress):
    saved(f"in/{name}", compress(framed(example({"x": [1]}))))
    for other in ("_SUCCESS", f".{name}.crc", "_temporary/0/part-0", "README.md", "schema.pbtxt"):
        saved(f"in/{other}", "no records")
    saved("in/0-empty", b"")
    assert rows_of(tmp_path / "in") == [{"x": 1}]


def test_a_length_that_looks_like_gzip_is_a_length(saved):
    assert rows_of(saved("a.tfrecord", framed(bytes(0x88B1F))), record_type="bytes") == [{"record": bytes(0x88B1F)}]


def test_joined_gzip_files_are_read_whole(saved):
    member = gzip.compress(framed(example({"x": [1]}), example({"x": [2]})))
    assert len(rows_of(saved("a.gz", member + gzip.compress(b"") + member))) == 4


def test_short_reads_do_not_cap_a_record():
    class Trickle(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(buffer[:100])

    data = framed(bytes(range(256)) * 4000)
    stream = Inflater(Trickle(gzip.compress(data)), "gzip")
    assert [part.to_pybytes() for part in whole_rows(stream, None, 1000, lambda part, last: part.size * last)] == [data]


def test_the_last_record_of_the_last_file_counts(saved, tmp_path, engine):
    usual = framed(example({"n": [1], "s": [b"a"]})) * 3000
    saved("in/1.tfrecord", usual)
    saved("in/2.tfrecord", usual + framed(example({"n": [1, 2], "s": [b"\xff"], "late": [0.5]}, {"steps": [[1], [2]]})))
    manifest = shardmill.convert(tmp_path / "in", tmp_path / "out.parquet", engine=engine)
    features = {"n": {"type": "int64", "shape": [None]}, "s": "binary", "late": "float32"}
    features["steps"] = {"type": "int64", "shape": [None], "sequence": True}
    assert manifest.schema == Schema.of(features, record="sequence_example")
    assert rows_of(tmp_path / "out.parquet")[-1] == {"n": [1, 2], "s": b"\xff", "late": 0.5, "steps": [1, 2]}


def test_a_key_may_be_both_a_feature_and_a_feature_list(saved):
    assert rows_of(saved("a.tfrecord", framed(example({"x": [1]}, {"x": [[2.5]]})))) == [{"x": 1, "x_steps": [2.5]}]


def test_conflicting_kinds_name_both_places(saved, tmp_path):
    saved("in/a.tfrecord", framed(example({"id": [1]}), example({"id": [2], "x": [1]})))
    saved("in/b.tfrecord", framed(*[example({"id": [3]})] * 2, example({"x": [1.5]})))
    with pytest.raises(
        DataError, match=r"'x': .*int64_list at .*a.tfrecord, record 2 but float_list at .*b.tfrecord, record 3"
    ):
        rows_of(tmp_path / "in")
    assert len(rows_of(tmp_path / "in", schema=Schema.of({"id": "int8"}))) == 5


RECORD = framed(example({"x": [1]}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RECORD + RECORD[:15] + b"!" + RECORD[16:] + RECORD, f"record 2 at byte {len(RECORD)}: its checksum is wrong"),
        (RECORD + b"\xff" * 30, f"record 2 at byte {len(RECORD)}: the checksum of its length"),
        (RECORD * 2 + RECORD[:5], f"record 3 at byte {2 * len(RECORD)}: it is cut short"),
        (gzip.compress(RECORD * 9)[:-8], "gzip stream is cut short"),
        (gzip.compress(RECORD * 9)[:-8] + bytes(8), "gzip stream is damaged"),
        (b"id,name\n1,a\n2,b\n", "byte 0: .*is not TFRecord"),
    ],
)
def test_damage_names_the_file_and_the_offset(saved, tmp_path, content, message):
    with pytest.raises(DataError, match=f"a.tfrecord.*{message}"):
        shardmill.convert(saved("a.tfrecord", content), tmp_path / "out")


def test_resharding_copies_payloads_untouched(saved, tmp_path, engine):
    # An unknown field and a kind-less feature, both of which a decoder would drop.
    payloads = [example({"x": [index], "y": None}) + b"\x78\x01" for index in range(3000)]
    source = saved("a.tfrecord", zlib.compress(framed(*payloads)))
    manifest = shardmill.convert(source, tmp_path / "out", shard_size="4kB-8kB", compression="gzip", engine=engine)
    assert len(manifest.shards) > 2
    shardmill.convert(tmp_path / "out", tmp_path / "again", num_shards=2)
    assert payloads_in(tmp_path / "out") == payloads_in(tmp_path / "again") == payloads
